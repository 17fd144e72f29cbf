"""The state from before a rise of the loss: holding on to it, writing it to disk, and putting it back."""

import itertools
from typing import Any

from torch import nn
from torch.optim import Optimizer

from relight.loop.tracker import LoopTracker
from relight.record.checkpoint.manifest import Checkpoint
from relight.record.checkpoint.persist import discard_after, persist_up_to
from relight.record.checkpoint.room import before_divergence
from relight.record.events.writer import EventWriter
from relight.record.shm import SharedMemory
from relight.runtime.checkpointer import Checkpointer
from relight.state.checkpoint_reader import CheckpointReader
from relight.torch_utils import distributed
from relight.torch_utils.modules import parameters_of, unwrap_optimizer
from relight.util.errors import RecordError
from relight.util.format import listed


class EarlierState:
    """Keeps a snapshot in its slot while the loss is unusual, and on disk once it has diverged."""

    def __init__(
        self, loop: LoopTracker, checkpointer: Checkpointer, events: EventWriter, memory: SharedMemory
    ) -> None:
        self._loop, self._checkpointer, self._events, self._memory = loop, checkpointer, events, memory
        self._barriers = itertools.count()
        self._held: int | None = None

    def hold(self, good_step: int | None) -> None:
        """Keep the newest snapshot up to that step from being overwritten. None lets go of it."""
        if good_step != self._held:
            if self._events.rank_info:  # All have to choose the same one.
                self._checkpointer.snapshotter.wait()
            self._checkpointer.snapshotter.pin(good_step)
            self._held = good_step

    def keep(self, good_step: int, level: float, *, together: bool) -> Checkpoint | None:
        """Record the divergence, and return the checkpoint from before it. `together` says that all ranks are here."""
        if together or not self._events.rank:
            self._events.diverged(good_step, level)  # First, or the older checkpoint might be pruned.
        try:
            persist_up_to(good_step, self._memory, self._events.folder)
            self._checkpointer.snapshotter.pin(None)
        except RecordError as problem:
            self._events.noted(f"The snapshot from before the divergence is only in memory: {problem}")
        if together:
            self._wait_for_ranks("")
        return before_divergence(self._events.folder)

    def discard_ruined(self, good: Checkpoint | None) -> None:
        """Drop the snapshots after `good`, if there is one, and take no more. A resume then starts from it."""
        if good:
            self._checkpointer.snapshotter.wait()
            self._checkpointer.ruined_at = self._loop.step
            discard_after(good.step, self._memory, self._events.folder)

    def put_back(self, good: Checkpoint | None) -> int:
        """Load the models and the optimizers' state on all ranks, and return the step that they are from.

        The schedulers, the optimizers' settings and the place in the data stay as they are. Raises RecordError on all
        ranks, and then changes nothing.
        """
        problem = ""
        try:
            objects, source = self._objects_to_load(good)
        except RecordError as error:
            problem = str(error)
        if problem := self._wait_for_ranks(problem):
            raise RecordError(problem)
        optimizers = [unwrap_optimizer(obj) for obj in objects.values() if isinstance(obj, Optimizer)]
        groups = [optimizer.param_groups for optimizer in optimizers]
        source.load(objects, {name: name for name in objects})
        for optimizer, own in zip(optimizers, groups, strict=True):
            optimizer.param_groups = own
            for gradient in (weight.grad for weight in parameters_of(optimizer) if weight.grad is not None):
                gradient.detach().zero_()
        self._checkpointer.snapshotter.wait()
        discard_after(source.step, self._memory, self._events.folder)
        self._wait_for_ranks("")  # Until all have read the checkpoint, the record of the divergence keeps it.
        self._checkpointer.schedule.start_from(None)
        return source.step

    def _objects_to_load(self, good: Checkpoint | None) -> tuple[dict[str, Any], CheckpointReader]:
        """Return the objects to load by their entries, and the reader. Raises RecordError."""
        if good is None:
            raise RecordError("no snapshot from before it is left")
        declared, source = self._checkpointer.declared, CheckpointReader.of_checkpoint(good)
        state = declared.everything() if declared else self._checkpointer.discovered.for_snapshot()
        found = {named.name: named.obj for named in state.objects if isinstance(named.obj, (nn.Module, Optimizer))}
        objects = {name: obj for name, obj in found.items() if name in source.entries}
        lacking = [name for name, obj in found.items() if isinstance(obj, Optimizer) and name not in objects]
        if lacking or good.lacks_weights or not objects:
            raise RecordError(f"the snapshot lacks {listed(lacking) or 'a part of the weights'}")
        source.check_fit(objects)
        for name in objects:
            good.verify(name)
        return objects, source

    def _wait_for_ranks(self, problem: str) -> str:
        """Wait for the other ranks, and return the problem of any."""
        if not (self._events.rank_info and distributed.rank_and_size()):
            return problem
        return max(distributed.exchange(f"divergence/{next(self._barriers)}", problem, self._events.rank_info.attempt))
