"""Records the end of a start that could not record its own."""

from relight.incidents.causes.catalogue import CAUSES
from relight.incidents.incident import Incident
from relight.jobs.job import Job
from relight.jobs.logs import tail
from relight.record.events.reader import RunState, read_run_state
from relight.record.events.writer import EventWriter

_QUOTED_BYTES = 2000
_QUOTED_LINES = 5


def is_unended(run_state: RunState) -> bool:
    return run_state.queued or (run_state.program is not None and run_state.outcome is None)


def lives_here(run_state: RunState) -> bool:
    """Return whether the run has a live process on this machine. Only the back end can tell for other machines."""
    return run_state.outcome is None and any(process.runs_here() for process in run_state.processes)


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
