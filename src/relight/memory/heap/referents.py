"""What a Python object refers to, and what each reference is called. None of the object's own code is run."""

import contextlib
import functools
import gc
import sys
import types
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn

from relight.torch_utils import module_compat
from relight.torch_utils.callsite import is_script_file
from relight.torch_utils.variables import members_of, namespace_of, slot_values, variables_of

Referent = tuple[str, object]

_MAX_ITEMS = 1024  # Of a longer container, a sample is taken.
_MAX_KEY_LENGTH = 40
_CONTAINERS = (dict, list, tuple, deque, set, frozenset)
_CACHE = type(functools.lru_cache(len))
_WITHOUT_NAMES = (functools.partial, _CACHE, types.TracebackType, BaseException)


class Referents(NamedTuple):
    """What one object refers to, each with a label such as `.name` or `[3]`."""

    labelled: list[Referent]
    share: float = 1  # of the container's items that are listed
    room_to_grow: float | None = None  # for a bounded container: what it can still take, over what it has


def referents_of(obj: Any) -> Referents:
    # By type, not isinstance: that would run the code of any proxy that the script holds.
    kind = type(obj)
    if issubclass(kind, types.ModuleType) or str(vars(kind).get("__module__")).startswith("relight."):
        return Referents([])
    if issubclass(kind, type):
        return Referents(_labelled(vars(obj).items()) if _is_scripts_class(obj) else [])
    if issubclass(kind, _CONTAINERS):
        return _items(obj)
    if kind is types.FunctionType:
        return Referents(_of_function(obj))
    if kind is types.MethodType or kind is types.BuiltinMethodType:
        return Referents([(".__self__", obj.__self__)])
    if kind is types.GeneratorType:
        return Referents(_labelled(variables_of(obj.gi_frame)) if obj.gi_frame else [])
    if kind is types.FrameType:
        return Referents(_labelled(variables_of(obj)) if obj.f_locals is not obj.f_globals else [])
    if issubclass(kind, _WITHOUT_NAMES):
        return Referents([("", referent) for referent in gc.get_referents(obj)], room_to_grow=_room_in_cache(obj))
    return Referents(_attributes(obj))


def _is_scripts_class(kind: type) -> bool:
    name = vars(kind).get("__module__")
    return name == "__main__" or (isinstance(name, str) and is_scripts_module(sys.modules.get(name)))


def is_scripts_module(module: object) -> bool:
    file = namespace_of(module).get("__file__")
    return isinstance(file, str) and is_script_file(file)


def _labelled(pairs: Iterable[tuple[Any, object]]) -> list[Referent]:
    return [(f".{name}", value) for name, value in list(pairs) if type(name) is str and not name.endswith("__")]


def _items(container: Any) -> Referents:
    """Return a sample of the items. They are read through the built-in base, which a subclass cannot override."""
    base: Any = next(base for base in _CONTAINERS if issubclass(type(container), base))
    items = list(dict.values(container) if base is dict else base.__iter__(container))
    sample = range(0, len(items), len(items) // _MAX_ITEMS + 1)
    if base is dict:
        keys = list(dict.keys(container))
        labelled = [(f"[{_key(keys[index], index)}]", items[index]) for index in sample if index < len(keys)]
    else:
        labelled = [(f"[{index}]", items[index]) for index in sample]
    longest = deque.maxlen.__get__(container) if base is deque else None
    room = longest / len(items) - 1 if longest and items else None
    if type(container) is not base and namespace_of(container) is not container:
        labelled += _labelled(members_of(container))
    return Referents(labelled, len(sample) / len(items) if items else 1, room)


def _key(key: object, position: int) -> str:
    is_plain = type(key) is str or (type(key) is int and key.bit_length() <= 64)
    return repr(key)[:_MAX_KEY_LENGTH] if is_plain else f"<key {position}>"


def _of_function(function: types.FunctionType) -> list[Referent]:
    """Return a function's attributes, its default arguments and the variables of its closure."""
    code, defaults = function.__code__, function.__defaults__ or ()
    pairs = [*vars(function).items(), *(function.__kwdefaults__ or {}).items()]
    pairs += zip(reversed(code.co_varnames[: code.co_argcount]), reversed(defaults), strict=False)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty.
            pairs.append((name, cell.cell_contents))
    return _labelled(pairs)


def _room_in_cache(obj: Any) -> float | None:
    info = obj.cache_info() if type(obj) is _CACHE else None
    return info.maxsize / info.currsize - 1 if info and info.maxsize and info.currsize else None


def _attributes(obj: object) -> list[Referent]:
    """Return the attributes, with those in slots, and with a module's parameters, buffers and children."""
    attributes = dict(members_of(obj)) | slot_values(obj)
    if issubclass(type(obj), nn.Module):
        for registry in module_compat.MODULE_REGISTRIES:
            attributes.update(attributes.pop(registry, {}).items())
    labelled = _labelled(attributes.items())
    return [(f"[{label[1:]}]" if label[1:].isdecimal() else label, value) for label, value in labelled]
