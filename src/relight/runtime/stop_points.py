"""The moments at which an unmodified script is stopped. A `Run` picks its own."""

import signal
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from torch.optim import Optimizer

from relight.loop.data.batches import Batch
from relight.loop.listener import LoopListener
from relight.loop.tracker import LoopTracker, StepPhase
from relight.runtime.checkpointer import Checkpointer
from relight.runtime.script_position import ScriptPosition
from relight.runtime.signals import StopRequest

_UPDATE_WAIT_S = 2.0
_STEPS_TO_EXPLORE = 3


class StopPoints(LoopListener):
    """Acts on a request to stop between two batches, or after a step where there is no loader."""

    def __init__(
        self, loop: LoopTracker, checkpointer: Checkpointer, position: ScriptPosition, stop_now: Callable[[int], None]
    ) -> None:
        self.request = StopRequest(stop_now)
        self._loop, self._checkpointer, self._stop_now = loop, checkpointer, stop_now
        self._position, self._frozen = position, False
        self._explore_until = 0

    def put_off_interrupt(self) -> bool:
        """Have Ctrl-C wait for the top of the next iteration, and return whether it does.

        It does not outside the training loop, nor where another `except` would catch it there than here.
        """
        is_training = (
            declared.is_training if (declared := self._checkpointer.declared) else self._position.training_loop()
        )
        if self.request.number or not (is_training and is_training() and self._position.has_same_handlers()):
            self.request.serve_interrupt()
            return False
        self.request.put_off_interrupt(is_training)
        return True

    def interrupt(self) -> NoReturn:
        """Raise the KeyboardInterrupt that has been put off."""
        self.request.serve_interrupt()
        self._checkpointer.discovered.hold()
        raise KeyboardInterrupt

    def freeze(self) -> None:
        """Let no further update begin, and wait for the present one. For a thread that saves and ends the process."""
        self._frozen, deadline = True, time.monotonic() + _UPDATE_WAIT_S
        while self._loop.phase is StepPhase.UPDATING and time.monotonic() < deadline:
            time.sleep(_UPDATE_WAIT_S / 100)

    def on_optimizer(self, optimizer: Optimizer) -> None:
        self.on_resume(self._loop.step)

    def on_resume(self, step: int) -> None:
        self._explore_until = step + _STEPS_TO_EXPLORE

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
        if self._position.is_step_driven and self._is_asked():
            self._position.after_step(self._stop)

    def _is_asked(self) -> bool:
        """Return whether to go to the top of an iteration. The first steps do too, so Ctrl-C knows the loop."""
        is_exploring = self._loop.step < self._explore_until and self._position.is_kept
        return (is_exploring or bool(self.request.wanted)) and self._checkpointer.provider.automatic

    def _stop(self) -> None:
        if self.request.wanted:
            self._loop.settle()
        if self.request.wanted == signal.SIGINT:
            with self.request.postponed():
                self._checkpointer.snapshot_position()
            self.interrupt()
        if self.request.wanted:
            self._stop_now(self.request.wanted)
