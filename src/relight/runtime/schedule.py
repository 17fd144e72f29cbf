"""When a snapshot is taken, and when one goes to disk. This is where a save is decided."""

import itertools
import json
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from relight.record.checkpoint.persist import save_every_s

_SHARE_OF_TIME = 0.005
_MAX_INTERVAL_S = 600.0
_MIN_INTERVAL_S = 1e-6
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


class _Plan(NamedTuple):
    """What ranks without a vote have agreed on at a snapshot."""

    for_disk: bool  # of that one
    next_step: int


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
        self._interval_s = 0.0  # between the last two snapshots
        self._plans = itertools.count()
        self._plan: _Plan | None = None

    def is_due(self, step: int, batch_index: int) -> bool:
        """Return whether to take a snapshot now.

        Ranks that share no all_reduce cannot vote on a time. Unless they have a `plan`, they take one whenever
        `batch_index` is a multiple of 100.
        """
        if self.last_step is None or step == self.last_step:
            return self.last_step is None
        if self._every:
            return step // self._every > self.last_step // self._every
        if self.in_parts and self.decision:
            return self.decision.due
        if self.in_parts:
            return step >= self._plan.next_step if self._plan else batch_index % _INTERVAL_WITHOUT_A_VOTE == 0
        return self.can_afford_one

    @property
    def can_afford_one(self) -> bool:
        return self._clock() - self._last_time >= self._wait_s and not (self._slots.has_slots and self._slots.busy)

    @property
    def _wait_s(self) -> float:
        if not self._slots.has_slots:
            return save_every_s()
        # The second comes at once: only now has the optimizer its state, and the slots their full size.
        cost_s = self._slots.usual_cost_s if self.last_step else 0
        return min(cost_s / _SHARE_OF_TIME, _MAX_INTERVAL_S)

    @property
    def disk_is_due(self) -> bool:
        return not self._slots.has_slots or self._clock() - self._last_for_disk >= save_every_s()

    def begin_snapshot(self, step: int) -> None:
        self.repeats = self.repeats + 1 if step == self.last_step else 0
        self._interval_s, self._plan = self._clock() - self._last_time, None
        self._step_before, self.last_step, self._last_time = self.last_step, step, self._clock()

    def plan(self, agree: Callable[[str, str], str]) -> None:
        """Without a vote, fix the step of the next snapshot. `agree` returns the first rank's proposal on a topic."""
        if self.decision is None:
            step = self.last_step or 0
            steps_per_s = (step - (self._step_before or 0)) / max(self._interval_s, _MIN_INTERVAL_S)
            # The steps may yet become slower, so the run at most doubles its length until then.
            proposal = _Plan(self.disk_is_due, step + max(1, min(step, int(self._wait_s * steps_per_s))))
            self._plan = _Plan(*json.loads(agree(f"snapshot/{next(self._plans)}", json.dumps(proposal))))

    def claim_disk(self, *, in_parts: bool) -> bool:
        """Return whether a rank's writer is to put this snapshot on disk. It uses up the ranks' decision."""
        agreed = self.decision or self._plan
        wanted = (agreed is None or agreed.for_disk) if in_parts else self.disk_is_due
        self.in_parts, self.decision = in_parts, self.decision and SnapshotDecision(due=False, for_disk=False)
        if wanted and self.last_step:
            self._last_for_disk = self._clock()
        return wanted and bool(self.last_step)

    def cancel_snapshot(self) -> None:
        self.last_step = self._step_before

    def agree(self, decision: SnapshotDecision) -> None:
        self.decision = decision

    def start_from(self, step: int | None, *, in_parts: bool = False, is_planned: bool = False) -> None:
        """Take `step` as saved already. With None the next snapshot is due at once."""
        self.last_step, self.in_parts = step, in_parts
        self._plan = _Plan(for_disk=True, next_step=(step or 0) + 1) if is_planned else None
