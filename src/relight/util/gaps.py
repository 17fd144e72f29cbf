"""Passing on what relight does not cover in this process, from wherever that is found to the run's record."""

from collections.abc import Callable
from contextlib import ExitStack

Recorder = Callable[[str, str], None]
_recorders: list[Recorder] = []


def record_gaps(undo: ExitStack, recorder: Recorder) -> None:
    """Send each gap to `recorder`, until `undo` is closed."""
    _recorders.append(recorder)
    undo.callback(_recorders.remove, recorder)


def note_gap(what: str, why: str) -> None:
    """Record that something is not covered, for the report's `protection`. The caller tells the user."""
    for recorder in _recorders:
        recorder(what, why.rstrip("."))
