"""Helpers for torch.distributed that also work in a single process."""

import os
import sys
from datetime import timedelta

import torch.distributed as dist
from torch import nn

from relight.torch_utils import dist_compat

FSDP1 = "it is sharded by FullyShardedDataParallel, and only fully_shard (FSDP2) can be saved"
_EXCHANGE_WAIT = timedelta(hours=1)


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def own_rank() -> int:
    if world_size() > 1:
        return dist.get_rank()
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else 0


def is_fully_sharded(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ()))


def exchange(topic: str, text: str, attempt: int) -> list[str]:
    """Return every rank's text, sent through the store, which needs no device. Use a topic once in an attempt."""
    store, keys = dist_compat.world_store(), [f"relight/{attempt}/{topic}/{rank}" for rank in range(world_size())]
    store.set(keys[own_rank()], text)
    store.wait(keys, _EXCHANGE_WAIT)  # The script's own timeout may be short, and another rank reading a checkpoint.
    return [store.get(key).decode() for key in keys]
