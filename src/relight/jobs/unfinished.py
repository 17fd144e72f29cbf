"""Finding the run that `relight job submit --resume` goes on with if no folder is named."""

from contextlib import suppress
from pathlib import Path

from relight.jobs.backends.kubernetes.volume import program_in_pods
from relight.jobs.code.pin import Pin
from relight.jobs.job import Spec, jobs_of
from relight.record.events.reader import run_state_if_readable
from relight.record.folder import RunFolder, runs_at
from relight.util.errors import RecordError


def unfinished_run_in(runs: Path, spec: Spec, pin: Pin | None) -> Path | None:
    """Return the folder of the latest run of this very job, unless that has finished. It may be queued or live."""
    with suppress(RecordError):
        if run := next((run for run in runs_at(runs) if _is_run_of(spec, pin, run)), None):
            return None if run_state_if_readable(run).outcome == "finished" else run.path
    return None


def _is_run_of(spec: Spec, pin: Pin | None, run: RunFolder) -> bool:
    """Return whether the run has the job's command, nodes, data and mirror. The back end and the limits may differ."""
    program = pin.program_in(run)[0] if pin else spec.program
    program = program_in_pods(spec.request.pods, program) if spec.request.pods else program
    if jobs := jobs_of(run):  # A job that is still queued has recorded no start.
        with suppress(RecordError):
            return jobs[0].spec.program.is_same_command(program) and _setting(jobs[0].spec) == _setting(spec)
        return False
    started = run_state_if_readable(run).program
    return started is not None and started.is_same_command(program) and _setting(spec) == (1, None, None)


def _setting(spec: Spec) -> tuple[int, str | None, str | None]:
    return spec.request.nodes, spec.stage, spec.mirror
