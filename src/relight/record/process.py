"""Telling one process from every other, also after its id has been reused."""

import ctypes
import os
import select
import socket
import sys
import time
from dataclasses import dataclass
from typing import Any

import psutil

from relight.record.checked import checked

# psutil derives the start time from the boot time, which moves when the clock is set.
_CLOCK_SLACK_S = 2.0
_LONGEST_PAUSE_S = 0.05
_LONGEST_SLEEP_S = 5.0  # Its id may have passed to another process just before.
_MOST_PROCESSES = 2**31
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True, kw_only=True)
class Process:
    host: str
    pid: int
    started: float

    @classmethod
    def current(cls) -> "Process":
        return cls.with_id(os.getpid())

    @classmethod
    def with_id(cls, pid: int) -> "Process":
        return cls(host=socket.gethostname(), pid=pid, started=psutil.Process(pid).create_time())

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Process":
        """Raises KeyError, TypeError or ValueError."""
        if not 0 < checked(fields, "pid", int) < _MOST_PROCESSES:
            raise ValueError("no process has that id")
        return cls(host=checked(fields, "host", str), pid=fields["pid"], started=checked(fields, "started", float))

    def is_same(self, other: "Process") -> bool:
        return (self.host, self.pid) == (other.host, other.pid) and abs(self.started - other.started) < _CLOCK_SLACK_S

    def wait(self, timeout_s: float) -> bool:
        """Whether it has ended. One on another machine is not waited for."""
        deadline, pause_s = time.monotonic() + timeout_s, 0.001
        while self.host == socket.gethostname() and self.may_be_alive():
            if (left_s := deadline - time.monotonic()) < 0:
                return False
            if not _sleep_while_it_runs(self.pid, min(left_s, _LONGEST_SLEEP_S)):
                time.sleep(pause_s := min(2 * pause_s, _LONGEST_PAUSE_S))
        return True

    def may_be_alive(self) -> bool:
        """True also for a process on another machine, which cannot be seen from here."""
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
    """False if it has not slept. Polling would take most of a percent of a core from the training."""
    try:
        poller, descriptor = select.poll(), os.pidfd_open(pid)
    except (AttributeError, OSError):  # It needs Linux 5.3.
        return False
    try:
        poller.register(descriptor, select.POLLIN)
        if poller.poll(0):
            return False
        poller.poll(seconds * 1000)
        return True
    finally:
        os.close(descriptor)


def die_with_parent(parent: int, number: int) -> None:
    """This process gets the signal once the thread that forked it has ended."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))
    if os.getppid() != parent:  # It has died already, and the kernel will not tell.
        os.kill(os.getpid(), number)
