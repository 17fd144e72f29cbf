"""Allocating and mapping files in memory, on huge pages where Linux has them.

On small pages, making and removing a new mapping takes as long as copying what is in it.
"""

import ctypes
import mmap
import os
import weakref
from contextlib import suppress
from typing import TypeAlias

MappedBytes: TypeAlias = "ctypes.Array[ctypes.c_char]"
_HUGE_PAGE_BYTES = 2 << 20
_PROT_NONE, _MAP_FIXED = 0, 0x10
_MADV_COLLAPSE = 25  # since Linux 6.1. Unlike MADV_HUGEPAGE it does not depend on a setting that is off by default.


def allocate(descriptor: int, start: int, end: int) -> None:
    """Take the memory for a range of a file, whose content is then undefined. Raises OSError."""
    first, last = start + -start % _HUGE_PAGE_BYTES, end - end % _HUGE_PAGE_BYTES
    if first < last:
        os.posix_fallocate(descriptor, end - 1, 1)
        for offset in range(first, last, _HUGE_PAGE_BYTES):  # Linux makes a huge page only around a small one.
            os.pwrite(descriptor, b"\0", offset)
        with suppress(OSError):  # The address space may be limited.
            memory = mapped(descriptor, last - first, offset=first)
            ctypes.CDLL(None).madvise(memory, ctypes.c_size_t(last - first), _MADV_COLLAPSE)
    os.posix_fallocate(descriptor, start, end - start)


def keep_from_forks(memory: MappedBytes) -> None:
    """Leave a mapping out of the processes that this one forks."""
    ctypes.CDLL(None).madvise(memory, ctypes.c_size_t(len(memory)), mmap.MADV_DONTFORK)


def mapped(descriptor: int, size: int, flags: int = 0, *, offset: int = 0) -> MappedBytes:
    """Map a file. `mmap.mmap` keeps a descriptor, and closing that drops the lock or hits a file of the script's."""
    libc, room = ctypes.CDLL(None, use_errno=True), size + _HUGE_PAGE_BYTES
    libc.mmap.restype = ctypes.c_ssize_t

    def map_at(address: int, length: int, protection: int, flags: int, file: int, offset: int) -> int:
        found = libc.mmap(
            ctypes.c_void_p(address), ctypes.c_size_t(length), protection, flags, file, ctypes.c_long(offset)
        )
        if found == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return int(found)

    reserved = map_at(0, room, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    aligned = reserved + -reserved % _HUGE_PAGE_BYTES
    memory = (ctypes.c_char * size).from_address(aligned)
    weakref.finalize(memory, libc.munmap, ctypes.c_void_p(reserved), ctypes.c_size_t(room)).atexit = False
    map_at(aligned, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED | flags, descriptor, offset)
    return memory
