"""Deciding from a run's losses whether it has diverged. This is a pure decision from plain numbers."""

import enum
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from relight.health.divergence.early_signs import STEPS_PER_LEVEL, USUAL_STEPS, EarlySigns

_MIN_UNTRAINED = 0.1  # A loss may well begin at 0, as a distance from the first weights does.
_BLOWN_UP, _EXPLODED = 4, 1000  # times the untrained loss
_WEIGHTS_GREW, _WEIGHTS_JUMPED = 1.25, 1.5  # times their norm before the rise
_JUMP_STEPS = 10
_WINDOW_STEPS = 15  # A loss stays up if its median hardly falls from one window to the next.
_RECOVERY_STEPS = 100  # A loss that falls fast enough to be back within these is waited for.
_MAX_RISE_STEPS, _MAX_HIGH_RISE_STEPS = 100, 500


class Reading(NamedTuple):
    """What is known of a step. NaN stands for unknown."""

    loss: float
    gradient: float = math.nan  # the size of all
    growth: float = math.nan  # of the weights' norm since the loss was last usual; needed only for a blown-up loss


class Change(enum.Enum):
    """What a step has shown."""

    DIVERGES = enum.auto()
    SETTLES = enum.auto()  # The rise is over: the loss has come back, or its new level is the usual one.


@dataclass(kw_only=True)
class Rise:
    """The steps since the loss was last usual."""

    step: int  # the first with an unusual loss
    good_step: int  # the last whose weights came before any sign of it
    usual: float
    first: Reading
    losses: list[float] = field(default_factory=list)  # those after the first; only the latest if it has diverged
    peak: float = 0.0  # of those. The first may be that of one odd batch, and says nothing of the weights.
    growth: float = 0.0
    has_diverged: bool = False


class DivergenceDetector:
    """Takes a loss for diverged if updates have driven it far above that of the untrained model, and it stays up.

    A new fold, a warm restart or new labels bring it back to about where it began, and a new task moves it in one jump
    that the weights have no part in. A GAN's loss, or any other that is no measure of progress, counts
    only if it explodes.
    """

    def __init__(self, is_no_measure: Callable[[], bool] = lambda: False) -> None:
        self.rise: Rise | None = None
        self.level = math.inf  # up to which a loss is usual
        self.untrained = math.inf  # the first loss, which stands for that of the untrained model
        self._is_no_measure = is_no_measure
        self._usual: deque[float] = deque(maxlen=USUAL_STEPS)
        self._count, self._signs = 0, EarlySigns()
        self._is_erratic = self._has_been_negative = False

    @property
    def good_step(self) -> int | None:
        """The step whose snapshot, or an earlier one, is to be held. None while there is no sign of a rise."""
        return self.rise.good_step if self.rise else self._signs.good_step

    @property
    def has_diverged(self) -> bool:
        return self.rise is not None and self.rise.has_diverged

    def is_blown_up(self, loss: float) -> bool:
        return loss > _BLOWN_UP * self.untrained

    @property
    def has_harmed_weights(self) -> bool:
        """Whether the present rise is a divergence, unless the loss comes back."""
        rise = self.rise
        if rise is None or rise.has_diverged:
            return rise is not None
        if not self.is_blown_up(rise.peak) or self._is_new_task(rise):
            return False
        return rise.peak > _EXPLODED * self.untrained or (rise.growth > _WEIGHTS_GREW and self._measures_progress())

    @property
    def has_exploded_at_once(self) -> bool:
        """Whether the rise's only step so far was huge. If the next overflows, it was no odd batch that passes."""
        return self.rise is not None and not self.rise.losses and self.rise.first.loss > _EXPLODED * self.untrained

    def add(self, step: int, reading: Reading, learning_rate: float = math.nan) -> Change | None:
        loss = reading.loss
        if math.isnan(loss):
            return None
        if self.rise:
            return self._follow(self.rise, reading)
        self._signs.add(step, learning_rate, reading.gradient)
        if loss > self.level:
            announced = self._signs.good_step
            good_step = step - 1 if announced is None else min(announced, step - 1)
            self.rise = Rise(step=step, good_step=good_step, usual=median(self._usual), first=reading)
        elif math.isfinite(loss):
            self._add_usual(loss)
        return None

    def conclude(self) -> bool:
        """Return whether the present rise newly counts as a divergence, given that no more steps will come."""
        rise = self.rise
        if rise is None or rise.has_diverged or not self.has_harmed_weights or rise.losses[-1] <= self.level:
            return False
        rise.has_diverged = True
        return True

    def resume_diverged(self, good_step: int, level: float) -> None:
        """Take up a divergence that an earlier process has found."""
        self.rise = Rise(step=good_step + 1, good_step=good_step, usual=level, first=Reading(math.inf))
        self.rise.has_diverged, self.level = True, level

    def forget_rise(self) -> Change:
        """End a divergence, with the signs that came before it. They say nothing of the next one."""
        self._signs.forget()
        if not self._usual:  # The level is an earlier process's. The coming losses set a new one.
            self.level = math.inf
        return self._settle()

    def _add_usual(self, loss: float) -> None:
        if not self._count:
            self.untrained = max(abs(loss), _MIN_UNTRAINED)
        self._usual.append(loss)
        self._count += 1
        if self._count < STEPS_PER_LEVEL or not self._count % STEPS_PER_LEVEL:
            losses = sorted(self._usual)
            low, high = losses[len(losses) // 10], losses[len(losses) * 9 // 10]
            self._has_been_negative |= losses[0] < 0
            usual = max(high, -low) if self._count >= STEPS_PER_LEVEL else math.inf  # A few say little of the noise.
            self.level = min(2 * usual + self.untrained / 20, _BLOWN_UP * self.untrained)

    def _follow(self, rise: Rise, reading: Reading) -> Change | None:
        losses = rise.losses
        losses.append(reading.loss)
        rise.peak, rise.growth = max(rise.peak, reading.loss), max(rise.growth, reading.growth)
        if rise.has_diverged:
            del losses[:-_WINDOW_STEPS]
            return self.forget_rise() if len(losses) == _WINDOW_STEPS and median(losses) <= self.level else None
        if sum(loss <= self.level for loss in losses[-_JUMP_STEPS:]) > min(len(losses), _JUMP_STEPS) / 2:
            is_early = len(self._usual) < STEPS_PER_LEVEL
            self._is_erratic |= is_early and self.is_blown_up(max(rise.first.loss, rise.peak))
            return self._settle()
        if self.has_harmed_weights and (self._runs_away(rise) or self._stays_up(losses)):
            rise.has_diverged = True
            return Change.DIVERGES
        is_high = median(losses[-_JUMP_STEPS:]) > 2 * self.untrained
        is_over = len(losses) >= (_MAX_HIGH_RISE_STEPS if is_high else _MAX_RISE_STEPS) and not self.has_harmed_weights
        if is_over or (len(losses) == _JUMP_STEPS and self._is_new_task(rise)):
            return self._accept(rise)
        return None

    def _is_new_task(self, rise: Rise) -> bool:
        """Return whether the loss has jumped to a new level while the weights were as before."""
        first, following = rise.first.loss, rise.losses[:_JUMP_STEPS]
        is_jump = self.is_blown_up(first) and not rise.first.growth > _WEIGHTS_JUMPED
        return is_jump and following[0] > first / 10 and max(following) < 3 * first

    def _measures_progress(self) -> bool:
        return not (self._has_been_negative or self._is_erratic or self._is_no_measure())

    def _runs_away(self, rise: Rise) -> bool:
        *earlier, before, last = rise.first.loss, *rise.losses[-4:]
        is_growing = bool(earlier) and last > before and last > 10 * earlier[min(1, len(earlier) - 1)]
        return last == math.inf or (is_growing and last > _EXPLODED * self.untrained)

    def _stays_up(self, losses: list[float]) -> bool:
        if len(losses) < 2 * _WINDOW_STEPS:
            return False
        before, now = median(losses[-2 * _WINDOW_STEPS : -_WINDOW_STEPS]), median(losses[-_WINDOW_STEPS:])
        fall = now / before if 0 < now < before else 1
        limit = self.level if self._measures_progress() else _BLOWN_UP * self.untrained
        return bool(now * fall ** (_RECOVERY_STEPS / _WINDOW_STEPS) > limit)

    def _accept(self, rise: Rise) -> Change:
        """Take the rise's level for the usual one."""
        latest = [loss for loss in rise.losses[-_JUMP_STEPS:] if math.isfinite(loss)]
        untrained, self._count = max([self.untrained, *latest]), 0
        self._usual.clear()
        for loss in (untrained, *latest):
            self._add_usual(loss)
        return self._settle()

    def _settle(self) -> Change:
        self.rise = None
        return Change.SETTLES
