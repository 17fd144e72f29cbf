"""torch's CUDA build on a machine with no GPU, over a stand-in for the runtime. See docs/cuda.md.

The stand-in is preloaded, so a process has it from its start or not at all: `python -m support.cuda_host COMMAND`.
Importing this package does nothing, and does not import torch.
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
