"""Learning from a loader's forked workers which random streams they draw from."""

import copy
import json
import mmap
import os
import pickle
import zlib
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch.utils.data import get_worker_info

from relight.state.serialize import rng
from relight.util.patches import Function, Patch

_SLOTS, _SLOT_BYTES = 128, 512
_MAX_STREAMS = 4
_SEARCHED_BYTES = 4 << 20


class WorkerReport(NamedTuple):
    """The generators that a worker has drawn from for its first batch, each with a hash of its state before."""

    dataset: int  # its id
    base_seed: int  # of the pass
    step: int  # at which the pass began
    worker: int
    streams: dict[str, int]


class WorkerSeeds:
    """Shared memory in which each new worker leaves a report."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, _SLOTS * _SLOT_BYTES)

    def reports(self) -> list[WorkerReport]:
        found = []
        for start in range(0, len(self._memory), _SLOT_BYTES):
            with suppress(ValueError, TypeError):  # It is empty, or being written.
                if self._memory[start]:
                    found.append(WorkerReport(*json.loads(self._memory[start : start + _SLOT_BYTES])))
        return found

    def report_first_batch(self, step: int) -> None:
        """Have this process, a worker that has just been forked, report after its first batch."""
        undo = ExitStack()

        def around_fetch(original: Function, fetcher: Any, /, *args: Any) -> Any:
            undo.close()
            before = {}
            with suppress(Exception):
                before = {name: (each, _copy_of(each)) for name, each in rng.named_generators(fetcher.dataset).items()}
            batch = original(fetcher, *args)
            with suppress(Exception):
                self._write(step, {name: then for name, (now, then) in before.items() if _has_drawn(then, now)})
            return batch

        Patch.WORKER_FETCH.install(undo, around_fetch)

    def _write(self, step: int, used: dict[str, Any]) -> None:
        worker: Any = get_worker_info()
        streams = {
            name: zlib.crc32(pickle.dumps(rng.generator_state(used[name]))) for name in list(used)[:_MAX_STREAMS]
        }
        report = WorkerReport(id(worker.dataset), worker.seed - worker.id, step, worker.id, streams)
        start = os.getpid() % _SLOTS * _SLOT_BYTES
        self._memory[start : start + _SLOT_BYTES] = json.dumps(report).encode().ljust(_SLOT_BYTES)


def _copy_of(generator: Any) -> Any:
    return generator.clone_state() if isinstance(generator, torch.Generator) else copy.deepcopy(generator)


def _has_drawn(before: Any, now: Any) -> bool:
    """Return whether a generator has gone on in its stream. One that was seeded anew, as for each sample, has not."""
    if rng.generator_state(before) == rng.generator_state(now):
        return False
    if isinstance(now, torch.Generator):
        return bool(now.initial_seed() == before.initial_seed())
    return _next_bytes(now, 24)[8:] in _next_bytes(before, _SEARCHED_BYTES)


def _next_bytes(generator: Any, count: int) -> bytes:
    own = _copy_of(generator)
    return bytes(own.randbytes(count) if hasattr(own, "randbytes") else own.bytes(count))
