"""The moments at which an unmodified script is stopped. A `Run` picks its own."""

import threading
import time
from collections.abc import Callable

from relight.loop.data.batches import Batch
from relight.loop.listener import LoopListener
from relight.loop.tracker import LoopTracker, StepPhase
from relight.runtime.checkpointer import Checkpointer
from relight.runtime.script_position import ScriptPosition
from relight.runtime.signals import StopRequest

_UPDATE_WAIT_S = 2.0


class StopPoints(LoopListener):
    """Acts on a request to stop between two batches, or after a step where there is no loader."""

    def __init__(
        self, loop: LoopTracker, checkpointer: Checkpointer, position: ScriptPosition, stop_now: Callable[[int], None]
    ) -> None:
        self.request = StopRequest(stop_now)
        self._loop, self._checkpointer, self._stop_now = loop, checkpointer, stop_now
        self._position, self._frozen = position, False

    def freeze(self) -> None:
        """Let no further update begin, and wait for the present one. For a thread that saves and ends the process."""
        self._frozen, deadline = True, time.monotonic() + _UPDATE_WAIT_S
        while self._loop.phase is StepPhase.UPDATING and time.monotonic() < deadline:
            time.sleep(_UPDATE_WAIT_S / 100)

    def on_batch_boundary(self, step: int, *, may_save: bool) -> None:
        if may_save and self._is_asked():
            self._position.at_fetch(self._stop)

    def on_batch(self, step: int, batch: Batch) -> None:
        self.request.note_activity()

    def on_before_update(self, step: int) -> None:
        if self._frozen:
            threading.Event().wait()

    def on_step(self, step: int, loss: float) -> None:
        self.request.install()  # Not before the first step, so that a framework finds the signals free for its own use.
        self.request.note_activity()
        if (not self._loop.batch_driven or self._position.fetches_in_body) and self._is_asked():
            self._position.after_step(self._stop)

    def _is_asked(self) -> bool:
        return bool(self.request.wanted) and self._checkpointer.provider.automatic

    def _stop(self) -> None:
        if self.request.wanted:
            self._stop_now(self.request.wanted)
