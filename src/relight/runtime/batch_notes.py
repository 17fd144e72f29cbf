"""Noting which batch is being trained on, so that a crash can name it and `relight replay` can run it again."""

from contextlib import suppress

import torch

from relight.incidents.incident import Incident
from relight.loop.data.batches import Batch
from relight.loop.listener import LoopListener
from relight.record.events.writer import EventWriter
from relight.record.failed_batch import RANDOM_STATE, FailedBatch, write_failed_batch
from relight.record.shm import SharedMemory
from relight.state.serialize.tensors import stored
from relight.torch_utils.tree import path_name

_MAX_BATCH_BYTES = 1 << 30


class BatchNotes(LoopListener):
    """Keeps a note of the current batch in shared memory for the supervisor, and writes a failed batch to disk."""

    def __init__(self, events: EventWriter, memory: SharedMemory) -> None:
        self._events, self._memory = events, memory
        self._number: int | None = None
        self.random_at_fetch: torch.Tensor | None = None

    def note_number(self, step: int, number: int) -> None:
        """Note that a `Run` is about to fetch its batch of that number, which a restart can then leave out."""
        self._number = number
        self._memory.note_batch({"step": step, "number": number})

    def on_batch(self, step: int, batch: Batch) -> None:
        self.random_at_fetch = torch.get_rng_state()
        note: dict[str, object] = {"step": step, "number": self._number}
        if batch.loader.candidate_count == 1:
            note["keys"], note["loop"] = batch.plain_keys, batch.loader.loop
        self._memory.note_batch(note)

    def keep_failed(self, incident: Incident, batch: Batch, *, is_latest: bool) -> None:
        """Write the batch behind an incident to the run folder."""
        if self._events.rank_info or incident.phase == "optimizer" or incident.step is None:
            return
        leaves = {path_name(path): leaf for path, leaf in batch.leaves.items()} if batch.whole else {}
        if sum(leaf.nbytes for leaf in leaves.values()) > _MAX_BATCH_BYTES:
            leaves = {}
        if is_latest and self.random_at_fetch is not None:
            leaves[RANDOM_STATE] = self.random_at_fetch
        for kept in (leaves, {name: leaf for name, leaf in leaves.items() if leaf.is_cpu}):
            failed = FailedBatch(step=incident.step, loop=batch.loader.loop, keys=batch.plain_keys, tensors=list(kept))
            with suppress(Exception):  # The device may no longer be readable.
                write_failed_batch(self._events.folder, failed, {name: stored(leaf) for name, leaf in kept.items()})
                return
