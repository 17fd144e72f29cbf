"""Switching checks off by name."""

import os

from relight.util.format import listed

VARIABLE = "RELIGHT_CHECKS_OFF"
# Each check has the name of the cause that it reports.
CHECKS = (
    "divergence",
    "memory-leak",
    "not-in-optimizer",
    "no-gradient",
    "updates-round-away",
    "gradients-never-cleared",
    "learning-rate-zero",
    "no-learning-signal",
    "replicas-drifted",
    "same-randomness-in-workers",
    "same-order-each-epoch",
    "left-in-eval-mode",
)


def is_on(check: str) -> bool:
    if check == "memory-leak" and os.environ.get("RELIGHT_LEAK_FINDER") == "0":
        return False
    return {check, "all"}.isdisjoint(_named())


def unknown_checks() -> str | None:
    """Return a complaint if the variable names something that is no check."""
    unknown = [name for name in _named() if name not in (*CHECKS, "all")]
    return f"{VARIABLE} names {listed(unknown)}. It takes all, or some of: {', '.join(CHECKS)}" if unknown else None


def _named() -> list[str]:
    return os.environ.get(VARIABLE, "").replace(",", " ").split()
