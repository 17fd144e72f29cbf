"""A simulated accelerator that computes on the CPU and fails the way CUDA does. See docs/simulated-device.md.

Importing this package does nothing, and does not import torch. Each function installs the device if need be.
"""

from __future__ import annotations

import ctypes
import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

__all__ = [
    "configure",
    "host_register",
    "host_unregister",
    "inject",
    "install",
    "launches",
    "poisoned",
    "reset",
    "syncs",
]


def install() -> torch.device:
    """Register the device, building it first if need be, and return it.

    This cannot be undone: `torch.accelerator` means the simulated device for the rest of the process.
    """
    import torch

    _library()
    return torch.device("sim", 0)


def configure(*, capacity: int | None = None, lag: int | None = None, abort_on_free: bool | None = None) -> None:
    """Change the settings that are given, until the next `reset`.

    capacity: bytes of device memory; 4 GiB by default.
    lag: launches that still succeed after a kernel fails; 3 by default. With -1 the fault shows only at the next
        sync; with 0 the guilty op raises, as under CUDA_LAUNCH_BLOCKING=1.
    abort_on_free: whether, once a fault shows, freeing a block that a stream has used aborts the process; on by
        default, as on CUDA.
    """
    if capacity is not None:
        _library().sim_set_capacity(capacity)
    if lag is not None:
        _library().sim_set_lag(lag)
    if abort_on_free is not None:
        _library().sim_set_abort_on_free(abort_on_free)


def inject(code: int = 700, lag: int = 0) -> None:
    """Poison the device with a `cudaError_t` (700: illegal access, 710: assert) that shows after `lag` launches."""
    _library().sim_inject(code, lag)


def reset() -> None:
    """Clear the fault, the counters, queued copies and host registrations, and restore the default settings."""
    _library().sim_reset()


def poisoned() -> bool:
    """Whether the device has a fault, even one that has not shown yet. Asking is no sync."""
    return _library().sim_poisoned()


def syncs() -> int:
    """How often the host has waited for the device since the last `reset`."""
    return _library().sim_syncs()


def launches() -> int:
    """How many kernels and copies the host has queued, without waiting for them, since the last `reset`."""
    return _library().sim_launches()


def host_register(tensor: torch.Tensor) -> None:
    """Make a contiguous CPU tensor's memory count as pinned, as cudaHostRegister does."""
    _library().sim_host_register(tensor.data_ptr(), tensor.nbytes)


def host_unregister(tensor: torch.Tensor) -> None:
    """Undo `host_register`. As on CUDA, freeing the memory does not."""
    _library().sim_host_unregister(tensor.data_ptr())


@functools.cache
def _library() -> ctypes.CDLL:
    # Under sitecustomize this import calls install() again, so it must finish before the backend's begins.
    import torch  # noqa: F401

    from support.sim import backend

    return backend.register()
