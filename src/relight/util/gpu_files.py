"""The files through which a process holds a GPU. Its memory there is freed only when the last copy of them closes."""

import contextlib
import os

_DEVICES = ("/dev/nvidia", "/dev/dxg")  # The second is WSL2's.


def open_files(pid: int) -> dict[int, str]:
    """Return a process's open files by descriptor. psutil would touch them, and so hang on a dead mount."""
    found = {}
    with contextlib.suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                found[int(name)] = os.readlink(f"/proc/{pid}/fd/{name}")
    return found


def gpu_descriptors(pid: int) -> list[int]:
    return [descriptor for descriptor, path in open_files(pid).items() if path.startswith(_DEVICES)]
