import gc
from itertools import filterfalse

import pytest
import torch

from relight.memory.heap import roots
from support.devices import limit_memory

_PYTEST = ("_pytest", "pytest", "pluggy", "xdist", "execnet", "__channelexec__", "__main__")


@pytest.fixture(scope="module", autouse=True)
def small_heap(accelerator_type):
    """Collections and searches of the heap would otherwise take most of these tests' time."""
    torch.optim.SGD([torch.zeros(1)])  # The first one imports a great deal.
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def without_pytests_frames(monkeypatch):
    """Keeps the search of the heap out of pytest's frames, which lead to every test of the session and its tensors."""
    search = roots.library_frames

    def is_pytests(frame):
        return frame.f_globals.get("__name__", "").partition(".")[0] in _PYTEST

    monkeypatch.setattr(roots, "library_frames", lambda frames: search(filterfalse(is_pytests, frames)))


@pytest.fixture
def allow(accelerator):
    """Limits the device to what it holds now and so many MiB."""
    gc.collect()
    for dtype in (torch.float32, torch.bfloat16):  # cuBLAS takes tens of MiB for each thread that uses it.
        layer = torch.nn.Linear(8, 8, device=accelerator, dtype=dtype)
        layer(torch.ones_like(layer.weight)).sum().backward()
    del layer
    torch.accelerator.reset_peak_memory_stats()
    yield limit_memory
    limit_memory(None)
