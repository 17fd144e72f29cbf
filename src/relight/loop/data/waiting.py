"""What a loader is doing while the script waits for a batch."""

from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

from relight.loop.data.batches import Batch, samples_of
from relight.loop.data.failures import row_being_loaded
from relight.loop.data.worker_stacks import WorkerStack, stacks_of
from relight.torch_utils import loader_compat


class LoaderWait(NamedTuple):
    """The samples that are being loaded, and the workers' stacks by their number."""

    samples: list[int] | None
    exact: bool
    worker: int | None  # the one whose batch is due
    stacks: dict[int, WorkerStack]

    @property
    def place(self) -> tuple[str, int] | None:
        """The line that this worker is at."""
        frame = self.stacks[self.worker].place if self.worker in self.stacks else None
        return frame[:2] if frame else None


def wait_for(batch: Batch, frames: Sequence[FrameType] = ()) -> LoaderWait:
    """Return what holds up a batch. Without workers the `frames` of the waiting thread, outermost first, show that."""
    iterator, keys, row, worker, stacks = batch.loader.iterator(), batch.keys, row_being_loaded(frames), None, {}
    if request := loader_compat.awaited_request(iterator):
        keys, worker = batch.loader.requests.get(request[0]), request[1]
        stacks = stacks_of(loader_compat.worker_pids(iterator))
        row = stacks[worker].row if worker in stacks else None
    samples = samples_of(keys) if batch.fetcher else None
    if samples and row is not None and row < len(samples):
        samples = [samples[row]]
    return LoaderWait(samples, len(samples or ()) == 1, worker, stacks)
