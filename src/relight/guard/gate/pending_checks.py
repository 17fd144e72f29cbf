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
from relight.torch_utils import compat, devices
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
        self._streams: set[torch.Stream] = set()  # those that write the extremes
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
        if extremes and not values.is_cpu:
            self._streams.add(torch.accelerator.current_stream(values.get_device()))
        self.last_thread = threading.get_ident()
        self._checks.append(_Check(context, bound.range, extremes, value, held, compat.version(values)))

    def flush(self, extra: Sequence[Tensor | float] = ()) -> tuple[Violation | None, list[Number]]:
        """Empty the list, and return its first violation and the values of the `extra` scalars, read in one sync."""
        if not self._checks:
            return None, read_scalars(extra)
        checks = self._checks.copy()  # Another thread may add to them meanwhile.
        for stream in self._streams.copy():
            devices.join(stream)  # The script may not have, and extremes that are not written yet can look valid.
        numbers = read_scalars([*extra, *(extreme for check in checks for extreme in check.extremes)])
        del self._checks[: len(checks)]  # Not before: if the reading fails, they have still to be answered for.
        if not self._checks:
            self._kept_bytes, self.last_thread, self._streams = 0, None, set()
        return _first_violation(checks, numbers[len(extra) :]), numbers[: len(extra)]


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
