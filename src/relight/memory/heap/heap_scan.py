"""Counting the memory that each variable keeps alive, directly or through an autograd graph."""

import contextlib
import statistics
import sys
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.utils.data import Dataset

from relight.memory.device import in_blocks
from relight.memory.heap.referents import referents_of
from relight.memory.heap.roots import Scope
from relight.torch_utils import compat
from relight.torch_utils.autograd_graph import leaf_of, nodes_from
from relight.torch_utils.variables import members_of

_MAX_OBJECTS = 400_000
_MAX_NODES = 200_000
_MAX_DEPTH = 40
_NODE_BYTES = 600  # roughly, with its edges and metadata
_TENSOR_BYTES = 300  # likewise, without its values
_ATOMS = frozenset((int, float, complex, str, bytes, bytearray))
_LARGE_ATOM_BYTES = 4096
_LARGE_TENSOR_BYTES = 1 << 16
_MAX_READS = 256
_MAX_CHAINS = 256  # Each takes a walk through its graph.


@dataclass(eq=False, slots=True)
class HeapNode:
    """A variable, an attribute or an item. What several of them reach counts for the one with the shortest path."""

    label: str = ""
    parent: "HeapNode | None" = None
    children: "dict[str, HeapNode]" = field(default_factory=dict)
    key: tuple[str, ...] = ()  # finds the same variable in a later scan
    bytes: float = 0
    graph_bytes: float = 0  # the part that is saved for a backward pass
    nodes: float = 0  # of autograd's graph
    objects: float = 0
    share: float = 1  # of a container's items that were sampled
    room_to_grow: float | None = None  # what a bounded container can still take, over what it has
    in_dataset: bool = False
    is_weight: bool = False  # a parameter or a module
    in_use: bool = False  # by the forward pass under way
    chains: bool = False  # Its graph holds the value that it had at the earlier scan.
    ends: tuple[object, ...] = ()  # a large tensor's first and last values, which a concatenation keeps

    @property
    def path(self) -> str:
        return self.parent.path + self.label if self.parent else self.label

    def lineage(self) -> "list[HeapNode]":
        return [self, *self.parent.lineage()] if self.parent else [self]


@dataclass
class Activations:
    """The memory that the forward pass under way has taken."""

    bytes: int = 0
    saved_bytes: int = 0  # for the backward pass
    float32_bytes: int = 0
    half_bytes: int = 0


class HeapScan:
    """Builds a tree of HeapNodes for the host's memory, or for one type of device's.

    What autograd has made from node number `fresh_from` on counts as activations, whoever holds it. A closed scan
    refers to none of the script's objects.
    """

    def __init__(self, device_type: str, *, with_ends: bool = False, fresh_from: int = sys.maxsize) -> None:
        self.root = HeapNode()
        self.activations = Activations()
        self._device_type, self._fresh_from = device_type, fresh_from
        self._on_host = device_type == "cpu"
        self._reads_left = _MAX_READS if with_ends else 0
        self._waiting: deque[tuple[HeapNode, object]] = deque()
        self._seen: dict[int, object] = {}
        self._owners: dict[int, HeapNode | None] = {}  # by storage
        self._graphs: list[tuple[HeapNode, Node]] = []
        self._graph_ends: dict[tuple[str, ...], int] = {}  # the number of each variable's `grad_fn`
        self._nodes: set[Node] = set()
        self._all = [self.root]

    def set_apart(self, tensors: Iterable[Tensor]) -> int:
        """Return the bytes of these tensors, and charge no variable with them."""
        return sum(self._claim(tensor, None) for tensor in tensors)

    def ignore(self, objects: Iterable[object]) -> None:
        self._seen.update((id(obj), obj) for obj in objects)

    def walk(self, scopes: Iterable[Scope]) -> None:
        """Charge the scopes' variables with all that they reach, breadth first, and that no earlier walk has."""
        for scope in scopes:
            for name, value in scope.variables:
                self._add(self.root, name, value, key=f"{scope.key} {name}")
        while self._waiting:
            with contextlib.suppress(RuntimeError, TypeError, ValueError, AttributeError):  # An odd object is left out.
                self._visit(*self._waiting.popleft())

    def walk_graphs(self, earlier: "HeapScan | None" = None) -> None:
        """Charge the tensors that the walks have found with their autograd graphs.

        The oldest goes first: a loss reaches the chain of a hidden state, but is not what keeps it from step to step.
        Ahead of those come the variables whose value at the `earlier` scan is still in their graph, for they do.
        """
        if earlier:
            self._mark_chains(earlier._graph_ends)
        for owner, start in sorted(self._graphs, key=lambda graph: _order_of_claim(*graph)):
            self._graph_ends[owner.key] = compat.node_number(start)
            self._walk_graph(start, owner)

    def add_activations(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self._add_activation(tensor)
            self._walk_graph(tensor.grad_fn, None)

    def close(self) -> None:
        """Let go of the script's objects, and add the figures of each HeapNode's children to its own."""
        self._seen, self._nodes, self._graphs, self._owners = {}, set(), [], {}
        for parent in reversed(self._all):
            for figure in ("bytes", "graph_bytes", "nodes", "objects") if parent.children else ():
                values = [getattr(child, figure) for child in parent.children.values()]
                # By the median, since the first item is charged with whatever all of them share.
                unlisted = statistics.median(values) * len(values) * (1 / parent.share - 1) if parent.share < 1 else 0
                setattr(parent, figure, getattr(parent, figure) + sum(values) + unlisted)

    def _add(self, parent: HeapNode, label: str, obj: object, key: str = "") -> None:
        kind = type(obj)
        if obj is None or kind is bool or id(obj) in self._seen:
            return
        if kind in _ATOMS and (size := sys.getsizeof(obj)) < _LARGE_ATOM_BYTES:
            parent.bytes += self._on_host * size / parent.share
            parent.objects += 1 / parent.share
        elif len(self._all) < _MAX_OBJECTS and len(parent.key) < _MAX_DEPTH:
            self._seen[id(obj)] = obj
            key = key or label
            key = f"{key} {len(parent.children)}" if key in parent.children else key
            child = parent.children[key] = HeapNode(label, parent, key=(*parent.key, key), objects=1)
            child.in_dataset = parent.in_dataset or issubclass(kind, Dataset)
            child.is_weight = issubclass(kind, (nn.Parameter, nn.Module))
            self._all.append(child)
            self._waiting.append((child, obj))

    def _visit(self, owner: HeapNode, obj: Any) -> None:
        kind = type(obj)
        if issubclass(kind, Tensor):
            self._visit_tensor(owner, obj)
        elif issubclass(kind, getattr(sys.modules.get("numpy"), "ndarray", ())):
            owner.bytes += self._on_host * obj.nbytes * obj.flags.owndata
            owner.ends = self._read_ends(obj) if obj.flags.owndata and not obj.dtype.hasobject else ()
            self._add(owner, "", obj.base)
        else:
            labelled, owner.share, owner.room_to_grow = referents_of(obj)
            if self._on_host:
                owner.bytes += sys.getsizeof(obj) if kind.__module__ == "builtins" else object.__sizeof__(obj)
            for label, referent in labelled:
                self._add(owner, label, referent)

    def _visit_tensor(self, owner: HeapNode, tensor: Tensor) -> None:
        node = tensor.grad_fn
        if node is not None and compat.node_number(node) >= self._fresh_from:
            self._add_activation(tensor)
        else:
            claimed = self._claim(tensor, owner)
            owner.bytes += claimed + self._on_host * _TENSOR_BYTES
            # FSDP frees a storage and keeps its tensors, and reading one of those would crash.
            if type(tensor) is Tensor and tensor.layout == torch.strided and claimed >= tensor.nbytes > 0:
                owner.ends = self._read_ends(tensor.detach())
        if node is not None:
            self._graphs.append((owner, node))
        if tensor.is_leaf or tensor.retains_grad:
            self._add(owner, ".grad", tensor.grad)

    def _read_ends(self, values: Any) -> tuple[object, ...]:
        """Return a large tensor's first and last values. Each read waits for the device, so only a few are made."""
        if not (self._reads_left and values.ndim and values.nbytes >= _LARGE_TENSOR_BYTES):
            return ()
        self._reads_left -= 1
        first, last = values[(0,) * (values.ndim - 1)], values[(-1,) * (values.ndim - 1)]
        return repr(first[:8].tolist()), repr(last[-8:].tolist())

    def _claim(self, tensor: Tensor, owner: HeapNode | None) -> int:
        """Give the tensor's storages that have no owner yet to `owner`, and return their bytes."""
        claimed = 0
        for storage in compat.storages_of(tensor):
            key = compat.storage_key(storage)
            if key not in self._owners and storage.device.type == self._device_type:
                self._owners[key] = owner
                claimed += storage.nbytes() if self._on_host else in_blocks(storage.nbytes())
        return claimed

    def _add_activation(self, tensor: Tensor, *, is_saved: bool = False) -> None:
        owner = self._owners.get(compat.storage_id(tensor))
        if owner and 2 * tensor.numel() * tensor.element_size() >= owner.bytes:  # Not a slice of a whole dataset.
            owner.in_use = True
        claimed = self._claim(tensor, None)
        self.activations.bytes += claimed
        self.activations.float32_bytes += claimed if tensor.dtype == torch.float32 else 0
        self.activations.half_bytes += claimed if tensor.dtype in (torch.float16, torch.bfloat16) else 0
        self.activations.saved_bytes += claimed if is_saved or tensor.requires_grad else 0

    def _walk_graph(self, start: Node | None, owner: HeapNode | None) -> None:
        for node in islice(nodes_from(start, self._nodes), max(0, _MAX_NODES - len(self._nodes))):
            if leaf_of(node) is not None:
                continue
            saved = compat.tensors_in(compat.saved_by(node), [value for _, value in members_of(node)])
            if owner is None or compat.node_number(node) >= self._fresh_from:
                for tensor in saved:
                    self._add_activation(tensor, is_saved=True)
            else:
                claimed = sum(self._claim(tensor, owner) for tensor in saved)
                owner.bytes += claimed + self._on_host * _NODE_BYTES
                owner.graph_bytes += claimed
                owner.nodes += 1

    def _mark_chains(self, earlier_ends: dict[tuple[str, ...], int]) -> None:
        """Set `chains` on the variables whose new value was computed from their earlier one."""
        seen: set[Node] = set()
        alive = {number for _, start in self._graphs for number in _numbers_from(start, seen)}
        graphs = [(owner, start, earlier_ends.get(owner.key)) for owner, start in self._graphs]
        moved = [
            (owner, start, end) for owner, start, end in graphs if end in alive and end != compat.node_number(start)
        ]
        for owner, start, end in moved[:_MAX_CHAINS]:
            owner.chains = end in _numbers_from(start, set())


def _order_of_claim(owner: HeapNode, start: Node) -> tuple[int, int]:
    return (0, -compat.node_number(start)) if owner.chains else (1, compat.node_number(start))


def _numbers_from(start: Node, seen: set[Node]) -> Iterable[int]:
    return map(compat.node_number, islice(nodes_from(start, seen), _MAX_NODES))
