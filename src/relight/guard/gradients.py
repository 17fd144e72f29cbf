"""Whether gradients are finite: a quick test on the device, and an exact one when that fails."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from relight.guard import torch_private


def totals(tensors: Iterable[Tensor]) -> list[Tensor | float]:
    """A few scalars, of which one is NaN or infinite if any element is. Huge finite values can overflow them too."""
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
        found.append(torch.stack(list(torch_private.norms(group, torch.promote_types(dtype, torch.float32)))).sum())
    return found


def finiteness(tensor: Tensor) -> Tensor:
    """A scalar, left on the device, that is true if every element is finite."""
    return _plain(tensor).isfinite().all()


def _plain(tensor: Tensor) -> Tensor:
    if type(tensor) is not Tensor:
        tensor = torch_private.local_part(tensor)
    if tensor.layout != torch.strided:
        tensor = torch_private.sparse_values(tensor)
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
