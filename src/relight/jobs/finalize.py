"""Waits for the end of a cancelled job, and records the end of a start that could not record its own."""

import time
from collections.abc import Callable, Iterator

from relight.incidents.causes.catalogue import CAUSES
from relight.incidents.incident import Incident
from relight.jobs.job import Job
from relight.jobs.logs import tail
from relight.record.events.reader import RunState, read_run_state
from relight.record.events.writer import EventWriter
from relight.util.errors import CommandError

_QUOTED_BYTES = 2000
_QUOTED_LINES = 5
_MAX_CANCEL_WAIT_S = 900.0
_MAX_PAUSE_S = 3.0


def is_unended(run_state: RunState) -> bool:
    return run_state.queued or (run_state.program is not None and run_state.outcome is None)


def lives_here(run_state: RunState) -> bool:
    """Return whether the run has a live process on this machine. Only the back end can tell for other machines."""
    return run_state.outcome is None and any(process.runs_here() for process in run_state.processes)


def pauses_of_cancel(job_id: str, progress: Callable[[str], None]) -> Iterator[None]:
    """Sleep ever longer before each item. Raises CommandError once the job has had its time to save."""
    deadline, pause_s = time.monotonic() + _MAX_CANCEL_WAIT_S, 0.1
    while time.monotonic() < deadline:
        progress(f"waiting for job {job_id} to save and end")
        time.sleep(pause_s := min(1.3 * pause_s, _MAX_PAUSE_S))
        yield
    raise CommandError(f"job {job_id} has not ended yet. `relight job cancel --force {job_id}` ends it at once.")


def job_incident(cause: str, summary: str, steps: int | None = None) -> Incident:
    advice = CAUSES[cause].advice if cause in ("time-limit", "host-out-of-memory") else ()
    return Incident(cause=cause, step=steps, rank=None, summary=summary, advice=list(advice))


def last_lines(job: Job) -> list[str]:
    """Quote the end of the job's log, for an incident that nothing else explains."""
    lines = tail(job.log, _QUOTED_BYTES).splitlines()[-_QUOTED_LINES:]
    return ["The end of the job's log:", *(f"> {line}" for line in lines)] if lines else []


def record_end(job: Job, incident: Incident | None, exit_code: int | None = None) -> None:
    """Record the run's end as a failure, or with None as an interruption."""
    events, run_state = EventWriter(job.run), read_run_state(job.run)
    if incident and run_state.queued:  # So that the report leads with this, and not with an earlier start's failure.
        events.started(job.spec.program)
    if incident and (run_state.queued or not run_state.stops):
        events.incident(incident)
    events.ended("failed" if incident else "interrupted", exit_code)
