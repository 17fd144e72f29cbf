"""The range checks that guarded ops have started since the last verdict, and whose results are still on the device."""

import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from relight.attribution.ranges import Number, ValidRange, compact
from relight.attribution.violation import OpContext, Violation
from relight.guard.bounds import Bound
from relight.torch_utils import compat
from relight.torch_utils.finite import read_scalars

# The values themselves only improve the message, so they may keep little memory from being freed.
_KEPT_BYTES = 16 << 20


@dataclass(slots=True)
class _Check:
    context: OpContext
    range: ValidRange
    extremes: tuple[Tensor, Tensor] | tuple[()]
    value: Number | None
    values: Tensor | weakref.ref[Tensor]
    version: int


class PendingChecks:
    """The range checks of guarded ops whose results have not been read yet."""

    def __init__(self) -> None:
        self._checks: list[_Check] = []
        self._kept_bytes = 0
        self.last_thread: int | None = None  # the one that has added the newest check

    def __len__(self) -> int:
        return len(self._checks)

    def add(self, context: OpContext, bound: Bound, value: Number | None) -> None:
        """Add a `value` that is known to be bad, or else note the extremes without waiting for the device."""
        values, extremes = bound.values, bound.extremes() if value is None else ()
        held: Tensor | weakref.ref[Tensor] = values
        size = compact(values).nbytes
        if values.requires_grad or self._kept_bytes + size > _KEPT_BYTES:
            held = weakref.ref(values)
        else:
            self._kept_bytes += size
        self.last_thread = threading.get_ident()
        self._checks.append(_Check(context, bound.range, extremes, value, held, compat.version(values)))

    def flush(self, extra: Sequence[Tensor | float] = ()) -> tuple[Violation | None, list[Number]]:
        """Empty the list, and return its first violation and the values of the `extra` scalars, read in one sync."""
        if not self._checks:
            return None, read_scalars(extra)
        checks, self._checks, self._kept_bytes, self.last_thread = self._checks, [], 0, None
        scalars = [*extra, *(extreme for check in checks for extreme in check.extremes)]
        numbers = read_scalars(scalars)
        violation = _first_violation(checks, numbers[len(extra) :])
        if violation and (devices := {item.device for item in scalars if isinstance(item, Tensor) and not item.is_cpu}):
            # An op on a side stream may not have finished, so that its extremes were read as garbage.
            for device in devices:
                torch.accelerator.synchronize(device)
            violation = _first_violation(checks, read_scalars(scalars)[len(extra) :])
        return violation, numbers[: len(extra)]


def _first_violation(checks: list[_Check], numbers: list[Number]) -> Violation | None:
    """Return the earliest violation. Later ones mostly repeat it: the same index in the loss, and in backward."""
    unread = iter(numbers)
    for check in checks:
        value = check.range.worst_violation(next(unread), next(unread)) if check.extremes else check.value
        if value is not None:
            values = check.values if isinstance(check.values, Tensor) else check.values()
            unchanged = values is not None and compat.version(values) == check.version
            return Violation(check.context, check.range, value, values if unchanged else None)
    return None
