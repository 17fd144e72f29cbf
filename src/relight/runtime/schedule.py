"""When a snapshot is taken, and when one goes to disk. This is where a save is decided."""

import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from relight.record.checkpoint.persist import save_every_s

_SHARE_OF_TIME = 0.005
_MAX_INTERVAL_S = 600.0
_INTERVAL_WITHOUT_A_VOTE = 100


class SlotStatus(Protocol):
    """What the schedule needs to know of the slots."""

    @property
    def has_slots(self) -> bool: ...
    @property
    def usual_cost_s(self) -> float: ...
    @property
    def busy(self) -> bool: ...


class SnapshotDecision(NamedTuple):
    """What all ranks have agreed on for the next boundary."""

    due: bool
    for_disk: bool


class SnapshotSchedule:
    """Decides from counts and times alone: every `every` steps, or else as often as a share of the time allows."""

    def __init__(self, slots: SlotStatus, every: int | None, clock: Callable[[], float] = time.monotonic) -> None:
        self.last_step: int | None = None
        self.repeats = 0  # earlier snapshots of that same step
        self.in_parts = False  # whether every rank has a part in each snapshot
        self.decision: SnapshotDecision | None = None
        self._slots, self._every, self._clock = slots, every, clock
        self._step_before: int | None = None
        self._last_time, self._last_for_disk = 0.0, clock()

    def is_due(self, step: int, batch_index: int) -> bool:
        """Return whether to take a snapshot now.

        Ranks that share no all_reduce cannot agree on a time, so they take one whenever `batch_index` is a multiple of
        100.
        """
        if self.last_step is None or step == self.last_step:
            return self.last_step is None
        if self._every:
            return step // self._every > self.last_step // self._every
        if self.in_parts:
            return self.decision.due if self.decision else batch_index % _INTERVAL_WITHOUT_A_VOTE == 0
        return self.can_afford_one

    @property
    def can_afford_one(self) -> bool:
        waited_s = self._clock() - self._last_time
        if not self._slots.has_slots:
            return waited_s >= save_every_s()
        # The second comes at once: only now has the optimizer its state, and the slots their full size.
        cost_s = self._slots.usual_cost_s if self.last_step else 0
        return waited_s >= min(cost_s / _SHARE_OF_TIME, _MAX_INTERVAL_S) and not self._slots.busy

    @property
    def disk_is_due(self) -> bool:
        return not self._slots.has_slots or self._clock() - self._last_for_disk >= save_every_s()

    def begin_snapshot(self, step: int) -> None:
        self.repeats = self.repeats + 1 if step == self.last_step else 0
        self._step_before, self.last_step, self._last_time = self.last_step, step, self._clock()

    def claim_disk(self, *, in_parts: bool) -> bool:
        """Return whether a rank's writer is to put this snapshot on disk. It uses up the ranks' decision."""
        wanted = (self.decision is None or self.decision.for_disk) if in_parts else self.disk_is_due
        self.in_parts, self.decision = in_parts, self.decision and SnapshotDecision(due=False, for_disk=False)
        if wanted and self.last_step:
            self._last_for_disk = self._clock()
        return wanted and bool(self.last_step)

    def cancel_snapshot(self) -> None:
        self.last_step = self._step_before

    def agree(self, decision: SnapshotDecision) -> None:
        self.decision = decision

    def start_from(self, step: int | None, *, in_parts: bool = False) -> None:
        """Take `step` as saved already. With None the next snapshot is due at once."""
        self.last_step, self.in_parts = step, in_parts
