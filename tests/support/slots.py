"""Slots as another process sees them."""

import contextlib
import fcntl
import os
from pathlib import Path


def slots_of(pid):
    """Return a path for each slot that the process has open, by its inode."""
    found = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            if os.readlink(link).startswith("/memfd:relight-slot "):
                found[link.stat().st_ino] = link
    return found


@contextlib.contextmanager
def slow_disk(pids):
    """Keep the processes' slots from the disk, by holding their locks as a writer does. Yields their inodes."""
    slots = {inode: link for pid in pids for inode, link in slots_of(pid).items() if link.stat().st_size}
    assert len(slots) == 2 * len(pids)
    with contextlib.ExitStack() as locks:
        for link in slots.values():
            fcntl.lockf(locks.enter_context(link.open("r+b")), fcntl.LOCK_EX)
        yield set(slots)
