"""A simulated accelerator that computes on the CPU and fails the way CUDA does.

Importing this package does nothing, and does not import torch. Each function installs the device if need be.

A bad index raises nothing at the call. A `torch.AcceleratorError` comes a few launches later, and at every use after
that. The device has a memory capacity, and counts host syncs. A `non_blocking` copy to pinned memory lands at the next
sync or query, and never if it is queued behind a fault. A script gets the device with

    PYTHONPATH=tests/support/site DEVICE=sim python train.py

The first `install()` compiles it into $SIMDEV_BUILD, or else build/sim/. That needs g++ with C++20 and ninja, and takes
about 25 s. The C++ uses torch's internal interfaces, and is tested with torch 2.13.0 only. To make another op fail, add
a row to faults.py and a case to tests/sim/test_sim_faults.py.

Where it differs from CUDA:
- `torch.cuda` does not see it: use `torch.accelerator`. There is one device, and `torch.distributed` is untested.
- It lacks Inductor (`aot_eager` works), graph capture, sparse tensors, and `set_()` with no argument. Indexing a
  conjugated view crashes.
- Kernels run at once, so a missing wait between streams goes unnoticed. Events measure no time. Which ops sync is a
  list in csrc/cpu_kernels.h, and may miss some.
- There is no cache, fragmentation or workspace. An op that returns a new tensor runs out of memory after computing it.
- There is no `Assertion ... failed` line, and no cuDNN error. A matrix product on a lost device raises cuBLAS's error.
- The numbers are the CPU's, random ones included. LSTM and GRU match the CPU only up to rounding.
- Where CUDA has no assert and may corrupt memory silently (`multilabel_margin_loss`, the backward ops of
  `embedding_bag` and the margin losses), error 700 is certain.
- These fault, though CUDA may let them pass: index -1 in `embedding_dense_backward`, a multilabel target below -1 or
  out of range after the first -1, bag offsets that start above 0, and bad offsets in the backward pass of a bag's sum.
- Bad `ctc_loss` targets, pooling indices and grouped-matmul offsets do whatever they do on the CPU.
- Ops that a CPU kernel calls go through the dispatcher with CPU tensors, so a BackendSelect kernel sees them too.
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
