"""The Python stacks of a live run, from any machine that sees its folder."""

import contextlib
import time
import traceback
from pathlib import Path

from relight.record.events.reader import read_run_state
from relight.record.folder import RunFolder
from relight.record.heartbeat import StackSample
from relight.util.errors import RecordError, reason
from relight.util.files import display_path, replace_file

_WAIT_S = 15.0
_POLL_S = 0.1


def stack_text(sample: StackSample) -> str:
    """Return a stack sample in the form of a traceback, one for each thread."""
    lines = [f"In {sample.collective}.\n"] if sample.collective else []
    if sample.last_collective and not sample.collective:
        lines.append(f"Its last collective was {sample.last_collective}.\n")
    for thread, frames in sample.stacks.items():
        lines += [f"Thread {thread} (most recent call last):\n"]
        lines += traceback.format_list([traceback.FrameSummary(*frame) for frame in frames])
    return "".join(lines)


def stacks_text(folder: RunFolder) -> str:
    """Return every rank's stacks. Raises RecordError if the run is not live.

    Each rank's watchdog finds the request in the run folder, and answers in a file.
    """
    run_state = read_run_state(folder)
    if not run_state.live:
        raise RecordError(f"{display_path(folder.path)} is not running, so it has no stacks")
    paths = [folder.stack(rank) for rank in range(run_state.ranks)]
    before = {path: _version(path) for path in paths}
    try:
        replace_file(folder.stack_request, str(time.time_ns()))
    except OSError as error:
        raise RecordError(f"cannot write to {display_path(folder.path)}: {reason(error)}") from error
    deadline = time.monotonic() + _WAIT_S
    while any(_version(path) == before[path] for path in paths) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    answers = ["No answer.\n" if _version(path) == before[path] else path.read_text(errors="replace") for path in paths]
    return "\n".join(f"Rank {rank}\n{answer}" for rank, answer in enumerate(answers)).rstrip()


def _version(path: Path) -> tuple[int, int] | None:
    """Return something that changes whenever the file is replaced."""
    with contextlib.suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_mtime_ns
    return None
