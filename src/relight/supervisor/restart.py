"""Deciding whether a failed `Run` script is started again."""

import re
from dataclasses import dataclass
from typing import Literal

from relight.incidents.causes.catalogue import cause_named
from relight.incidents.incident import Incident
from relight.util.format import counted

DEFAULT_MAX_RESTARTS = 3
# The names of exception classes that tell of the machine or the network, and not of a bug.
_TRANSIENT_ERROR_TYPES = r"(OS|Timeout|Connection\w*|BrokenPipe|EOF|Accelerator|Dist(Backend|Network|Store))Error"


@dataclass(frozen=True, kw_only=True)
class Fault:
    """The facts about a failed attempt that the decision rests on."""

    incident: Incident
    crashed: bool  # it ended in a signal such as SIGSEGV or SIGABRT
    under_way: bool  # False while the script was still starting
    batch: int | None  # the number of the batch that was being trained on
    saved_step: int  # where a restart would begin

    @property
    def may_be_the_data(self) -> bool:
        """Whether the batch may have caused it, in a way that the guard did not see."""
        return self.crashed or cause_named(self.incident.cause).unlocated

    @property
    def is_transient(self) -> bool:
        """Whether another attempt may get past it."""
        incident = self.incident
        if self.may_be_the_data or cause_named(incident.cause).retryable:
            return True
        is_transient_type = re.fullmatch(_TRANSIENT_ERROR_TYPES, incident.error_type or "") is not None
        return incident.cause == "exception" and (is_transient_type or incident.worker_died or incident.device_error)


@dataclass(frozen=True)
class Decision:
    """What to do after a fault. `drop` restarts without the batch that has failed twice."""

    action: Literal["restart", "drop", "stop"]
    why: str | None = None


class RestartPolicy:
    """Restarts after a transient fault, until one repeats or `max_restarts` in a row have brought no progress."""

    def __init__(self, max_restarts: int) -> None:
        self._max_restarts = max_restarts
        self._without_progress = 0
        self._furthest_saved = -1
        self._seen: set[tuple[object, ...]] = set()
        self._dropped: set[int] = set()

    @property
    def has_restarts_left(self) -> bool:
        """Whether a transient fault at a new step is sure of a restart."""
        return self._without_progress < self._max_restarts

    def decide(self, fault: Fault, *, skipping: bool) -> Decision:
        """Return what to do after this fault. `skipping` says that the user allows bad batches to be left out."""
        if not fault.is_transient or not self._max_restarts:
            return Decision("stop")
        if fault.saved_step > self._furthest_saved:
            self._furthest_saved, self._without_progress = fault.saved_step, 0
        # An abort on freeing a tensor can take the place of the device error that caused it.
        kind = "data" if fault.may_be_the_data else fault.incident.cause
        rows = fault.incident.size if cause_named(kind).out_of_memory else None  # `run.backward` will halve them.
        signature = (kind, rows, fault.incident.rank, fault.incident.step, fault.batch)
        repeated = fault.under_way and signature in self._seen
        self._seen.add(signature)
        can_drop = skipping and fault.may_be_the_data and fault.batch not in (None, *self._dropped)
        if repeated and not can_drop:
            return Decision("stop", "the same fault came back at the same step")
        if self._without_progress >= self._max_restarts:
            return Decision("stop", f"{counted(self._max_restarts, 'restart')} brought no progress")
        self._without_progress += 1
        if repeated and fault.batch is not None:
            self._dropped.add(fault.batch)
            return Decision("drop")
        return Decision("restart")
