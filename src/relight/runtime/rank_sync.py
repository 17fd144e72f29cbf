"""What ranks decide together, in the gate's one all_reduce: when to take a snapshot, to write one, and to stop."""

from relight.guard.gate.consensus import SyncPayload
from relight.record.events.writer import EventWriter
from relight.runtime import stragglers
from relight.runtime.schedule import SnapshotDecision, SnapshotSchedule
from relight.runtime.signals import StopRequest
from relight.torch_utils.warn_once import WarnOnce
from relight.util.console import say


class RankSync(SyncPayload):
    """Adds this rank's stop request, its schedule and its timings to the gate's all_reduce, and acts on the result."""

    def __init__(self, events: EventWriter, schedule: SnapshotSchedule, stop: StopRequest) -> None:
        self._events, self._schedule, self._stop = events, schedule, stop
        self._stragglers = stragglers.StragglerDetector()
        self._warn_once = WarnOnce("Comparing the pace of the ranks")

    def pack(self) -> list[int]:
        timings = [0] * stragglers.SIZE
        with self._warn_once:
            timings = self._stragglers.pack()
        return [self._stop.number or 0, not self._schedule.can_afford_one, self._schedule.disk_is_due, *timings]

    def unpack(self, highest: list[int]) -> None:
        stop, too_soon, for_disk, *timings = highest
        self._stop.note_vote(stop or None)
        self._schedule.agree(SnapshotDecision(due=not too_soon, for_disk=bool(for_disk)))
        if (note := self._stragglers.unpack(timings)) and not self._events.rank:
            self._events.noted(note)
            say(f"relight: {note}")
