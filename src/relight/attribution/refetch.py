"""Loading samples a second time, without the script being able to tell."""

import random
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress

import torch
from torch import Tensor

from relight.loop.data.batches import Batch
from relight.torch_utils.tree import Path, leaves_of
from relight.util.sandbox import Result, in_sandbox

_TIME_LIMIT_S = 10.0


def in_torch_sandbox(limit_s: float, work: Callable[..., Iterable[Result]], *arguments: object) -> Result | None:
    """Do as `in_sandbox`, for work that uses torch."""

    def on_one_thread() -> Iterable[Result]:
        torch.set_num_threads(1)  # OpenMP's threads did not come along.
        return work(*arguments)

    return in_sandbox(on_one_thread, limit_s)


def count_in_each_sample(batch: Batch, paths: list[Path] | None, count: Callable[[Tensor], int]) -> list[int] | None:
    """Collate each sample alone, and sum `count` over its tensors at `paths`, or over all of them.

    Returns None if that fails or is slow.
    """

    def work() -> list[int]:
        deadline, counts = time.monotonic() + _TIME_LIMIT_S, []
        for sample in batch.samples or []:
            if time.monotonic() > deadline:
                raise TimeoutError
            leaves = leaves_of(batch.fetcher.fetch([sample]))
            counts.append(sum(count(leaves[path].cpu()) for path in paths or leaves))
        return counts

    with suppress(Exception):
        # A dataset made for workers may open files on first use, which the next epoch's workers must not inherit.
        if batch.loader.from_workers:
            return in_torch_sandbox(_TIME_LIMIT_S, lambda: [work()])
        return _keeping_random_state(work)
    return None


def _keeping_random_state(work: Callable[[], list[int]]) -> list[int]:
    with torch.random.fork_rng(devices=[]), ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        if numpy_random := sys.modules.get("numpy.random"):
            restore.callback(numpy_random.set_state, numpy_random.get_state())
        return work()
