"""System calls that `os` lacks in a Python that was built against an old libc, as conda's and uv's are."""

import ctypes
import errno
import os
import struct
import sys

_MFD_CLOEXEC = 1
_PUNCH_HOLE = 3  # with FALLOC_FL_KEEP_SIZE, which it requires
_PIDFD_OPEN = 434  # on every architecture
_LANDLOCK_CREATE, _LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT = 444, 445, 446
_WRITE_FILE, _MAKE_OR_REMOVE, _TRUNCATE = 1 << 1, 0x1FF0, 1 << 14  # linux/landlock.h
_PR_SET_NO_NEW_PRIVS = 38


def memfd_create(name: str) -> int:
    """Return the descriptor of a new file in memory. Raises OSError."""
    return _call("memfd_create", name.encode(), _MFD_CLOEXEC)


def punch_hole(descriptor: int, offset: int, length: int) -> None:
    """Free a range of a file, which then reads as zeros. Raises OSError."""
    _call("fallocate", descriptor, _PUNCH_HOLE, ctypes.c_long(offset), ctypes.c_long(length))


def pidfd_open(pid: int) -> int:
    """Return a descriptor that stands for the process. Raises OSError, always before Linux 5.3."""
    return _syscall(_PIDFD_OPEN, pid, 0)


def forbid_writing_files() -> None:
    """Have Landlock keep this thread and its forks from changing any file. Raises OSError, always before Linux 5.13."""
    version = _syscall(_LANDLOCK_CREATE, 0, 0, 1)
    forbidden = struct.pack("=Q", _WRITE_FILE | _MAKE_OR_REMOVE | (_TRUNCATE if version >= 3 else 0))
    rules, nothing = _syscall(_LANDLOCK_CREATE, forbidden, len(forbidden), 0), os.open(os.devnull, os.O_RDONLY)
    try:
        _syscall(_LANDLOCK_ADD_RULE, rules, 1, struct.pack("=Qi", _WRITE_FILE, nothing), 0)
        _call("prctl", *map(ctypes.c_long, (_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)))
        _syscall(_LANDLOCK_RESTRICT, rules, 0)
    finally:
        os.close(rules)
        os.close(nothing)


def _syscall(*arguments: int | bytes) -> int:
    return _call("syscall", *(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments))


def _call(function: str, *arguments: object) -> int:
    libc = ctypes.CDLL(None, use_errno=True)
    if sys.platform != "linux" or not hasattr(libc, function):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    if (result := int(libc[function](*arguments))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
