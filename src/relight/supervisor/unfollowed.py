"""Finding a process under the command that has loaded torch, and that relight has not got into."""

import contextlib
import os
import shlex
import time
from pathlib import Path

import psutil

from relight.record.command import COMMAND_VARIABLE
from relight.util.descriptors import FOLLOWED_MARK
from relight.util.secrets import without_secrets

_PATIENCE_S = 10.0  # A helper is over by then, and a trainer beside it has shown itself.
_WORDS_SHOWN = 3


class UnfollowedSearch:
    """Looks at the command's processes on this machine, and names each program once."""

    def __init__(self, command: int) -> None:
        self._command = command
        self._first_seen: dict[int, float] = {}
        self._named: set[str] = set()

    def new_gaps(self) -> list[tuple[str, str]]:
        """Return each such process that has not been named before, with the likely reason."""
        found, now = [], time.monotonic()
        with contextlib.suppress(psutil.Error):
            for process in (root := psutil.Process(self._command), *root.children(recursive=True)):
                with contextlib.suppress(psutil.Error, OSError):
                    if _is_unfollowed(process) and now - self._first_seen.setdefault(process.pid, now) > _PATIENCE_S:
                        found.append((shlex.join(without_secrets(process.cmdline())[:_WORDS_SHOWN]), _reason(process)))
        new = {what: why for what, why in found if what not in self._named}
        self._named.update(new)
        return list(new.items())


def _is_unfollowed(process: psutil.Process) -> bool:
    folder = Path("/proc", str(process.pid))
    for descriptor in (folder / "fd").iterdir():
        with contextlib.suppress(OSError):
            if os.readlink(descriptor).startswith(f"/memfd:{FOLLOWED_MARK}"):
                return False
    return b"/libtorch_python" in (folder / "maps").read_bytes()


def _reason(process: psutil.Process) -> str:
    if COMMAND_VARIABLE not in process.environ():
        return "it has loaded torch, but was started without the environment of `relight run`"
    return "it has loaded torch, but without relight's folder on its PYTHONPATH, or with -E, -I or -S"
