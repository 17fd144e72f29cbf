"""The accelerator's memory, from its allocator's counters. Nothing here waits for the device."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from relight.torch_utils import compat, cuda

_BLOCK_BYTES = 512


class Counters(NamedTuple):
    """The allocator's counters in bytes, summed over the devices in use. NaN if there is none."""

    allocated: float = math.nan
    reserved: float = math.nan
    peak: float = math.nan  # never reset here, since the script may be reading it too


class Capacity(NamedTuple):
    """The bytes that the devices in use can hold. NaN if unknown."""

    total: float = math.nan
    free: float = math.nan
    limit: float = math.nan  # the most that this process's allocator can reach


def devices_in_use(parameters: Iterable[Tensor], *, even_if_empty: bool = False) -> list[torch.device]:
    """Return the devices with the parameters, or else the current one if it holds anything. No device is started."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or not compat.allocator_is_ready():
        return []
    if found := [parameter.device for parameter in parameters if parameter.device.type == accelerator.type]:
        return list(dict.fromkeys(found))
    current = torch.device(accelerator.type, torch.accelerator.current_device_index())
    return [current] if even_if_empty or read_counters([current]).allocated else []


def read_counters(devices: list[torch.device]) -> Counters:
    if not devices:
        return Counters()
    allocated = reserved = peak = 0
    for device in devices:
        stats = compat.allocator_stats(device.index)
        allocated += stats["allocated_bytes"]["all"]["current"]
        reserved += stats["reserved_bytes"]["all"]["current"]
        peak += stats["allocated_bytes"]["all"]["peak"]
    return Counters(allocated, reserved, peak)


def read_capacity(devices: list[torch.device]) -> Capacity:
    return Capacity(*map(sum, zip(*map(_capacity, devices), strict=True)))


def in_blocks(size: float) -> int:
    """Round a size up as a device's allocator does."""
    return int(-(-size // _BLOCK_BYTES) * _BLOCK_BYTES)


def _capacity(device: torch.device) -> Capacity:
    try:
        free, total, allowed = cuda.memory_info(device)
    except (AttributeError, NotImplementedError):  # Only CUDA is sure to tell.
        return Capacity()
    return Capacity(total, free, min(allowed, free + read_counters([device]).reserved))
