"""Calls that only CUDA has. All else goes through `torch.accelerator`."""

import contextlib
from collections.abc import Callable

import torch

_PORTABLE = 1  # cudaHostRegisterPortable: locked for every device


def is_capturing() -> bool:
    """Return whether a CUDA graph is being captured. No kernel runs then, and a sync is an error."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def page_lock(memory: torch.Tensor, device_type: str) -> Callable[[], object] | None:
    """Let a device copy into this host memory without the host waiting. Returns how to undo it; None if it cannot."""
    if device_type != "cuda":
        backend = torch.get_device_module(device_type)
        if not hasattr(backend, "host_register"):
            return None
        backend.host_register(memory)
        return lambda: backend.host_unregister(memory)
    runtime = torch.cuda.cudart()
    if int(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, _PORTABLE)) == 0:
        return lambda: runtime.cudaHostUnregister(memory.data_ptr())
    # The runtime keeps the error for the next launch to find, which must not be one of the script's.
    with contextlib.suppress(RuntimeError):
        torch.zeros(1, device="cuda").add_(1)
    return None


def memory_info(device: torch.device) -> tuple[int, int, float]:
    """Return the device's free and total bytes, and how many of them the allocator may use."""
    if device.type != "cuda":
        ask = getattr(torch.accelerator, "get_memory_info", None)  # from torch 2.10 on
        free, total = (ask or torch.get_device_module(device.type).mem_get_info)(device)
        return free, total, total
    free, total = torch.cuda.mem_get_info(device)
    try:
        return free, total, total * torch.cuda.get_per_process_memory_fraction(device)
    except RuntimeError:  # Not every allocator has the setting.
        return free, total, total
