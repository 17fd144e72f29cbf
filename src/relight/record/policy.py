"""What becomes of a step with a bad index or non-finite gradients."""

from typing import Literal

Policy = Literal["stop", "skip", "warn"]
POLICIES: tuple[Policy, ...] = ("stop", "skip", "warn")


def check_policy(policy: Policy | None) -> None:
    """Raise ValueError for an `on_bad_batch` argument that names no policy."""
    if policy is not None and policy not in POLICIES:
        raise ValueError(f'on_bad_batch must be "stop", "skip" or "warn", not {policy!r}')
