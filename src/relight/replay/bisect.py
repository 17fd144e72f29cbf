"""Narrowing a failing batch down to the samples that fail by themselves."""

from collections.abc import Callable

_MAX_TRIALS = 32


def bisect_batch(count: int, fails: Callable[[list[int]], bool]) -> list[int] | None:
    """Return the rows that fail by themselves, of a failing batch with `count` rows.

    Returns None if the failure takes several rows together, or if too many rows fail to single any out.
    """
    trials, found, suspects = 0, [], [list(range(count))]
    while suspects:
        rows = suspects.pop()
        if len(rows) == 1:
            found += rows
            continue
        trials += 2
        halves = [rows[: len(rows) // 2], rows[len(rows) // 2 :]]
        # Each half is repeated up to the batch's size, which the script may count on.
        failing = [half for half in halves if trials <= _MAX_TRIALS and fails((half * count)[:count])]
        if not failing:
            return None
        suspects += failing
    return sorted(found) if len(found) < count or count == 1 else None
