"""Decides whether a job that has lost its allocation, or is about to, goes back into the queue."""

import shlex
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from relight.jobs.backends.base import LOST_A_POD, Allocation, StopReason
from relight.jobs.finalize import job_incident, lives_here, record_end
from relight.jobs.job import Job
from relight.record.checkpoint.manifest import list_checkpoints
from relight.record.events.reader import read_run_state
from relight.record.events.writer import EventWriter
from relight.report.text import ending_text
from relight.util.console import say
from relight.util.errors import CommandError
from relight.util.files import display_path

_MAX_FRUITLESS_STARTS = 2
_NO_PROGRESS = f"It is not requeued, since {_MAX_FRUITLESS_STARTS} starts in a row ended with no new checkpoint."
_NO_RERUN = (
    "It is not started again: without --resume or a relight.Run the script would begin anew, and might overwrite its "
    "own files. On Slurm, if it resumes by itself, submit it with --sbatch=--requeue."
)


class RequeueDecision(NamedTuple):
    """Whether to requeue, and the new count of starts in a row that ran out of time with no new checkpoint."""

    requeue: bool
    fruitless_starts: int
    refusal: str | None = None  # why a job that was cut short is not requeued


def decide_requeue(
    stop: StopReason, fruitless_starts: int, *, is_wanted: bool, may_rerun: bool, has_progressed: bool
) -> RequeueDecision:
    """Decide from plain facts. A preemption is not the job's fault, so it never counts as a fruitless start."""
    if stop in ("none", "cancelled") or not is_wanted:
        return RequeueDecision(False, fruitless_starts)
    fruitless_starts = 0 if has_progressed else fruitless_starts + (stop == "timed-out")
    if may_rerun and fruitless_starts < _MAX_FRUITLESS_STARTS:
        return RequeueDecision(True, fruitless_starts)
    return RequeueDecision(False, fruitless_starts, _NO_PROGRESS if may_rerun else _NO_RERUN)


class RequeuePolicy:
    """Gathers the facts for `decide_requeue` from the run folder, and records and carries out the decision."""

    def __init__(self, job: Job, allocation: Allocation) -> None:
        self._job, self._allocation, self._events = job, allocation, EventWriter(job.run)
        self._resumes_by_itself = job.spec.request.resumes_by_itself
        self._first_step = self._saved_step()

    def may_start_again(self) -> bool:
        """Return whether a further start may train. Slurm makes one unasked after a preemption or a node's failure."""
        run_state = read_run_state(self._job.run)
        if run_state.program and run_state.outcome is None and not lives_here(run_state):
            summary = "The job was requeued before it could record an end: a node failed, or it was killed."
            record_end(self._job, job_incident("killed", summary, run_state.steps))
        if run_state.outcome != "finished" and not self._may_rerun():
            self._give_up("requeued", _NO_RERUN)
        return run_state.outcome != "finished" and self._may_rerun()

    def note_start(self) -> None:
        """Count progress from the checkpoint that is on disk now."""
        self._first_step = self._saved_step()

    def requeue_early(self) -> None:
        """Requeue at once, since the back end may kill the job before it has saved and could ask in good order."""
        stop = self._allocation.stop_reason()
        is_worth_it = stop == "preempted" or (stop == "timed-out" and self._saved_step() > self._first_step)
        if is_worth_it and self._is_wanted() and self._may_rerun():
            with suppress(CommandError):
                self._allocation.requeue()

    def decide(self, stop: StopReason, fruitless_starts: int) -> RequeueDecision:
        """Return the decision, and record a refusal as the run's end."""
        progressed = self._saved_step() > self._first_step
        decision = decide_requeue(
            stop, fruitless_starts, is_wanted=self._is_wanted(), may_rerun=self._may_rerun(), has_progressed=progressed
        )
        if decision.refusal:
            self._give_up(stop, decision.refusal)
        return decision

    def requeue(self, stop: StopReason) -> bool:
        """Put the job back into the queue, unless the back end has done so. Returns whether it is there."""
        self._events.queued()
        say(f"relight: the job goes back into the queue, and will resume from step {self._saved_step()}.")
        try:
            if stop != "requeued":
                self._allocation.requeue()
        except CommandError as error:
            self._give_up(stop, f"It could not be requeued: {error}")
            return False
        return True

    def _is_wanted(self) -> bool:
        return read_run_state(self._job.run).outcome != "finished" and not self._job.is_cancelled

    def _may_rerun(self) -> bool:
        run_state = read_run_state(self._job.run)
        return run_state.resumable or not run_state.steps or self._resumes_by_itself

    def _saved_step(self) -> int:
        checkpoints, _ = list_checkpoints(self._job.run)
        return next((saved.step for saved in checkpoints if self._resumes_by_itself or saved.has_position), 0)

    def _give_up(self, stop: StopReason, why: str) -> None:
        cause, what = ("time-limit", "reached its time limit") if stop == "timed-out" else ("killed", f"was {stop}")
        what = LOST_A_POD if stop == "evicted" else what
        incident = job_incident(cause, f"The job {what}.", read_run_state(self._job.run).steps).with_details(why)
        folder = shlex.quote(display_path(self._job.run.path))
        incident = replace(incident, advice=[f"To go on from what is saved, submit it again with --dir {folder}"])
        self._events.incident(incident)
        self._events.ended("interrupted", None)
        say(ending_text([incident], ""))
