"""Ending the processes that a dead trainer has left, before its script is started again.

They would hold its ports, and a fork holds its GPU memory. Once the trainer is dead they are nobody's children, so they
are known by a variable in their environment.
"""

import contextlib
import os
import signal
import time
import uuid

import psutil

from relight.util.gpu_files import gpu_descriptors
from relight.util.process import ProcessId

_VARIABLE = "_RELIGHT_TRAINER"
_WAITS_S = {signal.SIGTERM: 3.0, signal.SIGKILL: 30.0}  # Freeing a large GPU's memory takes seconds.


def new_mark() -> dict[str, str]:
    """Return the variable for a new trainer's environment."""
    return {_VARIABLE: uuid.uuid4().hex}


def hide_mark() -> None:
    """Take the variable out of the trainer's `os.environ`, which a script may log. Its children still inherit it."""
    if mark := os.environ.pop(_VARIABLE, None):
        os.putenv(_VARIABLE, mark)


def end_leftovers(mark: dict[str, str]) -> None:
    """End the trainer's descendants and wait for them. A daemon, with a session of its own and no GPU, lives on."""
    for number, wait_s in _WAITS_S.items():
        signalled, deadline = [], time.monotonic() + wait_s
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if mark.items() <= process.environ().items() and _is_in_the_way(process.pid):
                    signalled.append(ProcessId.with_id(process.pid))
                    process.send_signal(number)
        if not signalled:
            return
        for ending in signalled:
            ending.wait(deadline - time.monotonic())


def _is_in_the_way(pid: int) -> bool:
    return os.getsid(pid) == os.getsid(0) or bool(gpu_descriptors(pid))
