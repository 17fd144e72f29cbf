"""Holding on to the trained objects once the script has been told to stop.

A script that handles the signal itself often returns from the function that has the model, and only then exits.
"""

import signal
import threading
from contextlib import ExitStack
from typing import Any

from torch.optim import Optimizer

from relight.loop.listener import LoopListener
from relight.record.shm import SharedMemory
from relight.runtime.signals import log_signals
from relight.state.provider import DiscoveredState
from relight.torch_utils.patching import contained
from relight.util.patches import Function, Patch
from relight.util.signals import ORDERS_TO_STOP


class Interruptions(LoopListener):
    """Learns of Ctrl-C as it is raised, and of the other signals from their log after each step."""

    def __init__(self, state: DiscoveredState, memory: SharedMemory) -> None:
        self._state, self._memory = state, memory
        self._signals_seen = 0

    def install(self, undo: ExitStack) -> None:
        log_signals(self._memory.signal_log(), undo)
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

    def _around_interrupt(self, original: Function, *args: Any) -> None:
        self._state.hold()
        original(*args)


def _replace_handler(old: Function, new: Function) -> None:
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGINT) is old:
        signal.signal(signal.SIGINT, new)
