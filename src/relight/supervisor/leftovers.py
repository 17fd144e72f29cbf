"""Ending the processes that a dead trainer has left, before its script is started again.

They would hold its ports, and a fork holds its GPU memory. Once the trainer is dead they are nobody's children, so they
are known by a variable in their environment.

The supervisor is no subreaper: it would adopt the checkpoint writer too, which would then die with its process tree.
"""

import contextlib
import os
import signal
import time
import uuid

import psutil

from relight.util.console import say
from relight.util.format import listed
from relight.util.gpu_files import gpu_descriptors
from relight.util.process import ProcessId

_VARIABLE = "_RELIGHT_TRAINER"
_WAITS_S = {signal.SIGTERM: 3.0, signal.SIGKILL: 30.0}  # Freeing a large GPU's memory takes seconds.


def new_mark() -> str:
    return uuid.uuid4().hex


def inherited_mark() -> str:
    """Return the mark that the supervisor has given to torchrun, and so to this rank's agent."""
    return os.environ[_VARIABLE].partition("/")[0]


def marked_environment(mark: str) -> dict[str, str]:
    """Return the variables for a child of this process. They also tell its session, which a daemon leaves."""
    return os.environ | {_VARIABLE: f"{mark}/{os.getsid(0)}"}


def hide_mark() -> None:
    """Take the variable out of the trainer's `os.environ`, which a script may log. Its children still inherit it."""
    if mark := os.environ.pop(_VARIABLE, None):
        os.putenv(_VARIABLE, mark)


def end_leftovers(mark: str) -> None:
    """End the processes with this mark and wait for them. A daemon, with a session of its own and no GPU, lives on."""
    names: dict[int, str] = {}
    for number, wait_s in _WAITS_S.items():
        signalled, deadline = [], time.monotonic() + wait_s
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if _is_leftover(process, mark):
                    signalled.append(ProcessId.with_id(process.pid))
                    names[process.pid] = f"{process.name()} ({process.pid})"
                    process.send_signal(number)
        if not signalled:
            break
        for ending in signalled:
            ending.wait(deadline - time.monotonic())
    if names:
        say(f"relight: ended what the script had left running: {listed(list(names.values()))}.")


def _is_leftover(process: psutil.Process, mark: str) -> bool:
    its_mark, _, session = process.environ().get(_VARIABLE, "").partition("/")
    return its_mark == mark and (session == str(os.getsid(process.pid)) or bool(gpu_descriptors(process.pid)))
