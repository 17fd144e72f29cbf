"""What the kernel tells about a running trainer."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import psutil

from relight.supervisor.watchdog.stack_client import THREAD_NAME


@dataclass(frozen=True)
class ProcessUsage:
    """The counters of a process with its descendants, and of its main thread. What cannot be read is zero."""

    cpu_s: float
    io_bytes: int
    main_io_bytes: int
    main_wakeups: int
    status: str

    @classmethod
    def of(cls, trainer: psutil.Process) -> "ProcessUsage":
        cpu_s, io_bytes, main_wakeups, status, tasks = 0.0, 0, 0, "", f"{trainer.pid}/task"
        with contextlib.suppress(psutil.Error):
            status, main_wakeups = trainer.status(), trainer.num_ctx_switches().voluntary
            for process in (trainer, *trainer.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    cpu_s += sum(process.cpu_times()[:4])
                io_bytes += _io_bytes(str(process.pid))
            for thread in trainer.threads():  # Answering the watchdog is no sign of work.
                if _proc_lines(f"{tasks}/{thread.id}/comm") == [THREAD_NAME.encode()]:
                    cpu_s -= thread.user_time + thread.system_time
        return cls(cpu_s, io_bytes, _io_bytes(f"{tasks}/{trainer.pid}"), main_wakeups, status)

    @property
    def is_stopped(self) -> bool:
        return self.status == psutil.STATUS_STOPPED


def catches_signal(pid: int, number: int) -> bool:
    """Return whether a process has a handler for the signal."""
    masks = (int(line.split()[1], 16) for line in _proc_lines(f"{pid}/status") if line.startswith(b"SigCgt:"))
    return any(mask >> (number - 1) & 1 for mask in masks)


def _io_bytes(task: str) -> int:
    return sum(int(line.split()[1]) for line in _proc_lines(f"{task}/io") if line.startswith((b"rchar", b"wchar")))


def _proc_lines(relative: str) -> list[bytes]:
    with contextlib.suppress(OSError):
        return Path("/proc", relative).read_bytes().splitlines()
    return []
