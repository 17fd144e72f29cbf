"""Keeping the random states of a loader's workers, so that a resume need not load the finished batches again."""

import functools
import itertools
import pickle
import struct
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from relight.state.serialize import rng
from relight.state.serialize.tensors import tensor_to_bytes
from relight.util.patches import Function, Patch

_SLOT_BYTES = 32 << 10
_HEADER = struct.Struct("<QQ")  # how many batches of the pass the worker has made, and the length of what follows


class WorkerStates:
    """Shared memory in which each worker notes its states after each of its last few batches.

    They are pickled, and never reach the disk that way. Raises RuntimeError if shared memory cannot be had.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        depth = (loader.prefetch_factor or 0) + 3  # A worker is that far ahead at most.
        self._slots = torch.zeros(
            loader.num_workers, depth, _SLOT_BYTES, dtype=torch.uint8, device="cpu"
        ).share_memory_()

    @staticmethod
    def suits(loader: DataLoader[Any]) -> bool:
        """Return whether the loader's workers take its batches in turn."""
        return bool(loader.num_workers) and loader.in_order and not isinstance(loader.dataset, IterableDataset)

    def starter(self, own: Callable[[int], None] | None, saved: dict[str, Any] | None) -> Callable[[int], None]:
        """Return a `worker_init_fn` that runs the script's `own`, and then gives the worker any `saved` states."""
        return functools.partial(_start_worker, self._slots, own, saved)

    def before(self, batch: int, *, are_new: bool) -> dict[str, Any] | None:
        """Return what the workers need to go on with that batch, or None if one has yet to tell its state.

        Workers that `are_new` with this pass have the state of their seed until their first batch.
        """
        count, depth, _ = self._slots.shape
        made = [len(range(worker, batch, count)) for worker in range(count)]
        states: list[Any] = []
        for worker in range(count):
            slot = tensor_to_bytes(self._slots[worker, made[worker] % depth])
            noted, length = _HEADER.unpack_from(slot)
            if (noted != made[worker]) if made[worker] else not are_new:
                return None
            states.append(pickle.loads(slot[_HEADER.size :][:length]) if made[worker] else None)
        return {"batch": batch, "made": made, "states": states}


def _start_worker(
    slots: torch.Tensor, own: Callable[[int], None] | None, saved: dict[str, Any] | None, worker: int
) -> None:
    if own:
        own(worker)
    generators = list(filter(rng.is_generator, rng.stateful_parts(getattr(get_worker_info(), "dataset", None))))
    if saved and saved["states"][worker]:
        states, of_dataset = saved["states"][worker]
        rng.set_global_randomness(states)
        for generator, state in zip(generators, of_dataset, strict=False):
            rng.set_generator_state(generator, state)
    passes: dict[Any, itertools.count[int]] = {}
    first_numbers = iter([saved["made"][worker] + 1] if saved else [])

    def around_fetch(original: Function, fetcher: Any, /, *args: Any) -> Any:
        # A dataset may have a loader of its own.
        if fetcher.dataset is not getattr(get_worker_info(), "dataset", None):
            return original(fetcher, *args)
        if fetcher not in passes:  # Each pass has a new one.
            passes.clear()
            passes[fetcher] = itertools.count(next(first_numbers, 1))
        try:
            return original(fetcher, *args)
        finally:
            with suppress(Exception):
                made, slot = next(passes[fetcher]), slots[worker]
                content = pickle.dumps((rng.host_randomness(), list(map(rng.generator_state, generators))))
                note = torch.frombuffer(bytearray(_HEADER.pack(made, len(content)) + content), dtype=torch.uint8)
                slot[made % len(slot), : len(note)] = note

    Patch.WORKER_FETCH.install(ExitStack(), around_fetch)
