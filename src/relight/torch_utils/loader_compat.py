"""The private names of torch's DataLoader and its iterators, so that a new release breaks few files."""

import sys
from typing import Any, cast

from torch.utils.data import _utils as loader_utils
from torch.utils.data import dataloader

LoaderIterator = dataloader._BaseDataLoaderIter


def is_worker_loop(function: object) -> bool:
    modules = map(sys.modules.get, ("torch.utils.data._utils.worker", "torchdata.stateful_dataloader.worker"))
    return any(function is module._worker_loop for module in modules if module)


def ticket_of_next_request(iterator: Any) -> int:
    return cast(int, getattr(iterator, "_send_idx", 0))


def outstanding_tickets(iterator: Any) -> dict[int, Any]:
    """Return the requests that workers have been sent and whose batches the script has not had."""
    return getattr(iterator, "_task_info", {})


def sampler_of(iterator: LoaderIterator) -> object:
    return iterator._index_sampler


def has_yielded(iterator: LoaderIterator) -> bool:
    """Return whether the iterator has given a batch in the present epoch."""
    return iterator._num_yielded > 0


def batches_given(iterator: LoaderIterator) -> int:
    return iterator._num_yielded


def set_batches_given(iterator: LoaderIterator, count: int) -> None:
    iterator._num_yielded = count


def workers_of(iterator: LoaderIterator) -> int:
    return iterator._num_workers


def drop_request(iterator: Any) -> Any:
    """Pass over the sampler's next batch, and over the worker whose turn it is. Return the batch's keys."""
    next(iterator._worker_queue_idx_cycle)
    return next(iterator._sampler_iter)


def has_open_workers(loader: Any) -> bool:
    return bool(loader.persistent_workers and loader._iterator)


def has_workers(iterator: LoaderIterator) -> bool:
    return iterator._num_workers > 0


def has_persistent_workers(iterator: LoaderIterator) -> bool:
    return has_workers(iterator) and iterator._persistent_workers


def skip_batches(iterator: Any, count: int) -> Any:
    """Advance a loader without workers, and load nothing. Return the keys of the last batch, or raise StopIteration."""
    keys = iterator._next_index()
    for _ in range(count - 1):
        keys = next(iterator._sampler_iter)
    iterator._num_yielded += count
    return keys


def fetcher_of(iterator: LoaderIterator) -> Any:
    """Return an object with `fetch(indices)`, `dataset`, `collate_fn` and `auto_collation`, for a map dataset."""
    if iterator._dataset_kind != dataloader._DatasetKind.Map:
        return None
    fetcher_type = loader_utils.fetch._MapDatasetFetcher
    return fetcher_type(iterator._dataset, iterator._auto_collation, iterator._collate_fn, drop_last=False)
