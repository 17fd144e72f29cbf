"""Walking and copying the containers that hold a batch or a model's output."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from itertools import islice
from typing import Any

import torch
from torch import Tensor

Path = tuple[object, ...]
Leaves = dict[Path, Tensor]

_MAX_LEAVES = 64
_MAX_DEPTH = 4


def leaves_of(data: object) -> Leaves:
    """Return a batch's first few plain tensors by their paths, also from the attributes of the script's own classes.

    This runs in every step, so its depth and breadth are bounded.
    """
    leaves: Leaves = {}
    _add_leaves(leaves, data, ())
    return leaves


def path_name(path: Path) -> str:
    return "/".join(["batch", *map(str, path)])


def flatten(obj: Any, is_leaf: Callable[[Any], bool] = lambda _: False) -> list[Any]:
    """Return all that nested tuples, lists, mappings and dataclasses hold."""
    if is_leaf(obj) or (children := _children(obj)) is None:
        return [obj]
    return [leaf for _, child in children for leaf in flatten(child, is_leaf)]


def tensors_of(obj: object) -> list[Tensor]:
    return [leaf for leaf in flatten(obj) if isinstance(leaf, Tensor)]


def map_leaves(change: Callable[[Any], Any], obj: Any, is_leaf: Callable[[Any], bool] = lambda _: False) -> Any:
    """Return a copy of the containers, with `change` applied to each leaf that `flatten` would give."""
    if is_leaf(obj) or (children := _children(obj)) is None:
        return change(obj)
    changed = {key: map_leaves(change, child, is_leaf) for key, child in children}
    if isinstance(obj, (list, tuple)):
        return type(obj)(*changed.values()) if hasattr(obj, "_fields") else type(obj)(changed.values())
    if isinstance(obj, Mapping) and not isinstance(obj, MutableMapping):
        return changed
    result = copy.copy(obj)
    for key, value in changed.items():
        if isinstance(result, MutableMapping):
            result[key] = value
        else:
            object.__setattr__(result, key, value)  # The dataclass may be frozen.
    return result


def _add_leaves(leaves: Leaves, data: object, path: Path) -> None:
    if isinstance(data, Tensor):
        if data.layout is torch.strided and not data.is_nested and not data.requires_grad:
            leaves[path] = data
    elif len(path) < _MAX_DEPTH and not isinstance(data, (str, bytes, int, float, type)):
        for key, child in islice(_children(data, any_object=True) or (), _MAX_LEAVES):
            if len(leaves) == _MAX_LEAVES:
                break
            _add_leaves(leaves, child, (*path, key))


def _children(obj: Any, any_object: bool = False) -> Iterable[tuple[Any, Any]] | None:
    """Return a container's keys and values, or None for a leaf. With `any_object`, attributes count too."""
    if isinstance(obj, (list, tuple)):
        return enumerate(obj)
    if isinstance(obj, (dict, Mapping)):  # The test for dict is quicker.
        return iter(obj.items())
    if any_object:
        return iter(getattr(obj, "__dict__", {}).items())
    if dataclasses.is_dataclass(obj) and not isinstance(obj, type):
        return [(field.name, getattr(obj, field.name)) for field in dataclasses.fields(obj)]
    return None
