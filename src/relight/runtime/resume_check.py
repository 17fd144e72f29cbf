"""Comparing the steps that a resume repeats with their record."""

import math
from contextlib import suppress

from relight.loop.listener import LoopListener
from relight.record.events.writer import EventWriter
from relight.record.metrics import StepRow, read_steps
from relight.util.console import say
from relight.util.errors import RecordError
from relight.util.format import counted, listed

_NOISE_ON_CPU = 1e-5  # relative: sums that are split over threads
_NOISE_ON_DEVICE = 1e-3  # atomic additions, in half precision too


class ResumeCheck(LoopListener):
    """A snapshot is older than the failure, so a resume takes some steps again. Says once whether they are the same."""

    def __init__(self, events: EventWriter) -> None:
        self.suspects: list[str] = []  # what could not be saved or put back
        self._events = events
        self._expected: dict[int, StepRow] | None = None
        self._compared, self._is_close, self._is_on = 0, False, False

    def read_record(self, step: int) -> None:
        """Keep the rows after `step`. The first step from now on overwrites them."""
        self._expected = {}
        with suppress(RecordError):
            rows = read_steps(self._events.folder, self._events.rank)
            self._expected = {int(row.step): row for row in rows if row.step > step and row.steps == 1}

    def on_resume(self, step: int) -> None:
        if self._expected is None:
            self.read_record(step)
        self._compared, self._is_close, self._is_on = 0, False, True

    def compare(self, row: StepRow) -> None:
        if not self._is_on or self._expected is None:
            return
        if (before := self._expected.pop(int(row.step), None)) and math.isfinite(before.loss + row.loss):
            if difference := _difference(row, before):
                hint = f" It may be because of what was not saved: {listed(self.suspects)}." if self.suspects else ""
                self._conclude("different", f"this resume is not exact: in step {row.step:.0f}, {difference}.{hint}")
                return
            self._compared, self._is_close = self._compared + 1, self._is_close or row.loss != before.loss
        if not self._expected:
            self.finish()

    def finish(self) -> None:
        if self._is_on and self._compared:
            steps = f"{counted(self._compared, 'repeated step')} had the same samples, learning rate and"
            loss = "nearly the same loss, as kernels that are not deterministic give" if self._is_close else "loss"
            self._conclude("close" if self._is_close else "same", f"the resume is checked: {steps} {loss}.")
        self._expected, self._is_on = None, False

    def _conclude(self, check: str, message: str) -> None:
        self._expected, self._is_on = None, False
        self._events.checked(check)
        if not self._events.rank or check == "different":
            say(f"relight: {message}")


def _difference(row: StepRow, before: StepRow) -> str | None:
    if math.isfinite(before.samples) and row.samples != before.samples:
        return "the samples differ from those on record"
    if math.isfinite(before.learning_rate) and row.learning_rate != before.learning_rate:
        return f"the learning rate is {row.learning_rate:.6g}, and was {before.learning_rate:.6g}"
    if not math.isclose(row.loss, before.loss, rel_tol=_NOISE_ON_DEVICE if row.device_allocated > 0 else _NOISE_ON_CPU):
        return f"the loss is {row.loss:.6g}, and was {before.loss:.6g}"
    return None
