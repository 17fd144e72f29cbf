"""Limiting how many steps may be skipped."""

from relight.incidents.incident import Incident

_MAX_FROM_THE_START = 10
_MAX_IN_A_ROW = 25
_STEPS_BEFORE_MAJORITY_COUNTS = 100


class SkipBudget:
    """Counts skipped steps, and refuses more where skipping would hide a run that is broken."""

    def __init__(self) -> None:
        self.count = 0
        self.skipping = False  # the present round, for all of its optimizers
        self.last: Incident | None = None
        self._in_a_row = 0

    def begin_round(self) -> None:
        if not self.skipping:
            self._in_a_row = 0
        self.skipping = False

    def refusal(self, step: int) -> str | None:
        """Return why the step after `step` steps may not be skipped, or None if it may."""
        in_a_row, skipped, steps = self._in_a_row + 1, self.count + 1, step + 1
        if in_a_row >= _MAX_FROM_THE_START and skipped >= steps:
            return f"All {in_a_row} steps so far were bad"
        if in_a_row >= _MAX_IN_A_ROW:
            return f"{in_a_row} steps in a row were bad"
        if steps >= _STEPS_BEFORE_MAJORITY_COUNTS and 2 * skipped > steps:
            return f"{skipped} of {steps} steps were bad"
        return None

    def skip(self, incident: Incident) -> None:
        self.count += 1
        self._in_a_row += 1
        self.skipping, self.last = True, incident

    def resume(self, count: int) -> None:
        self.count = count
