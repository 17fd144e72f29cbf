"""What a loader is doing while the script waits for a batch."""

from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

from relight.loop.data.batches import Batch, samples_of
from relight.loop.data.failures import sample_being_loaded
from relight.loop.data.worker_stacks import WorkerStack, stack_of
from relight.torch_utils import loader_compat


class LoaderWait(NamedTuple):
    """The samples that a loader may be at, and the worker whose batch is due, with its stack."""

    samples: list[int] | None
    worker: int | None = None
    stack: WorkerStack | None = None

    @property
    def place(self) -> tuple[str, int] | None:
        return self.stack.place if self.stack else None


def wait_for(batch: Batch, frames: Sequence[FrameType] = ()) -> LoaderWait:
    """Return what holds up a batch. Without workers the `frames` of the waiting thread, outermost first, show that."""
    iterator = batch.loader.iterator()
    if not (owed := loader_compat.owed_batches(iterator)):
        sample = sample_being_loaded(frames)
        return LoaderWait(batch.samples if sample is None else [sample])
    worker = owed[min(owed)]
    stack = stack_of(loader_compat.worker_pid(iterator, worker))
    if stack and stack.sample is not None:
        return LoaderWait([stack.sample], worker, stack)
    # A worker that holds the interpreter's lock cannot even send the batches that it has finished.
    requests = [batch.loader.requests.get(ticket) for ticket in sorted(owed) if owed[ticket] == worker]
    samples = [sample for keys in requests for sample in samples_of(keys) or ()] if batch.fetcher else []
    return LoaderWait(samples or None, worker, stack)
