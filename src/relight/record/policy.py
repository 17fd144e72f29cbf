"""What becomes of a step with a bad index or non-finite gradients."""

from typing import Literal

Policy = Literal["stop", "skip"]
POLICIES: tuple[Policy, ...] = ("stop", "skip")


def check_policy(policy: Policy | None) -> None:
    """Raise ValueError for an `on_bad_batch` argument that names no policy."""
    if policy is not None and policy not in POLICIES:
        raise ValueError(f'on_bad_batch must be "stop" or "skip", not {policy!r}')
