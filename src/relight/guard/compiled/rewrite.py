"""Rewriting a graph of ATen ops so that no index in it can be out of range, and so that it tells of any that was."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from relight.guard.compiled.checks import FINE, Description
from relight.torch_utils import inductor_compat

_ALONG_DIM = ("gather", "index_select", "scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy")
_ADVANCED = ("index", "index_put", "_unsafe_index_put")
_VIEWS = ("view", "reshape", "unsqueeze", "squeeze", "expand", "slice", "select", "permute", "clone", "alias")
_WRITES = ("index_put", "scatter", "scatter_add", "scatter_reduce")
_MASK_DTYPES = (torch.bool, torch.uint8)
_ATEN, _PRIMS = torch.ops.aten, torch.ops.prims

Size = fx.Node | int


class _Index(NamedTuple):
    """Where an index is among a node's arguments, and which dimension it indexes."""

    argument: int
    position: int | None  # in a list of indices
    dimension: int
    negative: bool


class _Result(NamedTuple):
    worst: fx.Node
    description: Description
    size: Size


class Rewrite:
    """Clamps each index, and ends the graph with one `relight::note` of the checks for each device.

    It adds all nodes before it changes any, so a failure leaves the graph computing what it did.
    """

    def __init__(self, graph: fx.Graph, name: str) -> None:
        self._graph, self._name = graph, name
        self._results: dict[torch.device, list[_Result]] = defaultdict(list)
        self._checked: dict[object, tuple[fx.Node, fx.Node]] = {}
        self._arguments: dict[fx.Node, list[Any]] = {}
        self._assertions: list[fx.Node] = []
        self._mutated = {node.args[0] for node in graph.nodes if node.target is _ATEN.copy_.default}

    def apply(self) -> None:
        graph = self._graph
        for node in [node for node in graph.nodes if node.op == "call_function"]:
            with graph.inserting_before(node):
                self._guard(node)
        with graph.inserting_before(graph.output_node()):
            for results in self._results.values():
                packed = self._call(_ATEN.cat.default, [result.worst for result in results])
                descriptions = " ".join(str(result.description) for result in results)
                sizes = [result.size for result in results]
                self._call(torch.ops.relight.note.default, packed, self._name, descriptions, sizes)
        for node, arguments in self._arguments.items():
            node.args = tuple(arguments)
        for node in self._assertions:
            graph.erase_node(node)

    def _guard(self, node: fx.Node) -> None:
        arguments: list[Any] = list(node.args)
        if _name_of(node) == "_assert_async" and not node.users:
            failed = self._call(_ATEN.eq.Scalar, arguments[0], 0)
            self._record(failed, arguments[0], Description("assertion", "_assert_async", _origin(node)), 0)
            self._assertions.append(node)
        worst = []
        for index in _indices(node):
            given = arguments[index.argument]
            if checked := self._check(node, given if index.position is None else given[index.position], index):
                if index.position is not None:
                    given = [*given[: index.position], checked[0], *given[index.position + 1 :]]
                arguments[index.argument] = checked[0] if index.position is None else given
                worst.append(checked[1])
        if worst:
            self._arguments[node] = arguments
            if _name_of(node) in _WRITES and _root_of(arguments[0]) in self._mutated:
                self._mask_write(node, arguments, worst)

    def _check(self, node: fx.Node, values: fx.Node, index: _Index) -> tuple[fx.Node, fx.Node] | None:
        """Return the clamped index and the result of its check, or None if it needs none."""
        table = _value(source := node.args[0])
        size = table.shape[index.dimension] if table.dim() else 1
        if any(type(each) is int and not each for each in (size, *_value(values).shape)):
            return None
        counted = _range_of_count(values)
        if type(size) is int and counted and -size * index.negative <= counted[0] and counted[1] < size:
            return None  # A clamp would keep Inductor from turning it into plain addressing.
        if (key := (values, str(size), index.negative)) not in self._checked:
            low: Size
            high: Size
            if type(size) is int:
                low, high = -size * index.negative, size - 1
            else:
                size = self._call(_ATEN.sym_size.int, source, index.dimension % table.dim())
                low, high = self._call(operator.neg, size) if index.negative else 0, self._call(operator.sub, size, 1)
            # The repeats of an expanded index are checked once.
            once = _argument(values) if _name_of(values) == "expand" else values
            safe = self._call(_ATEN.clamp_max.default, self._call(_ATEN.clamp_min.default, once, low), high)
            failed = self._call(_ATEN.ne.Tensor, safe, once)
            safe = safe if once is values else self._call(_ATEN.expand.default, safe, *values.args[1:])
            self._checked[key] = safe, self._record(failed, once, _describe(node, values, index), size)
        return self._checked[key]

    def _record(self, failed: fx.Node, values: fx.Node, description: Description, size: Size) -> fx.Node:
        device = _value(values).device
        wide = self._call(_PRIMS.convert_element_type.default, values, torch.int64)
        wide = self._call(_ATEN.clamp_min.default, wide, FINE + 1)  # NaN, cast to int64, can be FINE itself.
        fine = self._call(_ATEN.full.default, [], FINE, dtype=torch.int64, device=device)
        worst = self._call(torch.ops.relight.worst.default, self._call(_ATEN.where.self, failed, wide, fine))
        self._results[device].append(_Result(self._call(_ATEN.unsqueeze.default, worst, 0), description, size))
        return worst

    def _mask_write(self, node: fx.Node, arguments: list[Any], results: list[fx.Node]) -> None:
        """Make a write to a buffer change nothing if an index is bad. No verdict could take it back."""
        name, target = _name_of(node), arguments[0]
        position = 2 if name == "index_put" else 3
        if name == "index_put" and any(_value(each).dtype in _MASK_DTYPES for each in arguments[1] if each):
            return
        if not isinstance(new := arguments[position], fx.Node) or _value(new).device != _value(target).device:
            return
        if name == "index_put":
            reduction = "sum" if any(arguments[3:]) or node.kwargs.get("accumulate") else None
            old = self._call(_ATEN.index.Tensor, target, arguments[1])
        else:
            reduction = "sum" if name == "scatter_add" else next(iter(arguments[4:]), None)
            old = self._call(_ATEN.gather.default, target, arguments[1], arguments[2])
            for dimension, length in enumerate(_value(old).shape):  # The source may be larger than the index.
                if str(length) != str(_value(new).shape[dimension]):
                    new = self._call(
                        _ATEN.slice.Tensor, new, dimension, 0, self._call(_ATEN.sym_size.int, old, dimension)
                    )
        if reduction in ("sum", "prod"):
            facts = {"dtype": _value(new).dtype, "device": _value(new).device}
            old = self._call(_ATEN.full.default, [], int(reduction == "prod"), **facts)
        for result in results:
            new = self._call(_ATEN.where.self, self._call(_ATEN.eq.Scalar, result, FINE), new, old)
        arguments[position] = new

    def _call(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        return inductor_compat.add_call(self._graph, op, *args, **kwargs)


def _indices(node: fx.Node) -> Iterator[_Index]:
    arguments: Any = node.args
    if (name := _name_of(node)) == "embedding":
        yield _Index(1, None, 0, negative=False)
    elif name in _ALONG_DIM:
        yield _Index(2, None, arguments[1], negative=False)
    elif name in _ADVANCED:
        dimension, negative = 0, not inductor_compat.original_op(node).startswith(_ALONG_DIM)
        for position, values in enumerate(arguments[1]):
            is_mask = values is not None and _value(values).dtype in _MASK_DTYPES
            if values is not None and not is_mask:
                yield _Index(1, position, dimension, negative)
            dimension += _value(values).dim() if is_mask else 1


def _describe(node: fx.Node, values: fx.Node, index: _Index) -> Description:
    op = inductor_compat.original_op(node)
    if op.startswith("nll_loss"):
        return Description("label", op, _origin(node), ignored=_ignored_by(values))
    dimension = None if op.startswith("embedding") else index.dimension
    return Description("index", op, _origin(node), int(index.negative), int(_is_count(values)), dimension)


def _ignored_by(labels: fx.Node) -> int | None:
    """Return the `ignore_index` of a decomposed loss, which indexes by `where(labels != ignore_index, labels, 0)`."""
    while _name_of(labels) in _VIEWS:
        labels = _argument(labels)
    test = _argument(labels) if _name_of(labels) == "where" else None
    return test.args[1] if test and _name_of(test) == "ne" and type(test.args[1]) is int else None


def _is_count(values: fx.Node) -> bool:
    is_shift = _name_of(values) == "add" and type(values.args[1]) is int
    return _is_count(_argument(values)) if is_shift or _name_of(values) in _VIEWS else _name_of(values) == "iota"


def _range_of_count(values: fx.Node) -> tuple[int, int] | None:
    """Return the least and the greatest value of an `arange` whose length is known."""
    if not _is_count(values) or values.kwargs.get("alpha", 1) != 1:
        return None
    arguments: Any = values.args
    if _name_of(values) != "iota":
        shift = arguments[1] if _name_of(values) == "add" else 0
        return (inner := _range_of_count(arguments[0])) and (inner[0] + shift, inner[1] + shift)
    facts: Any = arguments[0], values.kwargs["start"], values.kwargs["step"]
    count, start, step = facts
    ends = (start, start + (count - 1) * step) if all(type(each) is int for each in facts) else None
    return ends and (min(ends), max(ends))


def _root_of(tensor: fx.Node) -> fx.Node:
    """Return the node of which this one is a view, or a later state."""
    while _name_of(tensor) in (*_VIEWS, *_WRITES, "slice_scatter", "select_scatter"):
        tensor = _argument(tensor)
    return tensor


def _name_of(node: fx.Node) -> str:
    """Return the name of a node's op. In a branch, Inductor has already made some of them work in place."""
    is_builtin = getattr(node.target, "namespace", None) in ("aten", "prims")
    return str(node.target).split(".")[1].removesuffix("_") if is_builtin else ""


def _argument(node: fx.Node) -> Any:
    return node.args[0]


def _value(node: Any) -> Any:
    return node.meta["val"]


_origin = inductor_compat.traced_from
