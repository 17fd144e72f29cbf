"""Checking that tensors are finite: a quick test on the device, and an exact one when that fails."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from relight.torch_utils import compat


def totals(tensors: Iterable[Tensor]) -> list[Tensor | float]:
    """Return a few scalars, of which one is non-finite if any element is. Huge finite values can overflow too."""
    on_cpu = 0.0
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.dtype.is_complex:
            tensor = _plain(tensor)
        if tensor.is_cpu:  # There a sum is twice as fast as a norm; on a GPU the norms take a single launch.
            on_cpu += tensor.sum().item()
        elif not tensor.is_meta:
            groups[tensor.device, tensor.dtype].append(tensor)
    found: list[Tensor | float] = [on_cpu]
    for (_, dtype), group in groups.items():
        found.append(torch.stack(list(compat.norms(group, torch.promote_types(dtype, torch.float32)))).sum())
    return found


def finiteness(tensor: Tensor) -> Tensor:
    """Return a scalar, left on the device, that is true if every element is finite."""
    return _plain(tensor).isfinite().all()


def _plain(tensor: Tensor) -> Tensor:
    if type(tensor) is not Tensor:
        tensor = compat.local_part(tensor)
    if tensor.layout != torch.strided:
        tensor = compat.sparse_values(tensor)
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def read_scalars(scalars: Sequence[Tensor | float]) -> list[int | float]:
    """Return the values of 0-dimensional tensors of any dtypes, exactly, with one sync for each device."""
    numbers: list[int | float] = []
    waiting: dict[torch.device, dict[torch.dtype, dict[int, Tensor]]] = {}
    for scalar in scalars:
        if isinstance(scalar, float):
            numbers.append(scalar)
        elif scalar.is_cpu:
            numbers.append(scalar.item())
        else:
            waiting.setdefault(scalar.device, {}).setdefault(scalar.dtype, {})[len(numbers)] = scalar
            numbers.append(0)
    for by_dtype in waiting.values():
        packed = [torch.stack(list(group.values())).view(torch.uint8) for group in by_dtype.values()]
        chunks = torch.cat(packed).cpu().split([chunk.numel() for chunk in packed])
        for (dtype, group), chunk in zip(by_dtype.items(), chunks, strict=True):
            for position, number in zip(group, chunk.clone().view(dtype).tolist(), strict=True):
                numbers[position] = number
    return numbers
