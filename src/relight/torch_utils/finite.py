"""Checking that tensors are finite: a quick test on the device, and an exact one when that fails.

A device that has no memory left for a check is read on the host instead: the answer matters most just then.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from relight.torch_utils import compat
from relight.torch_utils.devices import backend_of
from relight.torch_utils.modules import has_values

_USUAL_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64}


class Norms(NamedTuple):
    """The norms of some tensors: numbers, and vectors that are still on their devices."""

    order: list[int]  # for each norm, the position of its tensor
    values: list[Tensor | float]


def norms(tensors: Iterable[Tensor]) -> Norms:
    """Return the tensors' norms. One is not finite if any element is not, but huge finite values can overflow too."""
    found = Norms([], [])
    groups: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = defaultdict(dict)
    for position, tensor in enumerate(tensors):
        if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.dtype not in _USUAL_DTYPES:
            tensor = _plain(tensor)
        if tensor.is_cpu:
            found.order.append(position)
            found.values.append(vector_norm(tensor).item())
        elif not tensor.is_meta:
            groups[tensor.device, tensor.dtype][position] = tensor
    for (_, dtype), group in groups.items():
        wide = torch.promote_types(dtype, torch.float32)
        found.order.extend(group)
        try:
            found.values.append(torch.stack(list(compat.norms(list(group.values()), wide))))
        except torch.OutOfMemoryError:
            found.values.extend(vector_norm(tensor.cpu(), dtype=wide).item() for tensor in group.values())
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
    """Return the values of tensors of any dtypes, exactly, with one sync for each device. A vector gives all of its."""
    return Transfer(scalars).numbers()


class Transfer:
    """Brings scalars and vectors to the host in one copy for each device. Unless it `waits`, only `numbers` does."""

    def __init__(self, values: Sequence[Tensor | float], *, waits: bool = True) -> None:
        self._numbers: list[int | float] = []
        self._copies: list[tuple[Tensor, list[tuple[torch.dtype, list[int]]]]] = []
        self._events: list[torch.Event] = []
        by_device: dict[torch.device, dict[tuple[torch.dtype, int], tuple[list[Tensor], list[int]]]] = {}
        for value in values:
            if isinstance(value, float):
                self._numbers.append(value)
            elif value.is_cpu:
                self._numbers += value.tolist() if value.dim() else [value.item()]
            else:
                group = by_device.setdefault(value.device, {}).setdefault((value.dtype, value.dim()), ([], []))
                group[0].append(value)
                group[1].extend(range(len(self._numbers), len(self._numbers) + value.numel()))
                self._numbers += [0] * value.numel()
        for device, groups in by_device.items():
            try:
                joined = [_joined(tensors).view(torch.uint8) for tensors, _ in groups.values()]
                copy = _joined(joined).to("cpu", non_blocking=not waits)
            except torch.OutOfMemoryError:
                alone = (
                    tensor.cpu().reshape(-1).view(torch.uint8) for tensors, _ in groups.values() for tensor in tensors
                )
                copy = torch.cat(list(alone))
            self._copies.append((copy, [(dtype, places) for (dtype, _), (_, places) in groups.items()]))
            if not waits:
                self._events.append(backend_of(device).current_stream(device).record_event())

    @property
    def is_done(self) -> bool:
        return all(event.query() for event in self._events)

    def numbers(self) -> list[int | float]:
        for event in self._events:
            if not event.query():
                event.synchronize()
        for copy, groups in self._copies:
            chunks = copy.split([len(places) * dtype.itemsize for dtype, places in groups])
            for (dtype, places), chunk in zip(groups, chunks, strict=True):
                for place, number in zip(places, chunk.clone().view(dtype).tolist(), strict=True):
                    self._numbers[place] = number
        return self._numbers


def _joined(tensors: list[Tensor]) -> Tensor:
    if len(tensors) == 1:
        return tensors[0].reshape(-1)
    return torch.cat(tensors) if tensors[0].dim() else torch.stack(tensors)
