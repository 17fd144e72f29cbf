"""Making a failed batch again, whole or from some of its rows."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.utils.data import default_collate

from relight.loop.data.batches import Batch
from relight.torch_utils.tree import Leaves

BatchSource = Callable[[list[int]], object]  # gives a batch of these rows of the failed one


def batch_sources(batch: Batch) -> Iterator[BatchSource]:
    """Yield the ways to make the batch: from its own tensors if a row of them is a sample, and from the dataset."""
    if not batch.samples or not isinstance(batch.plain_keys, list):
        return
    size = (len(batch.samples),)
    is_stacked = batch.fetcher.collate_fn is default_collate and batch.whole
    if is_stacked and batch.leaves and all(leaf.shape[:1] == size for leaf in batch.leaves.values()):
        yield lambda rows: _nested({path: leaf[rows] for path, leaf in batch.leaves.items()})
    yield from_dataset(batch)


def from_dataset(batch: Batch) -> BatchSource:
    """Load the samples once and collate them on request. If they cannot be loaded, leave that to each request."""
    fetcher, keys = batch.fetcher, batch.samples or []
    if (loaded := loaded_samples(batch)) is None:
        return lambda rows: fetcher.fetch([keys[row] for row in rows])
    # A collate function may take its samples apart.
    return lambda rows: fetcher.collate_fn([copy.copy(loaded[row]) for row in rows])


@functools.cache
def loaded_samples(batch: Batch) -> list[Any] | None:
    """Return the batch's samples as the collate function gets them, or None. Only for a sandbox, which soon ends."""
    loading = copy.copy(batch.fetcher)
    loading.collate_fn = list
    with suppress(Exception):
        return loading.fetch(batch.samples) if loading.auto_collation else None
    return None


def _nested(leaves: Leaves) -> Tensor | list[object] | dict[object, object]:
    """Return lists and dicts with these tensors at their paths, and None for what else the lists held."""
    if () in leaves:
        return leaves[()]
    keys: dict[Any, None] = dict.fromkeys(path[0] for path in leaves)
    members = {key: _nested({path[1:]: leaf for path, leaf in leaves.items() if path[0] == key}) for key in keys}
    is_list = all(type(key) is int for key in keys)
    return [members.get(index) for index in range(max(keys) + 1)] if is_list else dict(members)
