"""Noticing that a process trains, and that its training is not being saved."""

import time
from collections.abc import Callable, Sequence

from torch import Tensor

from relight.loop.listener import LoopListener
from relight.loop.tracker import LoopTracker
from relight.record.events.writer import EventWriter
from relight.runtime.checkpointer import Checkpointer
from relight.util.console import say
from relight.util.gaps import note_gap

_PATIENCE_S = 15.0
_MIN_PASSES = 3
_NO_UPDATE = "backward passes run, but no optimizer steps and no weights are changed in place"
_NO_LOOP = "the script has a relight.Run, but its loop goes through neither run.batches nor run.epochs"
_NO_SNAPSHOT = "steps are taken, but no snapshot is"


class FirstSigns(LoopListener):
    """Calls `on_training` before anything of a training is recorded. An optimizer alone is no sign: it may be idle."""

    def __init__(self, loop: LoopTracker, on_training: Callable[[], None]) -> None:
        self._loop, self._on_training = loop, on_training

    def note(self) -> None:
        if self._loop.models.any_optimizer():
            self._on_training()

    def on_batch_boundary(self, step: int, *, may_save: bool) -> None:
        if not step:
            self.note()

    def on_backward(self, outputs: Sequence[Tensor]) -> None:
        self._on_training()

    def on_before_update(self, step: int) -> None:
        self._on_training()


class UnsavedWarning(LoopListener):
    """Says once, early, that backward passes run and nothing is being saved, and why."""

    def __init__(self, loop: LoopTracker, checkpointer: Checkpointer, events: EventWriter) -> None:
        self._loop, self._checkpointer, self._events = loop, checkpointer, events
        self._passes, self._first_at, self._is_settled = 0, 0.0, False

    def on_any_backward(self) -> None:
        if self._is_settled:
            return
        self._passes, self._first_at = self._passes + 1, self._first_at or time.monotonic()
        if self._loop.step and self._checkpointer.schedule.last_step is not None:
            self._is_settled = True
        elif time.monotonic() - self._first_at > _PATIENCE_S and (why := self.note_reason()) and not self._events.rank:
            say(f"relight: nothing is being saved: {why}.")

    def note_reason(self) -> str | None:
        """Record why nothing has been saved, and return that. Returns None if all is well so far."""
        loop = self._loop
        is_accumulating = not loop.step and loop.pending_passes >= self._passes - 1
        is_saved = loop.step and self._checkpointer.schedule.last_step is not None
        if self._is_settled or is_saved or is_accumulating or self._passes < _MIN_PASSES:
            return None
        self._is_settled = True
        why = _NO_UPDATE if not loop.step else _NO_LOOP if self._checkpointer.declared else _NO_SNAPSHOT
        note_gap("The weights", why)
        return why
