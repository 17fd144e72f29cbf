"""The training process's signal handlers. Imports no torch."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, which cost more than the call.
import _thread
import itertools
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from types import FrameType
from typing import Any

from relight.util.console import say
from relight.util.signals import exit_by_signal

Handler = Callable[[int, FrameType | None], Any]
DEFERRED_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)  # They wait for a batch boundary.
_GRACE_S = 5.0
_GRACE_IN_STEPS = 3
_SILENT_WAIT_S = 1.0
_POLL_S = 0.1
_REPEAT_AFTER_S = 0.5


class StopRequest:
    """Takes a signal such as SIGTERM as a request to save and stop, which waits for the next batch boundary."""

    def __init__(self, stop_now: Callable[[int], None]) -> None:
        # `stop_now` is called, wherever the script is, if the training has gone quiet and no boundary comes.
        self.number: int | None = None
        self.agreed: int | None = None  # by all ranks
        self._by_vote = False
        self._saving = False
        self._stop_now = stop_now
        self._installed = False
        self._overdue = self._has_run = self._is_served = False
        self._interrupts = 0  # how many Ctrl-Cs have been put off
        self._last_activity = time.monotonic()
        self._step_time_s = 0.0

    @property
    def wanted(self) -> int | None:
        """The signal to stop for at this boundary. Ranks get theirs at different moments, and so wait for a vote."""
        return None if self._is_served else self.agreed if self._by_vote else self.number

    def note_vote(self, number: int | None) -> None:
        """Take the signal, or None, that all ranks have agreed on."""
        self._by_vote, self.agreed, self._is_served = True, number, False

    def put_off_interrupt(self, is_training: Callable[[], bool]) -> None:
        """Take Ctrl-C as a request to stop. It is sent again if the training ends or goes quiet before a boundary."""
        self.number, self._interrupts, self._is_served = signal.SIGINT, self._interrupts + 1, False
        _thread.start_new_thread(self._interrupt_if_late, (self._interrupts, is_training))

    def serve_interrupt(self) -> None:
        """Note that KeyboardInterrupt is being raised. The script may catch it, and train on."""
        if signal.SIGINT in (self.number, self.agreed):
            self.number, self._is_served = None if self.number == signal.SIGINT else self.number, self._by_vote

    def install(self, *, again: bool = False) -> None:
        """Take the signals that are still free. A handler of the script, or of its framework, stays in charge."""
        if (again or not self._installed) and in_main_thread():
            self._installed = True
            for number in DEFERRED_SIGNALS:
                if signal.getsignal(number) is signal.SIG_DFL:
                    signal.signal(number, self._note)

    def repeat_if_missed(self, has_come: Callable[[], bool], undo: ExitStack) -> None:
        """In a pool's worker, send SIGTERM again if it `has_come` and the handler has not run.

        Python runs no handler for a signal that comes just before the main thread blocks. A pool sends it only once.
        """
        done = threading.Event()

        def watch() -> None:
            while not done.wait(_REPEAT_AFTER_S):
                if has_come() and not self._has_run and signal.getsignal(signal.SIGTERM) == self._note:
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        if in_main_thread() and any(frame.f_globals.get("__name__") == "multiprocessing.pool" for frame in frames):
            pid = os.getpid()
            undo.callback(lambda: done.set() if os.getpid() == pid else None)  # A fork may inherit its lock held.
            _thread.start_new_thread(watch, ())

    def uninstall(self) -> None:
        for number in DEFERRED_SIGNALS if in_main_thread() else ():
            if signal.getsignal(number) == self._note:
                signal.signal(number, signal.SIG_DFL)

    @contextmanager
    def postponed(self) -> Iterator[None]:
        """Keep the script from counting as gone quiet during a save, however long that takes."""
        self._saving = True
        try:
            yield
        finally:
            self._saving, self._last_activity = False, time.monotonic()

    def note_activity(self) -> None:
        now = time.monotonic()
        self._step_time_s, self._last_activity = max(now - self._last_activity, self._step_time_s / 2), now

    @property
    def _grace_s(self) -> float:
        return _GRACE_S + _GRACE_IN_STEPS * self._step_time_s

    def _note(self, number: int, _frame: object) -> None:
        if signal.getsignal(number) != self._note:  # A later handler has passed the call on, and is in charge.
            return
        self._has_run = True
        if (self._overdue or waits_for_work()) and not self._saving:
            self._stop_now(number)
        elif self.number in (None, signal.SIGINT):
            self.number = number
            _thread.start_new_thread(self._stop_when_quiet, (number,))  # threading's own locks may be held just now.

    def _stop_when_quiet(self, number: int) -> None:
        """Wait for the training to go quiet, and then make the handler stop it wherever it is."""
        self._wait_for_quiet(time.monotonic())
        self._overdue = True
        signal.pthread_kill(threading.main_thread().ident or 0, number)
        self._wait_for_quiet(time.monotonic())
        exit_by_signal(number)  # The script is stuck where no Python handler runs. The writer has the last snapshot.

    def _interrupt_if_late(self, count: int, is_training: Callable[[], bool]) -> None:
        since, has_spoken = time.monotonic(), False
        while self.number == signal.SIGINT and self._interrupts == count:
            is_quiet = time.monotonic() > max(since, self._last_activity) + self._grace_s
            if not self._saving and (is_quiet or not is_training()):
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
                return
            if not has_spoken and time.monotonic() > since + _SILENT_WAIT_S:
                has_spoken = True
                say("relight: stopping after the next step, so that none is lost. Press Ctrl-C again to stop at once.")
            time.sleep(_POLL_S)

    def _wait_for_quiet(self, since: float) -> None:
        while self._saving or time.monotonic() < max(since, self._last_activity) + self._grace_s:
            time.sleep(_POLL_S)


class DeferredSigint:
    """Holds Ctrl-C back during an update, so that the rescued weights are never half updated."""

    def __init__(self, is_updating: Callable[[], object]) -> None:
        self._is_updating = is_updating
        self._handler: Handler | None = None
        self._pending = False

    def hold(self) -> None:
        if self._handler is None and in_main_thread():
            handler = _signal.getsignal(signal.SIGINT)
            if callable(handler):
                self._handler = handler
                _signal.signal(signal.SIGINT, self._note)

    def release(self, frame: FrameType | None = None) -> None:
        if self._handler is not None and in_main_thread():
            handler, self._handler = self._handler, None
            _signal.signal(signal.SIGINT, handler)
            if self._pending:
                self._pending = False
                handler(signal.SIGINT, frame)

    def _note(self, _number: int, frame: FrameType | None) -> None:
        # A second Ctrl-C is not held, nor one after an update that ended in an exception.
        at_once = self._pending or not self._is_updating()
        self._pending = True
        if at_once:
            self.release(frame)


@contextmanager
def _handled_by(number: int, handler: Handler) -> Iterator[None]:
    """Set a signal's handler for the block. Does nothing outside the main thread, or over a native handler."""
    if not in_main_thread() or signal.getsignal(number) is None:
        yield
        return
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


def patient_with_ctrl_c() -> AbstractContextManager[None]:
    """Answer one Ctrl-C with a message, and let only the next give up the rescue. People press it twice."""

    def warn(_number: int, _frame: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        say("relight: still saving the weights. Press Ctrl-C again to give them up.")

    return _handled_by(signal.SIGINT, warn)


def workers_may_die() -> AbstractContextManager[None]:
    """Keep a worker's death from spoiling a save. torch answers it with an exception wherever the main thread is."""
    handler = signal.getsignal(signal.SIGCHLD)
    if not callable(handler):
        return nullcontext()

    def quietly(number: int, frame: FrameType | None) -> None:
        with suppress(RuntimeError):
            handler(number, frame)

    return _handled_by(signal.SIGCHLD, quietly)


def is_own_handler(handler: object) -> bool:
    return isinstance(getattr(handler, "__self__", None), StopRequest)


def restore_sigterm(handler: Handler | int | None) -> None:
    """Put back the handler that a framework has replaced with its own."""
    if handler is not None and in_main_thread():
        signal.signal(signal.SIGTERM, handler)


def waits_for_work() -> bool:
    """Return whether this thread is a pool's worker between two tasks. A pool ends those with SIGTERM."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    modules = (str(frame.f_globals.get("__name__")) for frame in frames)
    inner = itertools.takewhile(lambda module: module != "multiprocessing.process", modules)
    outside = {module for module in inner if not module.startswith("relight.")}
    return "multiprocessing.pool" in outside and all(module.startswith("multiprocessing.") for module in outside)


def in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
