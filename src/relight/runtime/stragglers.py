"""Finding a rank that is always slow.

All ranks take the same time for a step, since they wait for each other. The slow one is the one that comes late to its
collectives, so each rank notes how long after the last step it reached its first, its last, and the gate.
"""

import statistics
import time
from collections import deque

from relight.torch_utils import dist_compat, distributed

_POINTS = ("first collective", "last collective", "update")
SIZE = 2 * len(_POINTS) + 1
_FIRST_COMPARISON = 10  # and then after twice as many steps each time
_STEPS_COMPARED = 8
_MIN_SHARE_OF_A_STEP = 0.2
_MIN_LAG_US = 10_000


class StragglerDetector:
    """Compares the ranks' timings, through numbers that travel in the gate's all_reduce."""

    def __init__(self) -> None:
        self._spans: deque[tuple[int, int]] = deque(maxlen=_STEPS_COMPARED)
        self._released_ns: int | None = None
        self._votes, self._next_comparison = 0, _FIRST_COMPARISON
        self._suspect: int | None = None
        self._named: set[int] = set()

    def pack(self) -> list[int]:
        """Return this rank's `SIZE` numbers, of which the all_reduce takes the maximum."""
        if self._released_ns is not None:
            self._spans.append((self._released_ns, time.time_ns()))
        if self._votes != self._next_comparison:
            return [0] * SIZE
        begun = [collective.created_ns for collective in dist_compat.recorded_collectives()]
        rows = []
        for start, end in self._spans:
            within = [moment for moment in begun if start < moment < end] or [end]
            rows.append([(moment - start) // 1000 for moment in (within[0], within[-1], end)])
        quartiles = [statistics.quantiles(column, method="inclusive") for column in zip(*rows, strict=True)]
        # Compare a rank's lower quartile with the fastest rank's upper one, so that one slow step is not reported.
        latest = [int(low) * distributed.world_size() + distributed.own_rank() for low, _, _ in quartiles]
        return [*latest, *(-int(high) for _, _, high in quartiles), int(quartiles[-1][1])]

    def unpack(self, highest: list[int]) -> str | None:
        """Return a note for the user, once for each rank that was the slow one in two comparisons in a row."""
        self._released_ns, self._votes = time.time_ns(), self._votes + 1
        if self._votes <= self._next_comparison:
            return None
        self._next_comparison *= 2
        lags = []
        for point, latest, earliest in zip(_POINTS, highest, highest[len(_POINTS) :], strict=False):
            late_us, rank = divmod(latest, distributed.world_size())
            lags.append((late_us + earliest, rank, point))
        greatest, step_us = max(lags)[0], highest[-1]
        lag_us, rank, point = next((lag for lag in lags if lag[0] >= 0.8 * greatest), lags[0])
        before = self._suspect
        self._suspect = rank if lag_us > max(_MIN_LAG_US, _MIN_SHARE_OF_A_STEP * step_us) else None
        if self._suspect is None or before != rank or rank in self._named:
            return None
        self._named.add(rank)
        return (
            f"Rank {rank} is always slow: it reaches each step's {point} {lag_us / 1000:.0f} ms after the quickest "
            f"rank, of {step_us / 1000:.0f} ms a step, and the others wait. Look at its data, loader and device."
        )
