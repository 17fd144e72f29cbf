"""Keeping apart threads that train at the same time."""

import threading
import time
from collections.abc import Callable

from relight.attribution.incidents import IncidentBuilder
from relight.guard.gate.gate import Gate
from relight.guard.ops.guard import OpGuard
from relight.incidents.incident import Incident
from relight.loop.tracker import LoopTracker
from relight.record.policy import Policy
from relight.runtime.by_hand import UpdatesByHand
from relight.runtime.step_hooks import StepHooks
from relight.torch_utils import compat

_QUIET_S = 2.0


class ThreadTraining:
    """One thread's loop, with its guard and its gate."""

    def __init__(self, loop: LoopTracker, policy: Policy, report: Callable[[Incident], object]) -> None:
        self.loop, self.builder = loop, IncidentBuilder(loop)
        self.gate = gate = Gate(policy, loop, self.builder, report)
        self.guard = OpGuard(loop, gate, self.builder)
        self.steps = StepHooks(loop, gate)
        self.by_hand = UpdatesByHand(loop, gate)
        loop.set_gate(gate.check, gate.settle)
        loop.add_listeners(gate, gate.weights, gate.rollback, self.guard, self.guard.heuristic, self.steps)


class TrainingThreads:
    """Gives each thread that trains a `ThreadTraining`. The steps of the `main` one are the run's.

    `main` follows the training from thread to thread. A thread that it leaves gets one of its own from `make_other`,
    and `main` comes back to that thread only after it has been quiet, so that it does not change hands at every step.
    """

    def __init__(self, main: ThreadTraining, make_other: Callable[[], ThreadTraining]) -> None:
        self.main, self._make_other = main, make_other
        self.is_pinned: Callable[[], object] = lambda: False  # whether `main` has to stay with its thread
        self._others: dict[threading.Thread, ThreadTraining] = {}
        self._owner = threading.current_thread()
        self._used_at = time.monotonic()
        self._lock = threading.RLock()

    @property
    def all(self) -> list[ThreadTraining]:
        return [self.main, *self._others.copy().values()]

    def own(self) -> ThreadTraining | None:
        """Return the calling thread's training, or None if it does not train."""
        if threading.get_ident() == self.main.loop.thread:
            return self.main
        return self._others.get(threading.current_thread()) if self._others else None

    def current(self) -> ThreadTraining:
        """Return the training that the calling thread works for. Autograd's and DataParallel's work for the main."""
        return self.own() or self.main

    def claim(self, *, as_main: bool = False) -> ThreadTraining:
        """Return the training of the calling thread, which makes an optimizer, runs a backward pass or steps."""
        with self._lock:
            if threading.get_ident() == self.main.loop.thread:
                self._owner, self._used_at = threading.current_thread(), time.monotonic()
                return self.main
            if compat.in_backward():
                return self.current()
            thread = threading.current_thread()
            if as_main or self._may_take_over(self._others.get(thread)):
                self._take_over(thread)
                return self.main
            if thread not in self._others:
                self._add(thread)
            return self._others[thread]

    def _may_take_over(self, own: ThreadTraining | None) -> bool:
        if own and not _is_at_rest(own):
            return False
        if not self._owner.is_alive():
            return True
        is_wanted = own is None or time.monotonic() - self._used_at > _QUIET_S
        return is_wanted and not self.is_pinned() and _is_at_rest(self.main)

    def _take_over(self, thread: threading.Thread) -> None:
        self._others.pop(thread, None)
        self._add(self._owner)
        self.main.loop.discard_gradients(also_by_hand=True)
        self._owner, self._used_at, self.main.loop.thread = thread, time.monotonic(), threading.get_ident()

    def _add(self, thread: threading.Thread) -> None:
        others = {**self._others, thread: self._make_other()}
        others[thread].loop.thread = thread.ident or 0
        self._others = {owner: training for owner, training in others.items() if owner.is_alive()}


def _is_at_rest(training: ThreadTraining) -> bool:
    return training.loop.is_at_rest and not training.gate.awaits_its_thread
