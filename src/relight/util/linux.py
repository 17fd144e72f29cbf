"""System calls that `os` lacks in a Python that was built against an old libc, as conda's and uv's are."""

import ctypes
import errno
import os
import sys

_MFD_CLOEXEC = 1
_PIDFD_OPEN = 434  # on every architecture


def memfd_create(name: str) -> int:
    """Return the descriptor of a new file in memory. Raises OSError."""
    return _call("memfd_create", name.encode(), _MFD_CLOEXEC)


def pidfd_open(pid: int) -> int:
    """Return a descriptor that stands for the process. Raises OSError, always before Linux 5.3."""
    return _call("syscall", *map(ctypes.c_long, (_PIDFD_OPEN, pid, 0)))


def _call(function: str, *arguments: object) -> int:
    libc = ctypes.CDLL(None, use_errno=True)
    if sys.platform != "linux" or not hasattr(libc, function):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    if (result := int(libc[function](*arguments))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
