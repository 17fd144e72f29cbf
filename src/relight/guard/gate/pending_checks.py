"""The range checks that guarded ops have started since the last verdict, and whose results are still on the device."""

import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from relight.attribution.ranges import Number, ValidRange, compact
from relight.attribution.violation import OpContext, Violation
from relight.guard.bounds import Bound, clamped
from relight.guard.compiled.checks import GraphChecks
from relight.torch_utils import compat, devices
from relight.torch_utils.finite import read_scalars

# The values themselves only improve the message and spare a second check, so they may keep little memory in use.
_KEPT_BYTES = 16 << 20
MAX_PENDING_CHECKS = 4096  # Past that they are read early, as in a long loop without an update.


@dataclass(slots=True)
class OpCheck:
    """The check of one argument of an eager op."""

    context: OpContext
    range: ValidRange
    tensors: tuple[Tensor, ...]  # the least and the greatest value, unless a bad `value` is known
    value: Number | None
    values: Tensor | weakref.ref[Tensor]
    version: int

    def violation(self, numbers: Iterator[Number]) -> Violation | None:
        value = self.range.worst_violation(next(numbers), next(numbers)) if self.tensors else self.value
        if value is None:
            return None
        values = self.values if isinstance(self.values, Tensor) else self.values()
        unchanged = values is not None and compat.version(values) == self.version
        return Violation(self.context, self.range, value, values if unchanged else None)


Check = OpCheck | GraphChecks


@dataclass(slots=True)
class _Clamped:
    """An index that has been checked, with its harmless copy."""

    bound: Bound
    check: OpCheck
    safe: Tensor
    is_reused: bool = False  # in the forward pass


class PendingChecks:
    """The range checks of guarded ops whose results have not been read yet."""

    def __init__(self) -> None:
        self._checks: list[Check] = []
        self._clamped: dict[tuple[object, ...], _Clamped] = {}
        self._kept_bytes = 0
        self._streams: set[torch.Stream] = set()  # those that write the results
        self.last_thread: int | None = None  # the one that has added the newest check

    def __len__(self) -> int:
        return len(self._checks)

    def add(self, context: OpContext, bound: Bound, value: Number | None = None) -> OpCheck:
        """Add a `value` that is known to be bad, or else note the extremes without waiting for the device."""
        values, extremes = bound.values, bound.extremes() if value is None else ()
        held: Tensor | weakref.ref[Tensor] = values
        size = 2 * compact(values).nbytes
        if values.requires_grad or self._kept_bytes + size > _KEPT_BYTES:
            held = weakref.ref(values)
        else:
            self._kept_bytes += size
        self.append(check := OpCheck(context, bound.range, extremes, value, held, compat.version(values)))
        return check

    def append(self, check: Check) -> None:
        if check.tensors and not (tensor := check.tensors[0]).is_cpu:
            self._streams.add(torch.accelerator.current_stream(tensor.get_device()))
        self.last_thread = threading.get_ident()
        self._checks.append(check)

    def clamp(self, bound: Bound, context: Callable[[], OpContext], *, in_backward: bool) -> Tensor:
        """Return a harmless copy of values on a device, and check them unless that has been done for this range.

        The backward pass gets the forward pass's copy. The forward pass gets a new one each time, since a custom kernel
        may have written to the values unseen. They are then checked once more at the end.
        """
        values, allowed = bound.values, bound.range
        known = self._clamped.get(key := (id(values), allowed.low, allowed.high, allowed.ignored))
        if known and known.check.version == compat.version(values):
            if not in_backward:
                known.safe, known.is_reused = clamped(values, allowed), True
            return known.safe
        check, safe = self.add(context(), bound), clamped(values, allowed)
        if check.values is values and not values.is_inference():  # An inference tensor counts no writes.
            self._clamped[key] = _Clamped(bound, check, safe)
        return safe

    def ready(self) -> list[Check]:
        """Return the checks so far, once the present stream is sure to come after their results."""
        reused, self._clamped = [each for each in self._clamped.copy().values() if each.is_reused], {}
        for stream in self._streams.copy():
            devices.join(stream)  # The script may not have, and extremes that are not written yet can look valid.
        for each in reused:
            if each.check.version == compat.version(each.bound.values):
                self.add(each.check.context, each.bound)
        return self._checks.copy()  # Another thread may add to them meanwhile.

    def drop(self, checks: Sequence[Check]) -> None:
        """Forget what `ready` has returned. If the reading of those fails, they have still to be answered for."""
        del self._checks[: len(checks)]
        if not self._checks:
            self._kept_bytes, self.last_thread, self._streams = 0, None, set()

    def flush(self, extra: Sequence[Tensor | float] = ()) -> tuple[Violation | None, list[Number]]:
        """Empty the list, and return its first violation and the `extra` scalars and vectors, read in one sync."""
        if not self._checks:
            return None, read_scalars(extra) if extra else []
        checks = self.ready()
        numbers = read_scalars([*extra, *(tensor for check in checks for tensor in check.tensors)])
        self.drop(checks)
        count = sum(each.numel() if isinstance(each, Tensor) else 1 for each in extra)
        return first_violation(checks, numbers[count:]), numbers[:count]


def first_violation(checks: Sequence[Check], numbers: Sequence[Number]) -> Violation | None:
    """Return the earliest violation. Later ones mostly repeat it: the same index in the loss, and in backward."""
    unread = iter(numbers)
    return next(filter(None, (check.violation(unread) for check in checks)), None)


def failures_on_device(checks: Sequence[Check]) -> list[Tensor]:
    """Return vectors, left on the device, of which some element is true if a check has failed."""
    failures = [check.failures() for check in checks if isinstance(check, GraphChecks)]
    by_dtype: dict[torch.dtype, list[OpCheck]] = defaultdict(list)
    for check in (check for check in checks if isinstance(check, OpCheck)):
        by_dtype[check.tensors[0].dtype].append(check)
    for group in by_dtype.values():
        extremes = torch.stack([tensor for check in group for tensor in check.tensors]).double()
        lows, highs = _limits(tuple((check.range.low, check.range.high) for check in group), extremes.device)
        failures.append(extremes.clamp(lows, highs) != extremes)
    return failures


@functools.lru_cache(maxsize=8)
def _limits(ranges: tuple[tuple[Number, Number], ...], device: torch.device) -> tuple[Tensor, ...]:
    limits = [[float(limit) for limit in side for _ in ("least", "greatest")] for side in zip(*ranges, strict=True)]
    return torch.tensor(limits, dtype=torch.float64, device="cpu").to(device, non_blocking=True).unbind()
