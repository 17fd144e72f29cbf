"""What becomes of a step with a bad index or non-finite gradients, and of a run whose loss diverges."""

from typing import Literal

Policy = Literal["stop", "skip", "warn"]
POLICIES: tuple[Policy, ...] = ("stop", "skip", "warn")
DivergencePolicy = Literal["warn", "stop", "rollback"]
DIVERGENCE_POLICIES: tuple[DivergencePolicy, ...] = ("warn", "stop", "rollback")


def check_policy(policy: Policy | None) -> None:
    """Raise ValueError for an `on_bad_batch` argument that names no policy."""
    if policy is not None and policy not in POLICIES:
        raise ValueError(f'on_bad_batch must be "stop", "skip" or "warn", not {policy!r}')


def check_divergence_policy(policy: DivergencePolicy | None) -> None:
    """Raise ValueError for an `on_divergence` argument that names no policy."""
    if policy is not None and policy not in DIVERGENCE_POLICIES:
        raise ValueError(f'on_divergence must be "warn", "stop" or "rollback", not {policy!r}')
