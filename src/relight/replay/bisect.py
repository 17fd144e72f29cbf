"""Narrowing a failing batch down to the samples that fail by themselves."""

from collections.abc import Callable

_MAX_TRIALS = 32
_SPOT_CHECKS = 3  # If the first, the middle and the last row all fail, the data is not to blame.


def bisect_batch(count: int, fails: Callable[[list[int]], bool]) -> list[int] | None:
    """Return the rows that fail by themselves, of a failing batch with `count` rows.

    Returns None if the failure takes several rows together, or if too many rows fail to single any out.
    """
    if count > _SPOT_CHECKS and all(fails([row] * count) for row in (0, count // 2, count - 1)):
        return None
    trials, found, suspects = 0, [], [list(range(count))]
    while suspects:
        rows = suspects.pop()
        if len(rows) == 1:
            found += rows
            continue
        trials += 2
        halves = [rows[: len(rows) // 2], rows[len(rows) // 2 :]]
        failing = [half for half in halves if trials <= _MAX_TRIALS and fails(filled(half, count))]
        if not failing:
            return None
        suspects += failing
    return sorted(found) if len(found) < count or count == 1 else None


def filled(rows: list[int], count: int) -> list[int]:
    """Return the rows repeated up to the batch's size, which the script may count on."""
    return (rows * count)[:count]
