"""Going through what a script's frames can reach, to save what training has changed and to put that back."""

import argparse
import ctypes
import dis
import functools
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler

from relight.record.loops import MODULE_LEVEL
from relight.state.serialize.rng import generator_state, is_generator, set_generator_state
from relight.state.variables.values import MAPPINGS, NotData, Packer, SavedElsewhere, is_tensor, refill, token, unpack
from relight.torch_utils.callsite import is_script_file
from relight.torch_utils.module_compat import is_built
from relight.torch_utils.modules import (
    STAND_IN,
    modules_in,
    named_modules_in,
    one_of_each_class,
    unwrap,
    unwrap_optimizer,
    wrapped_attribute,
)
from relight.torch_utils.variables import namespace_of, slot_values, slots_of, variables_of

Path = tuple[Any, ...]  # a scope's name, a variable's, and then attributes' names and items' keys as tuples of one
_OTHERS = "<others>"
_MAX_NODES = 10_000
_MAX_MEMBERS = 500
_MAX_DEPTH = 10
_MAX_BYTES = 256 << 20
_MAX_BYTES_OF_NEW = 1 << 20  # In an object that training has made, anything larger is taken for data that it was given.
_MAX_UNREAD_BYTES = 16 << 10
# Their objects mirror something outside the process, or hold data, and a resume makes them anew.
_NOT_ENTERED = {
    *sys.stdlib_module_names - {"__main__"},
    *("torch", "numpy", "pandas", "PIL", "h5py", "datasets", "pyarrow", "matplotlib", "omegaconf", "hydra", "click"),
    *("tqdm", "rich", "wandb", "tensorboard", "tensorboardX", "mlflow", "comet_ml", "neptune", "clearml", "relight"),
    "deepspeed",  # An engine's state is saved with its optimizer.
}
_FRAMEWORKS = ("lightning.pytorch.", "pytorch_lightning.", "transformers.train", "transformers.integrations")
_ENTERED = (argparse.Namespace, types.SimpleNamespace, nn.Module, DataLoader, Dataset, Sampler)
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType)


class Node(NamedTuple):
    path: Path
    owner: int
    value: Any

    @property
    def key(self) -> tuple[int, Hashable]:
        return self.owner, self.path[-1]


@dataclass(frozen=True)
class Hints:
    """What the text of the open loops says of names."""

    written: Collection[str] = ()  # They count as changed, since that may have come before the first backward pass.
    is_unread: Callable[[Path], bool] = lambda _: False  # whether the next iteration assigns it before it reads it


class Scopes:
    """The variables of some frames, outermost first, those of their modules, and any `others`."""

    def __init__(self, frames: Sequence[types.FrameType], others: dict[str, Any] | None = None) -> None:
        self._globals = {str(frame.f_globals.get("__name__")): frame.f_globals for frame in frames}
        self._globals |= {_OTHERS: others} if others else {}
        self._frames = {str(at): frame for at, frame in enumerate(frames) if frame.f_code.co_name != MODULE_LEVEL}

    def nodes(self) -> Iterator[Node]:
        for scope, names in self._globals.items():
            yield from (Node((scope, name), id(names), value) for name, value in list(names.items()))
        for scope, frame in self._frames.items():
            yield from (Node((scope, name), id(frame.f_code), value) for name, value in variables_of(frame))

    def __contains__(self, scope: str) -> bool:
        return scope in self._globals or scope in self._frames

    def get(self, path: Path) -> Any:
        """Raises LookupError."""
        scope, name, *steps = path
        value = (self._globals.get(scope) or dict(variables_of(self._frames[scope])))[name]
        for step in steps:
            if type(step) is tuple and (type(value) not in (*MAPPINGS, list, tuple)):
                raise KeyError(step)
            value = _attributes(value)[step] if type(step) is str else _item(value, step[0])
        return value

    def set(self, path: Path, value: Any) -> None:
        """Raises LookupError or TypeError."""
        scope, *_, last = path
        if len(path) > 2 and type(last) is tuple:
            self.get(path[:-1])[last[0]] = value
        elif len(path) > 2:
            if slot := slots_of(type(owner := self.get(path[:-1]))).get(last):
                slot.__set__(owner, value)
            else:
                object.__getattribute__(owner, "__dict__")[last] = value
        elif scope in self._globals:
            self._globals[scope][last] = value
        else:
            (frame := self._frames[scope]).f_locals[last] = value
            if sys.version_info < (3, 13):
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


class ChangedVariables:
    """Knows the script's values as they were when training began. Leaving those out lets a mended constant count."""

    def __init__(self, scopes: Scopes) -> None:
        self._before = {node.key: (mark, _identity(node.value)) for node, mark in _walk(scopes) if mark is not None}
        self._marks = {mark for mark, _ in self._before.values()}

    def record(
        self, scopes: Scopes, entries: Mapping[int, str], is_saved: Callable[[Tensor], bool], hints: Hints
    ) -> dict[str, Any]:
        """Return the changed values, and the paths to the checkpoint's other `entries`, which are given by id."""
        values: list[dict[str, Any]] = []
        paths: dict[str, Path] = {}
        generators, unsaved = [], []
        first_paths: dict[int, Path] = {}
        for node, mark in _walk(scopes):
            path, value = node.path, node.value
            if mark is None and is_generator(value):
                generators.append((path, generator_state(value)))
            elif mark is None and (name := entries.get(id(bare(value)))):
                paths.setdefault(name, path)
            elif mark is None and _hides_state(value):
                unsaved.append(path)
            elif mark is not None and self._has_changed(node, mark, hints):
                is_same_object = self._is_same_object(node)
                is_mutable = type(value) in (*MAPPINGS, list, deque, set) or is_tensor(value)
                if is_mutable and not is_same_object and id(value) in first_paths:
                    values.append({"path": path, "same_as": first_paths[id(value)]})
                    continue
                try:
                    packed = Packer(self._limit_bytes(node, mark, hints), is_saved).pack(value)
                except NotData as problem:
                    unsaved += [] if hints.is_unread(path) or isinstance(problem, SavedElsewhere) else [path]
                    continue
                first_paths[id(value)] = path
                values.append({"path": path, "value": packed, "in_place": is_same_object})
        return {"values": values, "generators": generators, "entries": paths, "unsaved": list(map(in_words, unsaved))}

    def _is_same_object(self, node: Node) -> bool:
        before = self._before.get(node.key, (None, None))[1]
        return before() is node.value if isinstance(before, weakref.ref) else before == id(node.value)

    def _has_changed(self, node: Node, mark: Hashable, hints: Hints) -> bool:
        members = node.value.values() if type(node.value) in MAPPINGS else node.value
        first: Any = next(iter(members), None) if type(node.value) in (*MAPPINGS, list, tuple) else node.value
        is_trained = is_tensor(first) and first.requires_grad and first.is_leaf  # A write to `.data` leaves no trace.
        is_replaced = is_tensor(node.value) and not self._is_same_object(node)
        return (
            is_trained
            or is_replaced
            or node.path[-1] in hints.written
            or self._before.get(node.key, (None,))[0] != mark
        )

    def _limit_bytes(self, node: Node, mark: Hashable, hints: Hints) -> int:
        if hints.is_unread(node.path):
            return _MAX_UNREAD_BYTES
        is_new = node.key not in self._before and len(node.path) > 2 and node.path[-1] not in hints.written
        return _MAX_BYTES_OF_NEW if is_new or mark in self._marks else _MAX_BYTES


def put_back(record: Mapping[str, Any], scopes: Scopes) -> list[str]:
    """Restore the values of the scopes that are there, and return the names of those that have no place now."""
    homeless = []
    for saved in (saved for saved in record["values"] if saved["path"][0] in scopes):
        try:
            new, present = scopes.get(saved["same_as"]) if "same_as" in saved else unpack(saved["value"]), None
            with suppress(LookupError):
                present = scopes.get(saved["path"])
            if not ((saved.get("in_place") or type(present) in MAPPINGS[1:]) and refill(present, new)):
                scopes.set(saved["path"], new)
        except (LookupError, TypeError, AttributeError, ValueError):
            with suppress(LookupError):  # A variable that has no value yet gets one before it is used.
                scopes.get(saved["path"][:2])
                homeless.append(in_words(saved["path"]))
    for path, state in record["generators"]:
        with suppress(LookupError):
            if is_generator(generator := scopes.get(path)):
                set_generator_state(generator, state)
    return homeless


def bare(obj: Any) -> Any:
    """Return the model or the optimizer inside a wrapper, or the object itself."""
    kind = type(obj)
    if issubclass(kind, nn.Module) and is_built(obj):
        return unwrap(obj)
    return unwrap_optimizer(obj) if issubclass(kind, Optimizer) or STAND_IN in namespace_of(obj) else obj


def in_words(path: Path) -> str:
    return "".join([path[1], *(f".{step}" if type(step) is str else f"[{step[0]!r}]" for step in path[2:])])


def _walk(scopes: Scopes) -> Iterator[tuple[Node, Hashable]]:
    """Yield each variable and member, nearest first, with its token if it is plain data."""
    waiting, seen = deque(scopes.nodes()), set[int]()
    for _ in range(_MAX_NODES):
        if not waiting:
            return
        node = waiting.popleft()
        if issubclass(type(node.value), _CODE) or (type(name := node.path[-1]) is str and name.startswith("__")):
            continue
        try:
            mark = token(node.value)
        except NotData:
            mark = None
        if mark is not None or id(node.value) not in seen:
            yield node, mark
        if mark is None and id(node.value) not in seen and len(node.path) < _MAX_DEPTH:
            seen.add(id(node.value))
            members = islice(_members(node.value), _MAX_MEMBERS)
            waiting += [Node((*node.path, step), id(node.value), member) for step, member in members]


def _members(obj: Any) -> Iterator[tuple[Hashable, Any]]:
    kind = type(obj)
    if kind in MAPPINGS and len(obj) <= _MAX_MEMBERS:
        yield from (((key,), item) for key, item in list(obj.items()) if type(key) in (str, int))
    elif kind in (list, tuple) and len(obj) <= _MAX_MEMBERS:
        yield from (((index,), item) for index, item in enumerate(list(obj)))
    elif _is_frameworks(kind) and not issubclass(kind, nn.Module):
        return
    elif issubclass(kind, _ENTERED) or not (_package_of(kind) in _NOT_ENTERED or issubclass(kind, Optimizer)):
        is_module = issubclass(kind, nn.Module) and is_built(obj)
        is_wrapper = is_module and wrapped_attribute(obj)  # Its attributes mirror its reducer or its compiled code.
        own = set(namespace_of(obj) if is_wrapper else _modules_own() if is_module else ["_iterator"])
        own.update(*map(_assigned_by, filter(_is_frameworks, type.__getattribute__(kind, "__mro__"))))
        yield from ((name, item) for name, item in _attributes(obj).items() if type(name) is str and name not in own)


def _attributes(obj: Any) -> dict[str, Any]:
    """Return the attributes, those in slots and the script's own layers too, without running the object's code."""
    found = dict.copy(namespace_of(obj)) | slot_values(obj)
    modules = one_of_each_class(modules_in(obj)[1:]) if issubclass(type(obj), nn.Module) and is_built(obj) else []
    if any(_is_scripts(type(module)) for module in modules):
        found |= {name: inner for name, inner in named_modules_in(obj) if name and _is_scripts(type(inner))}
    return found


@functools.cache
def _assigned_by(kind: type) -> frozenset[str]:
    """Return the attributes that a framework's class assigns. Its callback saves what matters of them."""
    codes = (each.__code__ for each in vars(kind).values() if type(each) is types.FunctionType)
    return frozenset(op.argval for code in codes for op in dis.get_instructions(code) if op.opname == "STORE_ATTR")


def _is_frameworks(kind: type) -> bool:
    return str(type.__getattribute__(kind, "__module__")).startswith(_FRAMEWORKS)


@functools.cache
def _modules_own() -> frozenset[str]:
    return frozenset(vars(nn.Module()))


def _is_scripts(kind: type) -> bool:
    """Return whether the script defines this class. A library's layers keep their state in their state dicts."""
    module = sys.modules.get(type.__getattribute__(kind, "__module__"))
    return is_script_file(getattr(module, "__file__", None) or "<unknown>")


def _hides_state(obj: object) -> bool:
    """Return whether the object may well have a state that the training depends on, and that cannot be read."""
    kind = type(obj)
    is_stream = hasattr(kind, "__next__") and _package_of(kind) != "torch" and not hasattr(kind, "write")
    is_native = _package_of(kind) not in _NOT_ENTERED and not (kind.__dictoffset__ or slots_of(kind))
    return (
        is_stream or is_native or kind.__name__ in ("BufferedReader", "Popen", "socket", "Connection", "SystemRandom")
    )


def _identity(value: object) -> "weakref.ref[object] | int":
    """Return a weak reference if the value can have one. Another may come to have its id."""
    return weakref.ref(value) if type(value).__weakrefoffset__ else id(value)


def _package_of(kind: type) -> str:
    return str(type.__getattribute__(kind, "__module__")).partition(".")[0]


def _item(container: Any, key: Any) -> Any:
    """Return the item without making one, as a defaultdict would."""
    if type(container) in MAPPINGS and key not in container:
        raise KeyError(key)
    return container[key]
