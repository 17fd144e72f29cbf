"""Holding on to the trained objects once the script has been told to stop.

A script that handles the signal itself often returns from the function that has the model, and only then exits.

Signals are seen through `signal.set_wakeup_fd`, which works whichever handler the script sets, and leaves it as it is.
"""

import signal
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.optim import Optimizer

from relight.loop.listener import LoopListener
from relight.record.shm import SharedMemory
from relight.runtime.signals import in_main_thread
from relight.state.provider import DiscoveredState
from relight.torch_utils.patching import contained
from relight.util.patches import Function, Patch
from relight.util.signals import ORDERS_TO_STOP


class Interruptions(LoopListener):
    """Learns of Ctrl-C as it is raised, and of the other signals from their log after each step."""

    def __init__(self, state: DiscoveredState, memory: SharedMemory, put_off: Callable[[], bool]) -> None:
        self._state, self._memory, self._put_off = state, memory, put_off
        self._signals_seen, self._is_raised_by_script = 0, False

    def install(self, undo: ExitStack) -> None:
        self._log_signals(undo)
        Patch.ASYNCIO_SIGNAL.install(undo, self._around_asyncio_signal)
        Patch.RAISE_SIGNAL.install(undo, self._around_raise_signal)
        # The name is patched too: asyncio and others compare it with the handler, to see if the script has its own.
        default = signal.default_int_handler
        Patch.INTERRUPT.install(undo, contained(self._around_interrupt, "Holding on to the model after Ctrl-C"))
        _replace_handler(default, signal.default_int_handler)
        undo.callback(_replace_handler, signal.default_int_handler, default)

    def on_optimizer(self, optimizer: Optimizer) -> None:
        self._state.let_go()  # The script trains on, and may need the memory.

    def on_step(self, step: int, loss: float) -> None:
        if (count := self._memory.signal_count()) != self._signals_seen:
            new, self._signals_seen = self._memory.signals(self._signals_seen), count
            if not new.isdisjoint(ORDERS_TO_STOP):
                self._state.hold()

    def _log_signals(self, undo: ExitStack) -> None:
        """Have Python append each handled signal's number to the log, whenever no event loop wants the numbers."""
        log, set_wakeup_fd = self._memory.signal_log(), signal.set_wakeup_fd

        def swap(old: int | None, new: int | None) -> None:
            if log and in_main_thread() and (present := set_wakeup_fd(new or -1)) != (old or -1):
                set_wakeup_fd(present)

        def around(original: Function, descriptor: int, /, **options: Any) -> int:
            previous: int = original(descriptor, **options)
            if descriptor == -1:
                swap(None, log)
            return -1 if previous == log else previous

        swap(None, log)
        undo.callback(swap, log, None)
        Patch.WAKEUP_FD.install(undo, around)

    def _around_asyncio_signal(self, original: Function, event_loop: object, number: int) -> None:
        self._memory.note_signal(number)
        original(event_loop, number)

    def _around_raise_signal(self, original: Function, number: int, /) -> None:
        self._is_raised_by_script = True
        try:
            original(number)
        finally:
            self._is_raised_by_script = False

    def _around_interrupt(self, original: Function, *args: Any) -> None:
        # A script that raises the signal, or whose own handler calls this one, counts on the exception.
        is_expected = self._is_raised_by_script or signal.getsignal(signal.SIGINT) is not signal.default_int_handler
        if is_expected or not self._put_off():
            self._state.hold()
            original(*args)


def _replace_handler(old: Function, new: Function) -> None:
    if in_main_thread() and signal.getsignal(signal.SIGINT) is old:
        signal.signal(signal.SIGINT, new)
