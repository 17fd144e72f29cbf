"""The checks. A new one needs a row here, a cause of its name, and that name in `record/switches.py`."""

from relight.health.checks.base import Check
from relight.health.checks.eval_mode import LeftInEvalMode
from relight.health.checks.gradients import NeverCleared, NoGradient, NoSignal, NotInOptimizer
from relight.health.checks.randomness import SameOrder, SameRandomness
from relight.health.checks.replicas import ReplicasDrifted
from relight.health.checks.updates import RateIsZero, UpdatesRoundAway

CHECKS: tuple[type[Check], ...] = (
    NotInOptimizer,
    NoGradient,
    NeverCleared,
    NoSignal,
    RateIsZero,
    UpdatesRoundAway,
    ReplicasDrifted,
    SameRandomness,
    SameOrder,
    LeftInEvalMode,
)
