"""The private names of torch's DataLoader and its iterators, so that a new release breaks few files."""

import re
import sys
import traceback
from types import FrameType
from typing import Any, NamedTuple, cast

from torch.utils.data import _utils as loader_utils
from torch.utils.data import dataloader, dataset

from relight.util.errors import chain_of

LoaderIterator = dataloader._BaseDataLoaderIter
WORKER_LOOP = "_worker_loop"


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


def sample_order_of(iterator: LoaderIterator) -> object:
    """Return the sampler of single samples, inside any that groups them into batches."""
    return getattr(iterator._index_sampler, "sampler", iterator._index_sampler)


def base_seed_of(iterator: LoaderIterator) -> int:
    return int(iterator._base_seed)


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


class Fetch(NamedTuple):
    """A fetcher's call, as far as it has got."""

    dataset: Any
    keys: Any  # one for each sample, or None if the dataset gives whole batches or is iterable
    loaded: list[Any] | None  # the samples, once the collate function has them


def fetch_in(frame: FrameType) -> Fetch | None:
    """Return what the frame is loading, if it is a fetcher's."""
    if frame.f_code.co_name != "fetch" or frame.f_globals is not vars(loader_utils.fetch):
        return None
    fetcher, keys, data = (frame.f_locals.get(name) for name in ("self", "possibly_batched_index", "data"))
    if fetcher is None or not fetcher.auto_collation:
        return Fetch(getattr(fetcher, "dataset", None), None, None)
    if isinstance(fetcher, loader_utils.fetch._MapDatasetFetcher):
        return Fetch(fetcher.dataset, keys, data if isinstance(data, list) else None)
    is_whole = data is not None and keys is not None and (fetcher.ended or len(data) == len(keys))
    return Fetch(fetcher.dataset, None, data if is_whole else None)


def turn_of_loop_in(frame: FrameType) -> tuple[object, object] | None:
    """Return the dataset and the key, if the frame is torch's loop over a batch's keys. Python 3.12 has none."""
    is_torchs = frame.f_globals is vars(loader_utils.fetch) or frame.f_globals is vars(dataset)
    if not is_torchs or frame.f_code.co_name != "<listcomp>" or not {"self", "idx"} <= set(scope := frame.f_locals):
        return None
    owner = scope["self"]
    return owner if isinstance(owner, dataset.Dataset) else owner.dataset, scope["idx"]


def wrapper_behind(error: BaseException) -> object | None:
    """Return the `ExceptionWrapper` in which a worker has sent the error."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return frames[-1].f_locals.get("self") if frames and frames[-1].f_code.co_name == "reraise" else None


def is_timeout(error: BaseException) -> bool:
    """Return whether a loader has raised the error because no worker has answered within its `timeout`."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return bool(frames) and frames[-1].f_code.co_name == "_get_data" and "timed out" in str(error)


def is_worker_crash(error: BaseException) -> bool:
    """Return whether the error tells of a worker that has died of its own code, and not of a kill or a full disk."""
    crash = r"DataLoader worker \(pid \d+\) is killed by signal: (Segmentation|Abort|Floating|Illegal)"
    return any(type(link) is RuntimeError and re.match(crash, str(link)) for link in chain_of(error))


def owed_batches(iterator: Any) -> dict[int, int]:
    """Return the number of the worker, by ticket, for each batch that has been asked for and has not arrived."""
    return {ticket: task[0] for ticket, task in outstanding_tickets(iterator).copy().items() if len(task) == 1}


def worker_pid(iterator: Any, worker: int) -> int:
    return cast(int, iterator._workers[worker].pid)
