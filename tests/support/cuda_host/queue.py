"""Running Python code as a kernel: in the order of a stream, and again at each replay of a graph."""

import atexit
import ctypes
import itertools
from collections.abc import Callable

import torch

from support import cuda_host


class WorkQueue:
    """Hands functions to the stand-in's streams. Where no stream is held back or captured, they run at once."""

    def __init__(self) -> None:
        self._library = cuda_host.library()
        self._busy_streams = ctypes.c_int.in_dll(self._library, "host_busy_streams")
        self._waiting: dict[int, Callable[[], None]] = {}
        self._keys = itertools.count()
        self._callback = ctypes.CFUNCTYPE(None, ctypes.c_long, ctypes.c_bool)(self._call_back)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._callback))  # The stand-in's thread outlives this module.
        atexit.register(self._library.host_stop_working)

    def launch(self, device: int, work: Callable[[], None]) -> None:
        """Run `work` on the device's current stream."""
        if not self._busy_streams.value:
            _run(work)
            return
        self._waiting[key := next(self._keys)] = work
        self._library.host_enqueue(device, torch._C._cuda_getCurrentRawStream(device), self._callback, key)

    def _call_back(self, key: int, again: bool) -> None:
        _run(self._waiting[key] if again else self._waiting.pop(key))


def _run(work: Callable[[], None]) -> None:
    with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
        work()
