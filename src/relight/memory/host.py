"""The host's memory: this process, its workers, and the room that is left."""

import contextlib
import ctypes
import functools
import mmap
import os
import resource

import psutil

from relight.util import cgroup
from relight.util.descriptors import Descriptor

_RESERVE_BYTES = 32 << 20
_FORDBLKS = 8  # the place of the free bytes among the ten counters of `struct mallinfo2`


class OwnMemory:
    """Reads this process's memory through a file that stays open, since each step reads it."""

    def __init__(self) -> None:
        open_statm = functools.partial(os.open, "/proc/self/statm", os.O_RDONLY)
        self._statm = Descriptor(open_statm(), open_statm)

    def read(self) -> int:
        """Return the resident bytes that no file backs. A mapped dataset is page cache, which can be taken back."""
        _, resident, backed, _ = os.pread(self._statm.fileno(), 128, 0).split(None, 3)
        return (int(resident) - int(backed)) * mmap.PAGESIZE

    def close(self) -> None:
        self._statm.close()


def reserve() -> mmap.mmap | None:
    """Take address space, but no memory, to give back at a limit so that there is room to report."""
    with contextlib.suppress(OSError):
        return mmap.mmap(-1, _RESERVE_BYTES, flags=mmap.MAP_PRIVATE)
    return None


def shared_bytes() -> int:
    """Return this process's shared and page-locked memory, which `OwnMemory` leaves out."""
    return _status().get("RssShmem", 0)


def worker_bytes() -> int:
    """Return the children's private memory. A fork shares its parent's pages, so its resident size says little."""
    total = 0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError):
            total += child.memory_full_info().uss
    return total


def host_room() -> int:
    """Return how much more this process can take, under the machine's, the cgroup's and its own limits."""
    rooms, status = [cgroup.free_host_memory()], _status()
    for kind, counter in ((resource.RLIMIT_DATA, "VmData"), (resource.RLIMIT_AS, "VmSize")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            rooms.append(limit - status.get(counter, 0))
    return max(0, min(rooms))


class _MallocInfo(ctypes.Structure):
    _fields_ = (("counters", ctypes.c_size_t * 10),)


def idle_heap_bytes() -> int:
    """Return what malloc has taken from the kernel and is not using, or 0 where the C library does not tell."""
    query = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if query is None:
        return 0
    query.restype = _MallocInfo
    return int(query().counters[_FORDBLKS])


def _status() -> dict[str, int]:
    with open("/proc/self/status", errors="replace") as lines:
        rows = [line.split() for line in lines]
    return {row[0].rstrip(":"): int(row[1]) << 10 for row in rows if row[-1:] == ["kB"]}
