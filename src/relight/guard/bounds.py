"""A bound: the range that some values must lie in for a kernel not to assert, and how to make them harmless.

The least and the greatest value are taken on the device. That gives the bad value itself with one launch and no sync.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from relight.attribution.ranges import Number, ValidRange, compact


@dataclass(slots=True)
class Bound:
    """The range that the values in one argument of an op must keep.

    `repair` takes the argument and returns a harmless one, which equals it bit for bit if it was valid. Without
    one the values are the argument, or its element at `position`, and are clamped.
    """

    argument: str
    values: Tensor
    range: ValidRange
    repair: Callable[[Any], Any] | None = None
    position: int | None = None

    def extremes(self) -> tuple[Tensor, Tensor]:
        """Return the least and the greatest value, without reading them from the device."""
        values = compact(self.values)
        ignored = _storable(self.range.ignored, values)
        if ignored is not None:
            values = values.masked_fill(values == ignored, self.range.low)
        return values.aminmax()

    def holding(self, argument: Any, safe: Tensor) -> Any:
        """Return the argument with the clamped values in their place."""
        return safe if self.position is None else [*argument[: self.position], safe, *argument[self.position + 1 :]]

    def bad_value(self) -> Number | None:
        """Return a value outside the range, if there is one. Costs a sync for values on a device."""
        least, most = self.extremes()
        if least.is_cpu:
            return self.range.worst_violation(least.item(), most.item())
        return self.range.worst_violation(*torch.stack([least, most]).tolist())


def clamped(values: Tensor, allowed: ValidRange) -> Tensor:
    """Return the values clamped into the range, keeping any that the op ignores."""
    original = compact(values)
    if original.is_floating_point():
        safe = original.nan_to_num(nan=allowed.low, posinf=allowed.high).clamp(allowed.low, allowed.high)
    else:
        # A limit that the dtype cannot hold, such as class 299 for uint8 labels, would wrap around.
        least, most = _limits_of(original.dtype)
        safe = original.clamp(max(allowed.low, least), min(allowed.high, most))
    ignored = _storable(allowed.ignored, original)
    if ignored is not None:
        safe = torch.where(original == ignored, original, safe)
    # Kernels pick their algorithm, and so their rounding, by whether an index is expanded.
    return safe if original is values else safe.expand(values.shape)


def _storable(number: int | None, values: Tensor) -> int | None:
    if number is None:
        return None
    least, most = _limits_of(values.dtype)
    return number if least <= number <= most else None


@functools.cache
def _limits_of(dtype: torch.dtype) -> tuple[int, int]:
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max
