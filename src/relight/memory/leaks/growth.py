"""Telling steady growth from warm-up and noise, at a constant cost for each step."""

import itertools
from collections import deque
from typing import NamedTuple

_BLOCKS = 4
_SLOWEST_SHARE = 0.3  # of the fastest rise from one block to the next


class Growth(NamedTuple):
    """A steady rise of the minimum over the last few blocks of steps."""

    block: int  # steps
    minimum: float  # in the latest block
    per_step: float

    @property
    def steps(self) -> int:
        return (_BLOCKS - 1) * self.block

    @property
    def rise(self) -> float:
        return self.per_step * self.steps


class RollingMinima:
    """Keeps the minimum of each of the last few blocks of 2, 4, 8, ... steps, which one long batch does not raise."""

    def __init__(self) -> None:
        self._levels: list[deque[float]] = []
        self._count = 0

    def add(self, value: float) -> list[Growth]:
        """Add a step's value, and return the growth in the blocks that it completes, shortest blocks first."""
        self._count += 1
        found = []
        for level in itertools.count():
            if level == len(self._levels):
                self._levels.append(deque(maxlen=_BLOCKS))
            minima = self._levels[level]
            minima.append(value)
            if level and len(minima) == _BLOCKS and value > minima[-2] and (growth := _steady(minima, 1 << level)):
                found.append(growth)
            if self._count % (2 << level):
                break
            value = min(minima[-1], minima[-2])
        return found

    def latest_rise(self, block: int) -> float:
        """Return the rise per step between the last two whole blocks of about this length, or 0 without two."""
        level = block.bit_length() - 1
        minima = list(self._levels[level]) if level < len(self._levels) else []
        return (minima[-1] - minima[-2]) / (1 << level) if len(minima) > 1 else 0


def _steady(minima: deque[float], block: int) -> Growth | None:
    rises = sorted(later - earlier for earlier, later in itertools.pairwise(minima))
    is_steady = rises[0] >= _SLOWEST_SHARE * rises[-1] > 0
    return Growth(block, minima[-1], sum(rises) / len(rises) / block) if is_steady else None
