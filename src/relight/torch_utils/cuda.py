"""Calls that only CUDA has. All else goes through `torch.accelerator`."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_PORTABLE = 1  # cudaHostRegisterPortable: locked for every device
_sync_debug_mode: Callable[[], int] = getattr(torch._C, "_cuda_get_sync_debug_mode", int)  # 0 in a build without CUDA


class _Warmup(threading.local):
    under_way = False

    def __init__(self) -> None:
        self.afterwards: list[Callable[[], object]] = []  # for the graph that is being captured or warmed up


_warmup = _Warmup()


def is_capturing() -> bool:
    """Return whether a CUDA graph is being captured. No kernel runs then, and a sync is an error."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_making_graph() -> bool:
    """Return whether a graph is being captured or warmed up. Inductor allows no other tensor in a warm-up's memory."""
    return _warmup.under_way or is_capturing()


def around_warmup(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    outer, _warmup.under_way = _warmup.under_way, True
    try:
        result = original(*args, **kwargs)
    finally:
        _warmup.under_way, calls = outer, take_calls_after_graph()
    call_after_graph(calls)
    return result


def after_graph(call: Callable[[], object]) -> None:
    """Have `call` follow each run of the graph that is being captured or warmed up."""
    _warmup.afterwards.append(call)


def take_calls_after_graph() -> list[Callable[[], object]]:
    calls, _warmup.afterwards = _warmup.afterwards, []
    return calls


def call_after_graph(calls: list[Callable[[], object]]) -> None:
    """Make the calls that follow a graph's run. If that is part of another graph, they follow that one."""
    for call in calls:
        after_graph(call) if is_making_graph() else call()


def has_context(index: int) -> bool:
    """Return whether this process has started the device. Asking does not."""
    return bool(vars(torch._C)["_cuda_hasPrimaryContext"](index))


def was_forked_after_start() -> bool:
    """Return whether this process is a fork of one that had started CUDA."""
    return torch.cuda._initialized and bool(torch.cuda._is_in_bad_fork())


def may_sync(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Exempt a function from `torch.cuda.set_sync_debug_mode`, with which a script looks for syncs of its own."""

    @functools.wraps(function)
    def exempted(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if not (mode := _sync_debug_mode()):
            return function(*args, **kwargs)
        torch.cuda.set_sync_debug_mode(0)
        try:
            return function(*args, **kwargs)
        finally:
            torch.cuda.set_sync_debug_mode(mode)

    return exempted


def page_lock(memory: torch.Tensor, device: torch.device, *, spare_bytes: int) -> Callable[[], object] | None:
    """Let a device copy into this host memory without the host waiting, and return how to undo that.

    Returns None if it cannot, or if the driver would then refuse another `spare_bytes`, which the script may need.
    """
    if device.type != "cuda":
        backend = torch.get_device_module(device.type)
        if not hasattr(backend, "host_register"):
            return None
        backend.host_register(memory)
        return lambda: backend.host_unregister(memory)
    # The driver does not tell its limit, so the spare bytes are locked too, for a moment.
    try:
        spare = torch.empty(spare_bytes, dtype=torch.uint8, device="cpu")
    except RuntimeError:
        return None
    if not _register(spare, device):
        return None
    is_locked = _register(memory, device)
    _unregister(spare, device)
    return functools.partial(_unregister, memory, device) if is_locked else None


def _register(memory: torch.Tensor, device: torch.device) -> bool:
    with torch.accelerator.device_index(device.index):
        if int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, _PORTABLE)) == 0:
            return True
    # The runtime keeps the error for the next launch to find, which must not be one of the script's.
    with contextlib.suppress(RuntimeError):
        torch.zeros(1, device=device).add_(1)
    return False


def _unregister(memory: torch.Tensor, device: torch.device) -> None:
    with torch.accelerator.device_index(device.index):
        torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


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
