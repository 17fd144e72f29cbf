"""Telling one process from every other, also after its id has been reused."""

import ctypes
import os
import select
import socket
import struct
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import psutil

from relight.util.linux import pidfd_open

# psutil derives the start time from the boot time, which moves when the clock is set.
_CLOCK_SLACK_S = 2.0
_MAX_PAUSE_S = 0.05
_MAX_SLEEP_S = 5.0  # The id may have passed to another process just before the sleep.
_MAX_PROCESSES = 2**31
_PR_SET_PDEATHSIG = 1
_EXIT_CODE_FIELD = 49  # of /proc/PID/stat, counted from the state
_PIDFD_GET_INFO, _INFO_EXIT, _PIDFD_INFO = 0xC040FF0B, 1 << 3, struct.Struct("=Q52xi")  # linux/pidfd.h


@dataclass(frozen=True, kw_only=True)
class ProcessId:
    """Identifies a process by its host, id and start time. The field names are written to disk."""

    host: str
    pid: int
    started: float

    def __post_init__(self) -> None:
        if not 0 < self.pid < _MAX_PROCESSES:
            raise ValueError("no process has that id")

    @classmethod
    def current(cls) -> "ProcessId":
        return cls.with_id(os.getpid())

    @classmethod
    def with_id(cls, pid: int) -> "ProcessId":
        return cls(host=socket.gethostname(), pid=pid, started=psutil.Process(pid).create_time())

    def is_same(self, other: "ProcessId") -> bool:
        return (self.host, self.pid) == (other.host, other.pid) and abs(self.started - other.started) < _CLOCK_SLACK_S

    def wait(self, timeout_s: float) -> bool:
        """Wait for the process to end, and return whether it has. A process on another machine is not waited for."""
        deadline, pause_s = time.monotonic() + timeout_s, 0.001
        while self.runs_here():
            if (left_s := deadline - time.monotonic()) < 0:
                return False
            if not _sleep_while_it_runs(self.pid, min(left_s, _MAX_SLEEP_S)):
                time.sleep(pause_s := min(2 * pause_s, _MAX_PAUSE_S))
        return True

    def runs_here(self) -> bool:
        """Return whether the process is alive on this machine."""
        return self.host == socket.gethostname() and self.may_be_alive()

    def may_be_alive(self) -> bool:
        """Return whether the process runs, or is on another machine and so cannot be seen from here."""
        if self.host != socket.gethostname():
            return True
        try:
            process = psutil.Process(self.pid)
            same = abs(process.create_time() - self.started) < _CLOCK_SLACK_S
            return same and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False
        except psutil.AccessDenied:
            return True


def _sleep_while_it_runs(pid: int, seconds: float) -> bool:
    """Sleep until the process ends, for `seconds` at most. Returns False if it could not sleep.

    Polling would take most of a percent of a core from the training.
    """
    try:
        poller, descriptor = select.poll(), pidfd_open(pid)
    except (AttributeError, OSError):  # Windows has no poll.
        return False
    try:
        poller.register(descriptor, select.POLLIN)
        if poller.poll(0):
            return False
        poller.poll(seconds * 1000)
        return True
    finally:
        os.close(descriptor)


def open_handle() -> int | None:
    """Return a pidfd of this process, with which another can learn its exit code. None before Linux 5.3."""
    with suppress(OSError):
        return pidfd_open(os.getpid())
    return None


def exit_code_of(pid: int, handle: int | None) -> int | None:
    """Return the exit code, or minus the signal, of a process that has just ended and is another's child.

    Before Linux 6.15 that is known only until its parent has waited for it. Returns None if it is unknown.
    """
    import fcntl  # Windows has none, and `relight --help` imports this module.

    with suppress(OSError, IndexError, ValueError), open(f"/proc/{pid}/stat") as file:
        fields = file.read().rpartition(")")[2].split()
        if fields[0] == "Z":
            return os.waitstatus_to_exitcode(int(fields[_EXIT_CODE_FIELD]))
    if handle is not None:
        with suppress(OSError):
            known, status = _PIDFD_INFO.unpack(fcntl.ioctl(handle, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_INFO_EXIT, 0)))
            return os.waitstatus_to_exitcode(status) if known & _INFO_EXIT else None
    return None


def shell_exit_code(returncode: int) -> int:
    """Return a child's exit code as a shell reports it: 128 plus the number of a signal that ended it."""
    return returncode if returncode >= 0 else 128 - returncode


def kill_all(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def die_with_parent(parent: int, number: int) -> None:
    """Ask the kernel to send this process the signal once the thread that forked it has ended."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))
    if os.getppid() != parent:  # It has died already, and the kernel will not tell.
        os.kill(os.getpid(), number)
