"""Works out a job's status: what its run folder says, corrected by what the back end knows."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from relight.incidents.incident import Incident
from relight.jobs.backends.base import SchedulerStatus
from relight.jobs.backends.registry import backend_of
from relight.jobs.finalize import is_unended, job_incident, last_lines
from relight.jobs.job import Job, State, jobs_of
from relight.record.events.reader import RunState, read_run_state
from relight.record.metrics import RankMetrics, latest_figures
from relight.report.report import Report
from relight.util.errors import CommandError
from relight.util.files import display_path
from relight.util.format import listed

_WORKER_FIELDS = ("rank", "step", "steps_per_s", "host_bytes", "host_limit_bytes", "device_bytes", "device_limit_bytes")


@dataclass(frozen=True)
class JobStatus:
    """All that `relight job status` shows of one job."""

    job: Job
    report: Report  # with the job's status
    scheduler: SchedulerStatus
    state: State
    reason: str | None
    workers: list[RankMetrics]
    is_latest: bool  # of its run's jobs

    @property
    def is_active(self) -> bool:
        return self.report.status in ("queued", "running")

    @property
    def is_over(self) -> bool:
        return self.scheduler.phase == "over" or self.state.ended

    @functools.cached_property
    def changed_files(self) -> list[str]:
        return list(map(display_path, self.job.changed_files()))

    @property
    def warnings(self) -> list[str]:
        if not self.changed_files:
            return self.state.warnings
        effect = " The job runs what is on disk at each start, unless it has --pin-code." if self.is_active else ""
        return [*self.state.warnings, f"The code has changed since submission: {listed(self.changed_files)}.{effect}"]

    def to_json(self) -> dict[str, Any]:
        spec, state = self.job.spec, self.state
        mirror = {"url": spec.mirror, "step": state.mirrored_step, "problem": state.mirror_problem}
        return self.report.to_json() | {
            "job": self.job.id,
            "on": spec.on,
            "reason": self.reason,
            "nodes": self.scheduler.nodes,
            "requeues": max(0, state.starts - 1),
            "workers": [{name: getattr(worker, name) for name in _WORKER_FIELDS} for worker in self.workers],
            "mirror": mirror if spec.mirror else None,
            "git": spec.git,
            "code": {"pinned": spec.pinned and display_path(self.job.run.code), "changed": self.changed_files},
            "warnings": self.warnings,
        }


def status_of(job: Job) -> JobStatus:
    return statuses_of([job])[0]


def statuses_of(jobs: Sequence[Job]) -> list[JobStatus]:
    """Ask each back end once, and before the folders are read: a job that ends meanwhile has then recorded its end."""
    statuses: dict[Job, SchedulerStatus] = {}
    for name in {job.spec.on for job in jobs}:
        own = [job for job in jobs if job.spec.on == name]
        try:
            statuses.update(zip(own, backend_of(own[0]).statuses(own), strict=True))
        except CommandError as error:
            statuses.update({job: _without_back_end(job, error) for job in own})
    return [_status(job, statuses[job]) for job in jobs]


def unrecorded_end(job: Job, scheduler: SchedulerStatus, steps: int | None) -> Incident | None:
    """Return the incident of a job that is over although its run has no end, or None if it was cancelled."""
    if job.is_cancelled or scheduler.cause is None:
        return None
    if scheduler.reason:
        return job_incident(scheduler.cause, scheduler.reason, steps)
    summary = "The job's processes are gone and recorded no end: they were killed, or the machine went down."
    return dataclasses.replace(job_incident(scheduler.cause, summary, steps), certain=False, details=last_lines(job))


def _without_back_end(job: Job, error: CommandError) -> SchedulerStatus:
    if job.read_state().ended:
        return SchedulerStatus(phase="over")
    reason = f"This is only what its folder says, since {error}"
    return SchedulerStatus(phase="running" if job.read_state().starts else "waiting", reason=reason)


def _status(job: Job, scheduler: SchedulerStatus) -> JobStatus:
    state, report, latest = job.read_state(), Report.of(job.run), next(iter(jobs_of(job.run)), job)
    if latest != job:
        status = state.outcome or ("interrupted" if job.is_cancelled else "failed")
        reason: str | None = f"Job {latest.id} has taken up its run since."
    else:
        active = _status_while_active(job, scheduler, state, report.run_state)
        if is_unended(report.run_state):
            report = _with_known_end(report, job, scheduler, is_over=active is None)
        status, reason = active or (report.status, _why_interrupted(job, scheduler, report))
    workers = [_within_request(worker, job) for worker in latest_figures(job.run)] if latest == job else []
    report = dataclasses.replace(report, status=status)
    return JobStatus(job, report, scheduler, state, reason, workers, is_latest=latest == job)


def _status_while_active(
    job: Job, scheduler: SchedulerStatus, state: State, run_state: RunState
) -> tuple[str, str | None] | None:
    """Return the status and its reason while the job or its run goes on, and None once both are over."""
    if scheduler.phase == "waiting":
        return "queued", scheduler.reason
    reason = scheduler.reason or state.activity
    if scheduler.phase == "running" and run_state.queued:
        doing = "; ".join(f"{node.name}: {node.activity}" for node in job.read_nodes() if node.activity)
        return "queued", reason or f"It has started, and is getting ready to train. {doing}".strip()
    if scheduler.phase == "running" and not state.ended:
        return "running", reason
    if state.outcome and run_state.live:
        return state.outcome, "Its run is going on without it: `relight report` shows that."
    return None


def _with_known_end(report: Report, job: Job, scheduler: SchedulerStatus, *, is_over: bool) -> Report:
    """Replace the report's guess, that a run with no recorded end was killed, with what the back end knows."""
    run_state, recorded, status = report.run_state, read_run_state(job.run), report.status
    incidents = recorded.incidents
    if is_over:
        end = unrecorded_end(job, scheduler, None if run_state.queued else run_state.steps)
        incidents = [*incidents, end] if end and (run_state.queued or not recorded.stops) else incidents
        status = "failed" if end else "interrupted"
    return dataclasses.replace(report, status=status, run_state=dataclasses.replace(run_state, incidents=incidents))


def _why_interrupted(job: Job, scheduler: SchedulerStatus, report: Report) -> str | None:
    if report.status != "interrupted":
        return None
    return "It was cancelled." if job.is_cancelled else None if report.run_state.stops else scheduler.reason


def _within_request(worker: RankMetrics, job: Job) -> RankMetrics:
    """Lower the worker's memory limit to what was asked for, which not every site sets in the cgroup."""
    limits = [worker.host_limit_bytes, max(0, job.spec.request.memory_mib or 0) << 20]
    return dataclasses.replace(worker, host_limit_bytes=min(filter(None, limits), default=None))
