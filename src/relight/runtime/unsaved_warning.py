"""Saying early that a training is not being saved, or could not be resumed."""

import time

from relight.loop.listener import LoopListener
from relight.loop.tracker import LoopTracker
from relight.record.events.writer import EventWriter
from relight.record.resuming import RESUMING
from relight.runtime.checkpointer import Checkpointer
from relight.runtime.script_position import ScriptPosition
from relight.util.console import say
from relight.util.gaps import note_gap

_PATIENCE_S = 15.0
_MIN_PASSES = 3
_NO_UPDATE = "backward passes run, but no optimizer steps and no weights are changed in place"
_NO_LOOP = "the script has a relight.Run, but its loop goes through neither run.batches nor run.epochs"
_NO_SNAPSHOT = "steps are taken, but no snapshot is"


class UnsavedWarning(LoopListener):
    """Says once, early, that backward passes run and nothing is being saved, and why."""

    def __init__(
        self, loop: LoopTracker, checkpointer: Checkpointer, position: ScriptPosition, events: EventWriter
    ) -> None:
        self._loop, self._checkpointer, self._events = loop, checkpointer, events
        self._position, self._has_told_of_position = position, False
        self._passes, self._first_at, self._is_settled = 0, 0.0, False

    def on_any_backward(self) -> None:
        if self._is_settled:
            return
        self._passes, self._first_at = self._passes + 1, self._first_at or time.monotonic()
        if self._loop.step and self._checkpointer.schedule.last_step is not None:
            self._is_settled = True
        elif time.monotonic() - self._first_at > _PATIENCE_S and (why := self.note_reason()) and not self._events.rank:
            say(f"relight: nothing is being saved: {why}.")

    def on_step(self, step: int, loss: float) -> None:
        if (why := self._position.obstacle) and step > _MIN_PASSES and not self._has_told_of_position:
            self.note_obstacle()
            self._has_told_of_position = time.monotonic() - self._first_at > _PATIENCE_S
            if self._has_told_of_position and not self._events.rank:
                say(f"relight: the weights are being saved, but `relight resume` could not go on from them: {why}.")

    def note_obstacle(self) -> None:
        """Record why no snapshot has had the script's position."""
        if self._position.obstacle:
            note_gap(RESUMING, self._position.obstacle)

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
