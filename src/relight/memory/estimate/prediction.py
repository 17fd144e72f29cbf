"""Predicting a step's peak memory at any batch size, from traces of the step."""

import bisect
import itertools
import math
from dataclasses import dataclass

from torch.optim import Optimizer

from relight.memory.device import in_blocks
from relight.memory.estimate.fake_step import Trace

# Copies of the weights that an optimizer keeps, and those that it needs for a moment in its `foreach` form.
_COPIES = {
    "Adadelta": (2, 2),
    "Adafactor": (0, 1),
    "Adagrad": (1, 2),
    "ASGD": (1, 1),
    "Muon": (1, 0),
    "RMSprop": (1, 1),
    "SGD": (0, 0),
}
_ADAM = (2, 1)
_MAX_BATCH = 1 << 24


@dataclass(frozen=True)
class OptimizerCost:
    """How many copies of the weights an optimizer keeps, and how many more it needs during an update."""

    name: str = "Adam"
    kept: int = _ADAM[0]
    temporary: int = _ADAM[1]

    @classmethod
    def of(cls, optimizer: Optimizer) -> "OptimizerCost":
        name, settings = type(optimizer).__name__, optimizer.defaults
        kept, temporary = _COPIES.get(name, _ADAM)
        extras = ("amsgrad", "centered", "momentum") if name in ("SGD", "RMSprop") else ("amsgrad", "centered")
        kept += sum(bool(settings.get(extra)) for extra in extras)
        temporary = max(temporary, bool(settings.get("weight_decay")) and name == "SGD")
        known = name in _COPIES or name.startswith(("Adam", "NAdam", "RAdam"))
        in_place = settings.get("fused") or settings.get("foreach") is False
        return cls(name if known else f"{name} (taken for Adam)", kept, 0 if in_place else temporary)


class Prediction:
    """Predicts a step's memory from traces by their rows. Allocations are linear in the rows, so two give all sizes."""

    def __init__(self, traces: dict[int, Trace], optimizer: OptimizerCost) -> None:
        self._traces = traces
        trace = next(iter(traces.values()))
        self.parameters = sum(in_blocks(weight.bytes) for weight in trace.weights) + trace.buffer_bytes
        self.gradients = sum(in_blocks(weight.bytes) for weight in trace.weights if weight.is_trained)
        self.optimizer_state = optimizer.kept * self.gradients
        self._temporary = optimizer.temporary * self.gradients

    def peak(self, rows: int) -> int:
        """Return the peak of a step after the first, with the gradients set to None before it."""
        if rows in self._traces:
            return self._peak_of(self._traces[rows].changes)
        (few, small), (many, large) = sorted(self._traces.items())[-2:]
        share = (rows - few) / (many - few)
        if [change > 0 for change in small.changes] != [change > 0 for change in large.changes]:
            return int(self.peak(few) + share * max(0, self.peak(many) - self.peak(few)))
        pairs = zip(small.changes, large.changes, strict=True)
        return self._peak_of([int(one + share * (other - one)) for one, other in pairs])

    def largest_batch(self, room: float) -> int | None:
        """Return the most rows that fit in `room` bytes, or None if the peak does not depend on the batch."""
        if len(self._traces) < 2 or self.peak(_MAX_BATCH) <= self.peak(1):
            return None
        return bisect.bisect_right(range(1, _MAX_BATCH + 1), room, key=self.peak)

    def _peak_of(self, changes: list[int]) -> int:
        levels = [0, *itertools.accumulate(int(math.copysign(in_blocks(abs(size)), size)) for size in changes)]
        return self.parameters + self.optimizer_state + max(*levels, levels[-1] + self._temporary)
