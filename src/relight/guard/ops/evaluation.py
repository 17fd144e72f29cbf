"""Checking the ops of a model that is called outside a training step, with one wait for the device as it returns."""

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from relight.attribution.violation import Violation
from relight.guard.gate.pending_checks import MAX_PENDING_CHECKS, PendingChecks
from relight.torch_utils import compat
from relight.torch_utils.callsite import outermost_module_call
from relight.torch_utils.tracing import ignore_frames


class EvaluationChecks(threading.local):
    """Traces the outermost call of a module for its return, since a hook would be copied and pickled with the model."""

    def __init__(self, on_violation: Callable[[Violation], object]) -> None:
        self._on_violation = on_violation
        self._pending: PendingChecks | None = None
        self._was_tracing = False

    def pending(self) -> PendingChecks | None:
        """Return the checks that will be read when the present call returns, or None if an op is to be checked now."""
        tracer = sys.gettrace()
        if self._pending is not None:
            if tracer is ignore_frames and len(self._pending) < MAX_PENDING_CHECKS:
                return self._pending
            self._read(is_last=tracer is not ignore_frames)
        elif tracer in (None, ignore_frames) and (frame := outermost_module_call()):  # A debugger comes first.
            self._pending, self._was_tracing = PendingChecks(), tracer is not None
            frame.f_trace, frame.f_trace_lines = self._trace, False
            sys.settrace(ignore_frames)
        return self._pending

    @compat.dynamo_skip
    def _trace(self, _frame: FrameType, event: str, _argument: object) -> Any:
        if event != "return":
            return self._trace
        if not self._was_tracing and sys.gettrace() is ignore_frames:
            sys.settrace(None)
        compat.unobserved(self._read, is_last=True)
        return None

    def _read(self, *, is_last: bool) -> None:
        pending, self._pending = self._pending, None if is_last else self._pending
        if pending and (violation := pending.flush()[0]):
            self._on_violation(violation)
