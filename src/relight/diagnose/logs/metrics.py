"""What the logged losses, gradient norms and learning rates show of a run that raised no error."""

import math
import re
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from relight.diagnose.logs.log import Log

_NUMBER = r"""['"]?\s{0,3}[:= ]\s{0,8}['"]?(-?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf))\b(?![/.]\d)"""
_NAMES = {
    "loss": r"(?<![\w/])(?:(?:train(?:ing)?|av[gr]|total)[_/])?(?<!val )(?<!eval )(?<!test )loss",
    "norm": r"grad(?:ient)?[_ ]?norm",
    "rate": r"\b(?:lr|learning[_ ]rate)",
}
_MIN_READINGS = 5  # Fewer may be chance, such as a scaler's first overflows.
_MIN_LOSSES_NOT_FINITE = 3
_YOLO_ROW = r"^\s*\d+/\d+ +[\d.]+g +(?=\S+ +\S+ +\S+ )"  # epoch and memory; the losses follow, without names
_WITH_SPOILED_MEAN = r"(?<=loss: )[\d.]+ \((nan|inf)\)"  # The present value, then the mean over the run.
_CONVERGED = 0.1  # Below this loss, a true norm may well be printed as 0.
_BLOWN_UP = 3  # times the best level of the loss


class Reading(NamedTuple):
    """The figures on one line of progress."""

    line_index: int
    loss: float
    norm: float | None
    rate: float | None
    reinforcement: bool  # its loss may well be zero, or rise


class Trend(NamedTuple):
    """A state in which the figures stay from some line to the end of the log."""

    cause: str
    readings: Sequence[Reading]
    note: str


_STATES: tuple[tuple[str, str, Callable[[Reading], bool]], ...] = (
    ("non-finite", "The gradient norm is not finite", lambda now: not math.isfinite(now.norm or 0)),
    ("non-finite", "The loss is not finite", lambda now: not math.isfinite(now.loss)),
    ("no-learning-signal", "The loss and the gradient norm are 0", lambda now: now.loss == 0 and now.norm == 0),
    ("no-learning-signal", "The gradient norm is 0", lambda now: now.norm == 0 and now.loss > _CONVERGED),
    ("learning-rate-zero", "The learning rate is 0", lambda now: now.rate == 0),
    ("no-learning-signal", "The loss is 0", lambda now: now.loss == 0 and now.norm is None and not now.reinforcement),
)


def lasting_trend(log: Log) -> Trend | None:
    """Return the bad state that the run's figures end in, if any."""
    readings = _readings(log)
    ceiling = _ceiling(readings)
    diverged = ("divergence", "The loss has blown up, and is above its first value", lambda now: now.loss > ceiling)
    for cause, what, holds in (*_STATES, diverged):
        start = next((index + 1 for index in reversed(range(len(readings))) if not holds(readings[index])), 0)
        # A figure that is printed with few digits may only round to 0 towards the end of a run.
        rounded = cause != "non-finite" and start and _fades(readings[start - 1], cause)
        needed = _MIN_READINGS if math.isfinite(readings[-1].loss if readings else 0) else _MIN_LOSSES_NOT_FINITE
        if len(readings) - start >= needed and not rounded:
            return Trend(cause, readings[start:], f"{what} from the first of these lines to the last.")
    return None


def _fades(before: Reading, cause: str) -> bool:
    """Return whether the last figure before the zeros was the least that its digits can show."""
    last = {"learning-rate-zero": before.rate, "no-learning-signal": before.loss}.get(cause)
    return last is not None and last in (1e-2, 1e-3, 1e-4, 1e-5, 1e-6)


def _ceiling(readings: Sequence[Reading]) -> float:
    """Return the level above which a loss that had fallen counts as blown up."""
    losses = [reading.loss for reading in readings]
    if len(losses) < 2 * _MIN_READINGS or min(losses) <= 0 or any(reading.reinforcement for reading in readings):
        return math.inf
    best = min(statistics.median(losses[start : start + 3]) for start in range(len(losses) - 2))
    return max(_BLOWN_UP * best, losses[0], 1)


def _readings(log: Log) -> list[Reading]:
    readings = []
    for index, line in enumerate(log.lines):
        text = re.sub(_YOLO_ROW, "loss ", line.body.lower())
        text = re.sub(_WITH_SPOILED_MEAN, r"\1", text)
        if "loss" in text and index not in log.code:
            loss, norm, rate = (
                float(match[1]) if (match := re.search(name + _NUMBER, text)) else None for name in _NAMES.values()
            )
            if loss is not None and "train_runtime" not in text:
                readings.append(Reading(index, loss, norm, rate, "reward" in text))
    # A progress bar repeats the loss without the other figures.
    return [reading for reading in readings if reading.norm is not None] or readings
