"""The leak finder: steady growth leads to two censuses, and those to a warning, at once or when it matters."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch

from relight.guard import torch_private
from relight.guard.loop import Loop
from relight.memory import roots
from relight.memory.census import Census
from relight.memory.growth import Floors, Growth
from relight.memory.holders import Holder, grown_most

Where = Literal["device", "host", "workers"]

_MIB = 1 << 20
_LEAST_RISE = _MIB // 16
# Growth is worth a search from so many bytes, or such a share of the room, on. Warm-up mostly lasts only a few steps.
_WORTH_A_SEARCH = (8 * _MIB, 0.02)
_WORTH_A_SEARCH_AT_ONCE = (128 * _MIB, 0.04)
_WARM_UP_STEPS = 24
# The libraries' globals take ten times as long, so they are searched only after a failure, and at most twice.
_WORTH_A_WIDE_SEARCH = 64 * _MIB
_WIDE_SEARCHES = (1, 2)
# A cache or a replay buffer grows on purpose for a while, so what holds no graph gets this long to stop.
_PATIENCE_STEPS = 150
_PATIENCE_BYTES = 256 * _MIB
_PATIENCE_SHARE = 0.2
_PATIENCE_EPOCHS = 1.25
_WORTH_A_LAST_WORD = 32 * _MIB
_EXPLAINED_SHARE = 0.3
_UNBROKEN_SHARE = 0.7
_STEPS_BETWEEN_ROOMS = 64


@dataclass(frozen=True, kw_only=True)
class Leak:
    where: Where
    since: int
    risen: float
    per_step: float
    room: float  # NaN if unknown
    holder: Holder | None


@dataclass(frozen=True)
class _Search:
    census: Census | None
    wide: bool
    step: int
    value: float
    growth: Growth


class LeakFinder:
    """For one measure of memory."""

    def __init__(self, where: Where, loop: Loop, room: Callable[[], float]) -> None:
        self._suspect: Leak | None = None
        self._where, self._loop, self._read_room = where, loop, room
        self._floors = Floors()
        self._value = self._ceiling = math.nan
        self._ceiling_step = -_STEPS_BETWEEN_ROOMS
        self._start: tuple[int, float] | None = None  # the step and the floor at which the present growth began
        self._search: _Search | None = None
        self._next_search_at = -math.inf
        self._searched_out_of_patience = False
        self._second_look: tuple[float, Growth] | None = None
        self._block = 0
        self._unexplained = 0  # searches

    def add(self, step: int, value: float) -> Leak | None:
        """A leak, when it is time to speak of one."""
        self._value = value
        growths = self._floors.add(value)
        if self._search:
            return self._conclude(self._search, step) if step >= self._search.step + self._search.growth.block else None
        if not (growths or self._second_look):
            return None
        growth = next(
            (each for each in growths if each.rise >= _LEAST_RISE and self._is_worth_a_search(each, step)), None
        )
        if self._second_look and step >= self._second_look[0]:
            growth, self._second_look = growth or self._second_look[1], None
        if growth:
            wide = self._unexplained in _WIDE_SEARCHES and self._risen() >= _WORTH_A_WIDE_SEARCH
            self._search = _Search(self._census(wide, None), wide, step, value, growth)
        return None

    def last_word(self, step: int) -> Leak | None:
        """At the end of the run: a suspect that never stopped growing."""
        suspect = self._suspect
        if suspect is None or suspect.holder is None or step - suspect.since < _PATIENCE_STEPS:
            return None
        leak = self._leak(suspect.per_step, suspect.holder)
        unbroken = leak.risen >= max(_WORTH_A_LAST_WORD, _UNBROKEN_SHARE * leak.per_step * (step - suspect.since))
        still_growing = (
            self._floors.latest_rise(max(self._block, (step - suspect.since) // 8)) >= _EXPLAINED_SHARE * leak.per_step
        )
        may_be_a_cache = suspect.holder.in_dataset and step - suspect.since < _PATIENCE_EPOCHS * self._epoch_steps()
        return leak if unbroken and still_growing and not may_be_a_cache else None

    def _is_worth_a_search(self, growth: Growth, step: int) -> bool:
        if step >= self._ceiling_step + _STEPS_BETWEEN_ROOMS:
            self._ceiling, self._ceiling_step = self._value + self._read_room(), step
        room = self._ceiling - self._value
        least, share = _WORTH_A_SEARCH if growth.steps >= _WARM_UP_STEPS else _WORTH_A_SEARCH_AT_ONCE
        if not (growth.rise >= least or growth.rise >= share * room):
            return False
        began, floor = self._start or (step, math.inf)
        if growth.floor - floor < _UNBROKEN_SHARE * growth.per_step * (step - growth.block - began):
            began, floor = self._start = step - growth.block - growth.steps, growth.floor - growth.rise
        impatient = self._is_out_of_patience(step - began, self._risen(), growth.per_step, room)
        newly_impatient = impatient and not self._searched_out_of_patience
        if growth.floor < self._next_search_at and not newly_impatient:
            return False
        self._searched_out_of_patience |= impatient
        self._next_search_at = growth.floor + min(self._risen(), max(growth.rise, room / 4))
        return True

    def _conclude(self, search: _Search, step: int) -> Leak | None:
        self._search, self._block = None, search.growth.block
        per_step, holder = search.growth.per_step, None
        if search.census and (census := self._census(search.wide, search.census)):
            holder = grown_most(search.census, census, step - search.step, _EXPLAINED_SHARE * per_step)
        explains = holder is not None and holder.per_step >= _EXPLAINED_SHARE * per_step
        # A graph's small blocks pin far more of the host's heap than they take.
        if holder and not explains and not holder.keeps_graphs:
            holder = None
        if holder and explains:
            per_step = min(per_step, holder.per_step)
        elif holder and self._start:
            per_step = max(holder.per_step, self._risen() / (step - self._start[0]))
        leak = self._leak(per_step, holder)
        self._suspect = None
        if holder is None:
            self._unexplained += search.wide or not self._unexplained
            return leak if self._is_unexplained_danger(leak, search, step) else None
        if not holder.accumulates or (holder.still_to_come is not None and not holder.still_to_come > leak.room):
            return None
        self._suspect = leak
        if explains and holder.saves_tensors:
            return leak
        patience_ends = leak.since + max(_PATIENCE_STEPS, _PATIENCE_EPOCHS * self._epoch_steps()) + _WARM_UP_STEPS
        if holder.keeps_graphs and step < patience_ends:  # Nobody keeps those on purpose, however little they take.
            self._second_look = patience_ends + search.growth.steps, search.growth
        lasted = min(step - leak.since, holder.bytes / holder.per_step)
        return leak if self._is_out_of_patience(lasted, leak.risen, leak.per_step, leak.room) else None

    def _is_unexplained_danger(self, leak: Leak, search: _Search, step: int) -> bool:
        if self._value - search.value < _EXPLAINED_SHARE * leak.per_step * (step - search.step):
            return False
        # The host's allocator and its libraries keep caches of their own, so there only real danger counts.
        if self._where != "device" and not leak.risen >= _PATIENCE_SHARE * (leak.risen + leak.room):
            return False
        lasted = step - leak.since
        return lasted >= _WARM_UP_STEPS and self._is_out_of_patience(lasted, leak.risen, leak.per_step, leak.room)

    def _is_out_of_patience(self, steps: float, risen: float, per_step: float, room: float) -> bool:
        steps_to_wait = _PATIENCE_EPOCHS * self._epoch_steps() - steps
        if steps_to_wait > 0 and not steps_to_wait * per_step > room / 2:
            return False
        keeps_graphs = self._suspect and self._suspect.holder and self._suspect.holder.keeps_graphs
        is_much = bool(keeps_graphs) or risen >= _PATIENCE_BYTES
        return risen >= _PATIENCE_SHARE * (risen + room) or (steps >= _PATIENCE_STEPS and is_much)

    def _epoch_steps(self) -> int:
        """At most; 0 if unknown."""
        batch = self._loop.batches.latest
        try:
            return len(batch.stream.iterator() or ()) if batch else 0
        except (TypeError, NotImplementedError):
            return 0

    def _risen(self) -> float:
        return self._value - self._start[1] if self._start else 0

    def _leak(self, per_step: float, holder: Holder | None) -> Leak:
        since = max(0, self._start[0]) if self._start else 0
        return Leak(
            where=self._where,
            since=since,
            risen=self._risen(),
            per_step=per_step,
            room=self._read_room(),
            holder=holder,
        )

    def _census(self, wide: bool, earlier: Census | None) -> Census | None:
        if self._where == "workers":
            return None
        device = torch.accelerator.current_accelerator() if self._where == "device" else None
        census, frames = Census(device.type if device else "cpu", with_ends=True), roots.running_frames()
        with torch_private.no_torch_function():
            census.set_apart(self._loop.models.parameters)
            census.walk(roots.own_scopes(frames))
            census.walk(roots.library_frames(frames))
            census.walk(roots.library_modules() if wide else [])
            census.walk_graphs(earlier)
        census.close()
        return census
