"""What tests do to an accelerator, written once for the simulated device, the CUDA stand-in and a real card."""

import time
import warnings
from unittest import mock

import torch

from support import cuda_host, sim

_CYCLES_PER_S = 2_000_000_000
_UNMAPPED_ADDRESS = 4096


def is_simulated():
    return torch.accelerator.current_accelerator().type == "sim"


def fail_assert(*, late=False):
    """Lose the device to a device-side assert in a kernel that passes no guard, as a compiled one does not.

    The next call to the device fails, or with `late` only the next sync.
    """
    if is_simulated():
        return sim.inject(710, lag=-1 if late else 0)
    table, index = torch.ones(3, device="cuda"), torch.full((1,), 7, device="cuda")
    if late:
        hold_stream(0.5)
    torch.ops.aten.take.default.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), table, index)
    return None if late else _let_the_fault_arrive()


def fail_access():
    """Lose the device to an illegal memory access."""
    if is_simulated():
        return sim.inject(700)
    device = torch.device("cuda", torch.cuda.current_device())
    nowhere = torch._C._construct_storage_from_data_pointer(_UNMAPPED_ADDRESS, device, 16)
    torch.empty(0, device=device).set_(nowhere).fill_(1)
    return _let_the_fault_arrive()


def _let_the_fault_arrive():
    time.sleep(0 if cuda_host.is_loaded() else 2)


def recover():
    """Clear a fault, which only the two stand-ins allow."""
    sim.reset() if is_simulated() else cuda_host.reset()


def hold_stream(seconds):
    """Keep CUDA's current stream busy for about that long."""
    torch.cuda._sleep(int(seconds * _CYCLES_PER_S))


def limit_memory(mib):
    """Limit the device to what it holds now and so many MiB. None lifts the limit."""
    if is_simulated():
        sim.configure(capacity=4 << 30 if mib is None else torch.accelerator.memory_allocated() + int(mib * 2**20))
        return
    torch.cuda.empty_cache()
    share = 1.0 if mib is None else (torch.cuda.memory_reserved() + mib * 2**20) / torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(share)


def count_syncs(work):
    """Return how often `work()` waits for the device. A real card tells of all such calls but those for an event."""
    if is_simulated() or cuda_host.is_loaded():
        count = sim.syncs if is_simulated() else lambda: cuda_host.count(cuda_host.Counter.SYNCS)
        before = count()
        work()
        return count() - before
    # relight would keep its own syncs out of the debug mode.
    with warnings.catch_warnings(record=True) as caught, mock.patch("relight.torch_utils.cuda._sync_debug_mode", int):
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing CUDA operation" in str(each.message) for each in caught)
