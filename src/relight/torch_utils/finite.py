"""Checking that tensors are finite: a quick test on the device, and an exact one when that fails.

A device that has no memory left for a check is read on the host instead: the answer matters most just then.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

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
        wide = torch.promote_types(dtype, torch.float32)
        try:
            found.append(torch.stack(list(compat.norms(group, wide))).sum())
        except torch.OutOfMemoryError:
            found.append(sum(tensor.cpu().sum(dtype=wide).item() for tensor in group))
    return found


def finiteness(tensor: Tensor) -> Tensor:
    """Return a scalar, left on the device, that is true if every element is finite."""
    return _from_extremes(tensor, lambda extremes: extremes.isfinite().all())


def has_nan(tensor: Tensor) -> Tensor:
    """Return a scalar, left on the device, that is true if any element is NaN."""
    return _from_extremes(tensor, lambda extremes: extremes.isnan().any())


def _from_extremes(tensor: Tensor, test: Callable[[Tensor], Tensor]) -> Tensor:
    """Test the least and the greatest element, which are NaN if any is. That needs no large temporary."""

    def tested(values: Tensor) -> Tensor:
        return test(torch.stack([values.amin(), values.amax()]) if values.numel() else values)

    values = _plain(tensor).detach()
    try:
        return tested(values)
    except torch.OutOfMemoryError:
        return tested(values.cpu())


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
        for position, number in _read_together(by_dtype):
            numbers[position] = number
    return numbers


def _read_together(by_dtype: dict[torch.dtype, dict[int, Tensor]]) -> Iterator[tuple[int, int | float]]:
    """Yield the position and the value of each scalar of one device."""
    try:
        packed = [torch.stack(list(group.values())).view(torch.uint8) for group in by_dtype.values()]
        chunks = torch.cat(packed).cpu().split([chunk.numel() for chunk in packed])
    except torch.OutOfMemoryError:
        yield from ((position, scalar.item()) for group in by_dtype.values() for position, scalar in group.items())
        return
    for (dtype, group), chunk in zip(by_dtype.items(), chunks, strict=True):
        yield from zip(group, chunk.clone().view(dtype).tolist(), strict=True)
