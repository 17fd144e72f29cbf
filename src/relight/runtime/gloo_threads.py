"""Letting gloo's threads finish with the last collective before its group or the interpreter goes.

A collective returns a moment before its thread lets go of the tensors, which takes the GIL. On a busy machine that can
be after Python has begun to end, and a run that has finished aborts. torch has this race by itself, but the gate's
all_reduce comes later than DDP's own, and would make it likelier.
"""

import time
from contextlib import suppress
from pathlib import Path

_RUNNING = b"(pt_gloo_runloop) R "  # the name and the state in a thread's `stat` file
_LIMIT_S = 5.0
_POLL_S = 0.001


def wait_for_gloo_threads() -> None:
    """Wait until none of them is running. One that waits for the GIL counts as running, since a read releases it."""
    deadline = time.monotonic() + _LIMIT_S
    while any(map(_is_busy, Path("/proc/self/task").glob("*"))) and time.monotonic() < deadline:
        time.sleep(_POLL_S)


def _is_busy(task: Path) -> bool:
    with suppress(OSError):  # The thread has ended.
        return _RUNNING in (task / "stat").read_bytes()
    return False
