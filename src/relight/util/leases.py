"""A lock for long work on a shared disk, which needs no `flock`.

Lustre's `noflock` and `localflock` and NFS's `nolock` keep no other node out, and the last two do not say so. Making a
file that must not exist yet works on all of them. The file names its holder, who touches it every few seconds.
"""

import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from relight.util.file_times import modified_at
from relight.util.process import ProcessId
from relight.util.timeouts import SILENCE_LIMIT_S
from relight.util.validate import from_json

_POLL_S = 0.2
_RENEW_EVERY_S = 5.0


@contextmanager
def leased(path: Path, while_waiting: Callable[[], None]) -> Iterator[None]:
    """Hold `path` against every other process. The file is there only for that long, and its folder is made."""
    while not (files := _take(path)):
        while_waiting()
        time.sleep(_POLL_S)
    done = threading.Event()
    try:
        threading.Thread(target=_renew, args=(files[-1], done), daemon=True).start()
        yield
    finally:
        done.set()
        for file in files:
            with suppress(OSError):
                file.unlink()


def _take(path: Path) -> list[Path]:
    """Return the abandoned leases and then this process's own, or nothing if another holds one.

    An abandoned lease is not removed, since two waiters might both do so. They compete for the next name instead.
    """
    with suppress(FileExistsError):  # The last holder has just removed it.
        path.parent.mkdir(parents=True, exist_ok=True)
    abandoned: list[Path] = []
    while True:
        own = path.with_name(f"{path.name}.{len(abandoned)}") if abandoned else path
        try:
            with own.open("x") as file:
                json.dump(vars(ProcessId.current()), file)
            break
        except FileNotFoundError:
            return []
        except FileExistsError:
            if not _is_abandoned(own):
                return []
            abandoned.append(own)
    if all(map(_is_abandoned, abandoned)):  # Otherwise a holder has cleared them away meanwhile.
        return [*abandoned, own]
    own.unlink()
    return []


def _is_abandoned(file: Path) -> bool:
    try:
        content = file.read_bytes()  # Opening it also makes NFS fetch its time anew.
        with suppress(ValueError, TypeError):
            if (holder := from_json(ProcessId, json.loads(content))).host == socket.gethostname():
                return not holder.may_be_alive()
        return time.time() - modified_at(file) > SILENCE_LIMIT_S
    except FileNotFoundError:
        return False


def _renew(file: Path, done: threading.Event) -> None:
    while not done.wait(_RENEW_EVERY_S):
        with suppress(OSError):
            os.utime(file)
