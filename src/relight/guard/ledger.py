"""What the guard has seen since the last verdict, most of it still on the device."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from relight.guard import torch_private
from relight.guard.bounds import Bound, Number, Range, compact
from relight.guard.offence import Offence, Scene

# The values themselves only improve the message, so they may keep little memory from being freed.
_KEPT_BYTES = 16 << 20


@dataclass(slots=True)
class _Entry:
    scene: Scene
    range: Range
    extremes: tuple[Tensor, Tensor] | tuple[()]
    value: Number | None
    values: Tensor | weakref.ref[Tensor]
    version: int


class Ledger:
    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._kept_bytes = 0

    def __len__(self) -> int:
        return len(self._entries)

    def watch(self, scene: Scene, bound: Bound) -> None:
        """Note the extremes of the values, without waiting for the device."""
        self._add(scene, bound, bound.extremes(), None)

    def convict(self, scene: Scene, bound: Bound, value: Number) -> None:
        self._add(scene, bound, (), value)

    def settle(self, extra: Sequence[Tensor | float] = ()) -> tuple[Offence | None, list[Number]]:
        """Empty the ledger. Returns its first offence and the values of the `extra` scalars, read in the same sync."""
        if not self._entries:
            return None, read_scalars(extra)
        entries, self._entries, self._kept_bytes = self._entries, [], 0
        scalars = [*extra, *(extreme for entry in entries for extreme in entry.extremes)]
        numbers = read_scalars(scalars)
        offence = _first_offence(entries, numbers[len(extra) :])
        if offence and (devices := {each.device for each in scalars if isinstance(each, Tensor) and not each.is_cpu}):
            # An op on a side stream may not have finished, so that its extremes were read as garbage.
            for device in devices:
                torch.accelerator.synchronize(device)
            offence = _first_offence(entries, read_scalars(scalars)[len(extra) :])
        return offence, numbers[: len(extra)]

    def _add(
        self, scene: Scene, bound: Bound, extremes: tuple[Tensor, Tensor] | tuple[()], value: Number | None
    ) -> None:
        values = bound.values
        size = compact(values).nbytes
        keep = not values.requires_grad and self._kept_bytes + size <= _KEPT_BYTES
        self._kept_bytes += size * keep
        held = values if keep else weakref.ref(values)
        self._entries.append(_Entry(scene, bound.range, extremes, value, held, torch_private.version(values)))


def _first_offence(entries: list[_Entry], numbers: list[Number]) -> Offence | None:
    """Later ones are mostly its echoes: the same index in the loss, and again in backward."""
    unread = iter(numbers)
    for entry in entries:
        value = entry.range.offender(next(unread), next(unread)) if entry.extremes else entry.value
        if value is not None:
            values = entry.values if isinstance(entry.values, Tensor) else entry.values()
            unchanged = values is not None and torch_private.version(values) == entry.version
            return Offence(entry.scene, entry.range, value, values if unchanged else None)
    return None


def read_scalars(scalars: Sequence[Tensor | float]) -> list[Number]:
    """The values of 0-dimensional tensors of any dtypes, exactly, with one sync for each device."""
    numbers: list[Number] = []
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
        pieces = torch.cat(packed).cpu().split([piece.numel() for piece in packed])
        for (dtype, group), piece in zip(by_dtype.items(), pieces, strict=True):
            for position, number in zip(group, piece.clone().view(dtype).tolist(), strict=True):
                numbers[position] = number
    return numbers
