"""Helpers for torch.distributed that also work in a single process."""

import os
import sys
import time
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist
from torch import nn

from relight.torch_utils import dist_compat

FSDP1 = "it is sharded by FullyShardedDataParallel, and only fully_shard (FSDP2) can be saved"
_EXCHANGE_WAIT = timedelta(hours=1)
_POLL_S = 0.01


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank_and_size() -> tuple[int, int] | None:
    """Return this process's rank and the number of ranks, if it shares a process group with others."""
    return (dist.get_rank(), world_size()) if world_size() > 1 and dist.get_backend() != "fake" else None


def agree_on(topic: str, proposal: str) -> str:
    """Return the proposal of the first rank to make one. No rank waits for another."""
    return str(dist_compat.world_store().compare_set(f"relight/{topic}", "", proposal).decode())


def is_first_to(topic: str) -> bool:
    """Return whether no other rank has come here before this one, so that only one of them speaks."""
    with suppress(RuntimeError):  # The store has gone with its rank.
        return not rank_and_size() or agree_on(topic, str(own_rank())) == str(own_rank())
    return False


def from_rank_0(topic: str, text: str, wait_s: float) -> str:
    """Return rank 0's text, or this rank's own if that does not come in time. The store would log its own timeout."""
    store, key, deadline = dist_compat.world_store(), f"relight/{topic}", time.monotonic() + wait_s
    if not dist.get_rank():
        store.set(key, text)
    while not (has_come := store.check([key])) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    return str(store.get(key).decode()) if has_come else text


def own_rank() -> int:
    if world_size() > 1:
        return dist.get_rank()
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else 0


def is_fsdp1(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ()))


def is_zero_redundancy(obj: object) -> bool:
    return isinstance(obj, getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", ()))


def exchange(topic: str, text: str, attempt: int) -> list[str]:
    """Return every rank's text, sent through the store, which needs no device. Use a topic once in an attempt."""
    store, keys = dist_compat.world_store(), [f"relight/{attempt}/{topic}/{rank}" for rank in range(world_size())]
    store.set(keys[own_rank()], text)
    store.wait(keys, _EXCHANGE_WAIT)  # The script's own timeout may be short, and another rank reading a checkpoint.
    return [store.get(key).decode() for key in keys]
