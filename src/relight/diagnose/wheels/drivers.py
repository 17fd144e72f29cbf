"""Which NVIDIA driver a CUDA version needs, and the last driver for an old GPU."""

from functools import cache

from relight.diagnose.wheels.tables import Numbers, dotted, numbers, rows


@cache
def oldest_driver(cuda: Numbers, system: str | None) -> str | None:
    """Return the oldest driver that runs machine code built with `cuda`. From CUDA 11, any of the same major does."""
    row = _row(cuda)
    return (row[f"minor_compat_{_column(system)}"] or row[f"min_{_column(system)}"]) if row else None


def toolkit_driver(cuda: Numbers, system: str | None) -> str | None:
    """Return the driver that shipped with `cuda`, which its PTX needs."""
    row = _row(cuda)
    return (row[f"min_{_column(system)}"] or row[f"minor_compat_{_column(system)}"]) if row else None


@cache
def last_branch(capabilities: tuple[Numbers, ...]) -> int | None:
    """Return the last driver branch that serves all these GPUs, or None while new drivers still do."""
    names = set(map(dotted, capabilities))
    ended = [row for row in rows("last-drivers") if names.intersection(row["capabilities"].split())]
    return min((int(row["last_branch"]) for row in ended), default=None)


def _row(cuda: Numbers) -> dict[str, str] | None:
    """Return the row for `cuda`, or else for the release before it in the same major."""
    same_major = [row for row in rows("cuda-drivers") if cuda[:1] <= numbers(row["cuda"]) <= cuda[:2]]
    return same_major[-1] if same_major else None


def _column(system: str | None) -> str:
    return "windows" if system == "windows" else "linux"
