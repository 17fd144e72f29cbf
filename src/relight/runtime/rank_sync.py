"""What ranks decide together, in the gate's one all_reduce: when to take a snapshot, to write one, and to stop."""

import math
import struct

from relight.guard.gate.consensus import SyncPayload
from relight.health.divergence.detector import Reading
from relight.record.events.writer import EventWriter
from relight.runtime import stragglers
from relight.runtime.divergence import DivergenceWatch
from relight.runtime.schedule import SnapshotDecision, SnapshotSchedule
from relight.runtime.signals import StopRequest
from relight.torch_utils.warn_once import WarnOnce
from relight.util.console import say

_DOUBLE = struct.Struct(">d")
_UNKNOWN = -(1 << 63)


class RankSync(SyncPayload):
    """Adds this rank's stop request, schedule, loss and timings to the gate's all_reduce, and acts on the result."""

    def __init__(
        self, events: EventWriter, schedule: SnapshotSchedule, stop: StopRequest, divergence: DivergenceWatch
    ) -> None:
        self._events, self._schedule, self._stop = events, schedule, stop
        self._divergence = divergence
        self._stragglers = stragglers.StragglerDetector()
        self._warn_once = WarnOnce("Comparing the pace of the ranks")

    def pack(self) -> list[int]:
        timings = [0] * stragglers.SIZE
        with self._warn_once:
            timings = self._stragglers.pack()
        votes = [self._stop.number or 0, not self._schedule.can_afford_one, self._schedule.disk_is_due]
        return [*votes, *map(_as_integer, self._divergence.own_reading()), *timings]

    def unpack(self, highest: list[int]) -> None:
        stop, too_soon, for_disk, loss, gradient, growth, *timings = highest
        self._divergence.agreed = Reading(*map(_as_float, (loss, gradient, growth)))
        self._stop.note_vote(stop or None)
        self._schedule.agree(SnapshotDecision(due=not too_soon, for_disk=bool(for_disk)))
        if (note := self._stragglers.unpack(timings)) and not self._events.rank:
            self._events.noted(note)
            say(f"relight: {note}")


def _as_integer(number: float) -> int:
    """Return an integer that sorts as the number does. NaN, which stands for unknown, comes first."""
    return (
        _UNKNOWN
        if math.isnan(number)
        else int(math.copysign(1, number)) * int.from_bytes(_DOUBLE.pack(abs(number)), "big")
    )


def _as_float(integer: int) -> float:
    return (
        math.nan if integer == _UNKNOWN else math.copysign(_DOUBLE.unpack(abs(integer).to_bytes(8, "big"))[0], integer)
    )
