"""Checking that tensors are finite: a quick test on the device, and an exact one when that fails."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from relight.torch_utils import compat
from relight.torch_utils.modules import has_values

_USUAL_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64}


def totals(tensors: Iterable[Tensor]) -> list[Tensor | float]:
    """Return a few scalars, of which one is non-finite if any element is. Huge finite values can overflow too."""
    on_cpu = 0.0
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.dtype not in _USUAL_DTYPES:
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


def has_nan(tensor: Tensor) -> Tensor:
    """Return a scalar, left on the device, that is true if any element is NaN."""
    return _plain(tensor).isnan().any()


def _plain(tensor: Tensor) -> Tensor:
    """Return the values as a dense tensor of a usual dtype, or none if there are none that could be NaN."""
    tensor = compat.plain_values(tensor)
    if not has_values(tensor) or not (tensor.is_floating_point() or tensor.is_complex()):
        return torch.empty(0, device="cpu")
    if tensor.is_nested or tensor.layout != torch.strided:
        tensor = compat.sparse_values(tensor)
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor if tensor.dtype in _USUAL_DTYPES else tensor.bfloat16()  # Few ops take float8.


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
