"""The leak finder: steady growth starts a search, which compares two scans of the heap and may end in a warning."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch

from relight.loop.tracker import LoopTracker
from relight.memory.heap import roots
from relight.memory.heap.heap_scan import HeapScan
from relight.memory.leaks.growth import Growth, RollingMinima
from relight.memory.leaks.holders import Holder, grown_most
from relight.torch_utils import compat
from relight.torch_utils.callsite import running_frames

Where = Literal["device", "host", "workers"]

_MIB = 1 << 20
_MIN_RISE = _MIB // 16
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
_WORTH_A_FINAL_WARNING = 32 * _MIB
_EXPLAINED_SHARE = 0.3
_UNBROKEN_SHARE = 0.7
_STEPS_BETWEEN_ROOMS = 64


@dataclass(frozen=True, kw_only=True)
class Leak:
    """Memory that has grown steadily, in bytes, and the variable that holds it if one was found."""

    where: Where
    since: int  # a step
    risen: float
    per_step: float
    room: float  # NaN if unknown
    holder: Holder | None


@dataclass(frozen=True)
class _Search:
    """The first of a search's two scans. The second follows a block of steps later."""

    scan: HeapScan | None
    wide: bool
    step: int
    value: float
    growth: Growth


class LeakFinder:
    """Follows one measure of memory from step to step, and decides when to search the heap and when to warn."""

    def __init__(self, where: Where, loop: LoopTracker, room: Callable[[], float]) -> None:
        self._suspect: Leak | None = None  # the latest search's result, if it may yet become a warning
        self._where, self._loop, self._read_room = where, loop, room
        self._minima = RollingMinima()
        self._value = self._ceiling = math.nan  # The ceiling is the value at which memory runs out.
        self._ceiling_step = -_STEPS_BETWEEN_ROOMS
        self._start: tuple[int, float] | None = None  # the step and the minimum at which the present growth began
        self._search: _Search | None = None
        self._next_search_at = -math.inf  # a value, not a step
        self._searched_out_of_patience = False
        self._recheck: tuple[float, Growth] | None = None  # from which step to search again, even without growth
        self._block = 0
        self._unexplained = 0  # searches that found no variable

    def add(self, step: int, value: float) -> Leak | None:
        """Add a step's value, and return a leak if it is time to warn of one."""
        self._value = value
        growths = self._minima.add(value)
        if self._search:
            return self._conclude(self._search, step) if step >= self._search.step + self._search.growth.block else None
        if not (growths or self._recheck):
            return None
        growth = next((growth for growth in growths if self._is_worth_a_search(growth, step)), None)
        if self._recheck and step >= self._recheck[0]:
            growth, self._recheck = growth or self._recheck[1], None
        if growth:
            wide = self._unexplained in _WIDE_SEARCHES and self._risen() >= _WORTH_A_WIDE_SEARCH
            self._search = _Search(self._scan(wide, None), wide, step, value, growth)
        return None

    def final_check(self, step: int) -> Leak | None:
        """Return the suspect if it has never stopped growing. Call it at the end of the run."""
        suspect = self._suspect
        if suspect is None or suspect.holder is None or (lasted := step - suspect.since) < _PATIENCE_STEPS:
            return None
        leak = self._leak(suspect.per_step, suspect.holder)
        unbroken = leak.risen >= max(_WORTH_A_FINAL_WARNING, _UNBROKEN_SHARE * leak.per_step * lasted)
        still_growing = self._minima.latest_rise(max(self._block, lasted // 8)) >= _EXPLAINED_SHARE * leak.per_step
        may_be_a_cache = suspect.holder.in_dataset and lasted < _PATIENCE_EPOCHS * self._epoch_steps()
        return leak if unbroken and still_growing and not may_be_a_cache else None

    def _is_worth_a_search(self, growth: Growth, step: int) -> bool:
        """Return whether to search now. Also notes where the growth began, and how far it must go for the next."""
        if growth.rise < _MIN_RISE:
            return False
        if step >= self._ceiling_step + _STEPS_BETWEEN_ROOMS:
            self._ceiling, self._ceiling_step = self._value + self._read_room(), step
        room = self._ceiling - self._value
        least, share = _WORTH_A_SEARCH if growth.steps >= _WARM_UP_STEPS else _WORTH_A_SEARCH_AT_ONCE
        if not (growth.rise >= least or growth.rise >= share * room):
            return False
        began, minimum = self._start or (step, math.inf)
        if growth.minimum - minimum < _UNBROKEN_SHARE * growth.per_step * (step - growth.block - began):
            began, minimum = self._start = step - growth.block - growth.steps, growth.minimum - growth.rise
        impatient = self._is_out_of_patience(step - began, self._risen(), growth.per_step, room)
        newly_impatient = impatient and not self._searched_out_of_patience
        if growth.minimum < self._next_search_at and not newly_impatient:
            return False
        self._searched_out_of_patience |= impatient
        self._next_search_at = growth.minimum + min(self._risen(), max(growth.rise, room / 4))
        return True

    def _conclude(self, search: _Search, step: int) -> Leak | None:
        """Take the search's second scan, and return a leak if it is time to warn."""
        self._search, self._block = None, search.growth.block
        per_step, holder = search.growth.per_step, None
        if search.scan and (scan := self._scan(search.wide, search.scan)):
            holder = grown_most(search.scan, scan, step - search.step, _EXPLAINED_SHARE * per_step)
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
            self._recheck = patience_ends + search.growth.steps, search.growth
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
        """Return whether growth has lasted too long or taken too much to be a cache that is filling."""
        steps_to_wait = _PATIENCE_EPOCHS * self._epoch_steps() - steps
        if steps_to_wait > 0 and not steps_to_wait * per_step > room / 2:
            return False
        keeps_graphs = self._suspect and self._suspect.holder and self._suspect.holder.keeps_graphs
        is_much = bool(keeps_graphs) or risen >= _PATIENCE_BYTES
        return risen >= _PATIENCE_SHARE * (risen + room) or (steps >= _PATIENCE_STEPS and is_much)

    def _epoch_steps(self) -> int:
        """Return the loader's length, which an epoch's steps cannot exceed, or 0 if unknown."""
        batch = self._loop.batches.latest
        try:
            return len(batch.loader.iterator() or ()) if batch else 0
        except (TypeError, NotImplementedError):
            return 0

    def _risen(self) -> float:
        return self._value - self._start[1] if self._start else 0

    def _leak(self, per_step: float, holder: Holder | None) -> Leak:
        since, room = max(0, self._start[0]) if self._start else 0, self._read_room()
        return Leak(where=self._where, since=since, risen=self._risen(), per_step=per_step, room=room, holder=holder)

    def _scan(self, wide: bool, earlier: HeapScan | None) -> HeapScan | None:
        if self._where == "workers":
            return None
        device = torch.accelerator.current_accelerator() if self._where == "device" else None
        scan, frames = HeapScan(device.type if device else "cpu", with_ends=True), running_frames()
        with compat.no_torch_function():
            scan.set_apart(self._loop.models.parameters)
            scan.walk(roots.own_scopes(frames))
            scan.walk(roots.library_frames(frames))
            scan.walk(roots.library_modules() if wide else [])
            scan.walk_graphs(earlier)
        scan.close()
        return scan
