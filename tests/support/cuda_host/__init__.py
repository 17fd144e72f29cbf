"""torch's CUDA build on a machine with no GPU, over a stand-in for the runtime.

The stand-in is preloaded, so a process has it from its start or not at all: `python -m support.cuda_host COMMAND`.
Importing this package does nothing, and does not import torch.

It needs Linux on x86-64, g++ 12 or newer, and no driver. After `make cuda-host`, any script can run there:

    PYTHONPATH=tests:src build/cuda-venv/bin/python -m support.cuda_host -m relight run train.py

torch's CUDA dispatch, caching allocator, streams, graphs, `ProcessGroupNCCL` and Inductor's graph trees are real. A
library replaces the runtime, cuBLAS and NCCL, and a layer of Python gives each op its values from the CPU kernel.
- Work runs at once, unless `torch.cuda._sleep` or a collective holds its stream back. Other streams then go on.
- A graph's capture records the work, and a replay runs it on the same memory.
- Collectives move real data between processes, and wait on the stream for all ranks. There is no send, receive or
  split, and NCCL's own timeout is missing.
- An op of sim/faults.py asserts on data that the CPU kernel refuses, and an unmapped address is an illegal access. The
  next call fails, as does every later one.
- Missing are timing, races within a kernel, the driver, NVML, cuDNN, fused attention and Triton. Inductor leaves every
  op to ATen.

Variables:
    CUDA_HOST_GPUS        the number of GPUs, up to 8; 1 by default
    CUDA_HOST_MIB         the memory of each; 8192 by default
    CUDA_HOST_PINNED_MIB  a limit on pinned memory
    CUDA_HOST_VALUES      with 0, ops only launch and every result is zero, so a step's time is the host's

A test that needs CUDA by name goes in tests/cuda/. Mark it `stand_in` if it needs a counter, a limit or a second GPU.
"""

import ctypes
import enum
import functools


class Counter(enum.IntEnum):
    """What the stand-in counts, from the start of the process. The order is that of csrc/state.h."""

    SYNCS = 0
    LAUNCHES = 1
    COLLECTIVES = 2
    PINNED_BYTES = 3  # at present, by torch and by cudaHostRegister
    CONTEXTS = 4  # one bit for each device
    CALLS_AFTER_FORK = 5


def is_loaded() -> bool:
    """Return whether this process runs over the stand-in."""
    return hasattr(ctypes.CDLL(None), "host_count")


def count(counter: Counter) -> int:
    return library().host_count(counter)


def contexts() -> list[int]:
    """Return the devices on which this process has a context."""
    bits = count(Counter.CONTEXTS)
    return [index for index in range(bits.bit_length()) if bits >> index & 1]


def reset() -> None:
    """Clear a fault, which no real device allows."""
    library().host_set_fault(0)


@functools.cache
def library() -> ctypes.CDLL:
    """Return the controls of csrc/cuda_host.cpp."""
    controls = ctypes.CDLL(None)
    controls.host_count.restype = ctypes.c_long
    controls.host_enqueue.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long]
    return controls
