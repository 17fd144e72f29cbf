"""Locks on files, which the kernel gives up for a process that dies."""

import errno
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from relight.util.files import open_private

_POLL_S = 0.2
_QUICK_POLL_S = 0.005


def try_lock(descriptor: int, *, posix: bool = False) -> bool:
    """Try to lock a file. Returns True also on a file system without locks, such as Lustre mounted with noflock.

    A `posix` lock belongs to the process, so a forked child does not keep it. The other kind belongs to the open file.
    """
    import fcntl  # Windows has none, and `relight --help` imports this module.

    try:
        (fcntl.lockf if posix else fcntl.flock)(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in (errno.EAGAIN, errno.EACCES)
    return True


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold `path` against every other process. The file is there only for that long, and its folder is made."""
    pause_s = _QUICK_POLL_S
    while (descriptor := _take(path)) is None:
        time.sleep(pause_s := min(1.5 * pause_s, _POLL_S))
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()
        os.close(descriptor)


def _take(path: Path) -> int | None:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        descriptor = open_private(path, os.O_RDWR)
    except FileNotFoundError:  # The last holder has just removed the folder.
        return None
    with suppress(OSError):  # Or the file, and then a lock on it keeps nobody out.
        if try_lock(descriptor) and os.path.samestat(os.fstat(descriptor), path.stat()):
            return descriptor
    os.close(descriptor)
    return None


def lock(descriptor: int, timeout_s: float) -> None:
    """Lock a file until it is closed. After `timeout_s` go on without the lock, since its holder may be stuck."""
    deadline = time.monotonic() + timeout_s
    while not try_lock(descriptor, posix=True) and time.monotonic() < deadline:
        time.sleep(_QUICK_POLL_S)


@contextmanager
def locked_folder(path: Path, timeout_s: float) -> Iterator[None]:
    """Hold a folder's lock file, as `lock` does."""
    with open(path / ".relight-lock", "ab", opener=open_private) as file:
        lock(file.fileno(), timeout_s)
        yield
