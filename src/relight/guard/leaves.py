"""The tensors inside a batch, whatever holds them."""

from collections.abc import Iterator, Mapping
from itertools import islice

import torch
from torch import Tensor

Path = tuple[object, ...]
Leaves = dict[Path, Tensor]

_MOST_LEAVES = 64
_DEEPEST = 4


def leaves_of(data: object) -> Leaves:
    """The first few, by their path in the batch."""
    return dict(islice(_walk(data, ()), _MOST_LEAVES))


def path_name(path: Path) -> str:
    return "/".join(["batch", *map(str, path)])


def _walk(data: object, path: Path) -> Iterator[tuple[Path, Tensor]]:
    if isinstance(data, Tensor):
        if data.layout == torch.strided and not data.is_nested and not data.requires_grad:
            yield path, data
    elif len(path) < _DEEPEST and not isinstance(data, (str, bytes, int, float, type)):
        for key, item in islice(_items(data), _MOST_LEAVES):
            yield from _walk(item, (*path, key))


def _items(data: object) -> Iterator[tuple[object, object]]:
    if isinstance(data, (list, tuple)):
        return enumerate(data)
    if isinstance(data, (dict, Mapping)):  # The first is quicker.
        return iter(data.items())
    return iter(getattr(data, "__dict__", {}).items())
