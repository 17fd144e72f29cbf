"""What a user can do with a job. The `relight job` commands only parse arguments and print."""

import json
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from relight.jobs import submit
from relight.jobs.backends.kubernetes.manifests import PYTHON
from relight.jobs.backends.registry import BACKENDS, backend_of
from relight.jobs.envs.python_env import own_command
from relight.jobs.finalize import is_unended, pauses_of_cancel, record_end
from relight.jobs.index import all_jobs, find_job
from relight.jobs.job import Job
from relight.jobs.logs import read_log
from relight.jobs.notifying import passing_on
from relight.jobs.remote import NAME_PATTERN, RemoteClient
from relight.jobs.status import JobStatus, status_of, statuses_of
from relight.jobs.status_text import status_text
from relight.record.events.reader import read_run_state
from relight.report.text import saved_text
from relight.supervisor.watchdog.stacks import stacks_text
from relight.util.console import say
from relight.util.errors import CommandError
from relight.util.timeouts import WRITER_WAIT_OF_CANCEL_S


class JobClient:
    """Submits, follows and cancels one job. Every method may raise CommandError or RecordError."""

    def __init__(self, job: Job) -> None:
        self.job, self._backend = job, backend_of(job)
        self.id, self.poll_interval_s = job.id, self._backend.poll_interval_s

    @classmethod
    def submit(cls, options: submit.SubmitOptions) -> "JobClient":
        with passing_on(options.notify):
            return cls(submit.submit(options))

    @classmethod
    def find(cls, name: str) -> "JobClient":
        """Return the client of the job with that id, or of the last job of that run folder."""
        return cls(find_job(name))

    def status(self) -> JobStatus:
        return status_of(self.job)

    def status_json(self) -> dict[str, Any]:
        return self.status().to_json()

    def status_text(self) -> str:
        return status_text(self.status())

    def saved_text(self) -> str:
        return saved_text(checkpoint) if (checkpoint := self.status().report.checkpoint) else ""

    def logs(self, rank: int | None, *, follow: bool) -> Iterator[bytes]:
        """Return the output of one rank or of all. With `follow` it goes on until the job has ended."""
        log = self.job.log if rank is None else self.job.rank_log(rank)
        status, asked = self.status(), time.monotonic()
        if status.report.status == "queued":
            say(f"relight: job {self.job.id} is queued. {status.reason or ''}".rstrip())

        def may_grow() -> bool:
            nonlocal status, asked
            if follow and (time.monotonic() - asked >= self._backend.poll_interval_s or self.job.read_state().ended):
                status, asked = self.status(), time.monotonic()
            return follow and status.is_active

        return read_log(log, may_grow)

    def cancel(self, progress: Callable[[str], None], *, force: bool) -> bool:
        """Have the job save and end for good, and wait for that. Returns False if it had ended already."""
        job = self.job
        if self.status().is_over:
            return False
        (scheduler,) = self._backend.statuses([job])
        job.mark_cancelled()  # Before the signal, whose meaning it tells. A controller that starts later finds it too.
        signalled_phase, pauses = None, pauses_of_cancel(job.id, progress)
        while scheduler.phase != "over":
            if signalled_phase != scheduler.phase:
                self._backend.stop(job, scheduler, force=force)
                signalled_phase = scheduler.phase
            next(pauses)
            (scheduler,) = self._backend.statuses([job])
        run_state = read_run_state(job.run)
        for writer in run_state.writers:
            writer.wait(WRITER_WAIT_OF_CANCEL_S)
        if is_unended(run_state):
            record_end(job, None)
        return True

    def stacks(self) -> str:
        """Return the Python stack of every rank."""
        if (status := self._require_running()).report.status == "queued":
            raise CommandError(f"job {self.job.id} is not training yet. {status.reason}")
        return stacks_text(self.job.run)

    def shell_command(self, command: Sequence[str], node: str | None, *, terminal: bool) -> list[str]:
        """Return the words that run `command`, or else a shell, inside the job."""
        self._require_running()
        prefix = self._backend.on_node(self.job, node, terminal=terminal)
        entry = [PYTHON, self.job.spec.runtime.entry] if self.job.spec.request.pods else own_command()
        return [*prefix, *entry, "shell", str(self.job.path), json.dumps(command)]  # srun would split at a lone `:`.

    def _require_running(self) -> JobStatus:
        status, name = self.status(), self.job.id
        if status.scheduler.phase == "waiting":
            raise CommandError(f"job {name} is still queued. {status.reason}")
        if status.is_over:
            raise CommandError(f"job {name} has ended: {status.report.status}. `relight job status {name}` says more.")
        return status


def find_client(name: str) -> JobClient | RemoteClient:
    """Return the job's client. For a job on Kubernetes whose folder is not here, that is one that asks the cluster."""
    try:
        return JobClient.find(name)
    except CommandError:
        if not re.fullmatch(NAME_PATTERN, name):
            raise
    return RemoteClient(name)


def run_path(name: Path) -> Path:
    """Return the path itself, or the run folder of the job whose id it is."""
    is_id = any(re.fullmatch(backend().id_pattern, str(name)) for backend in BACKENDS.values())
    return find_job(str(name)).run.path if is_id and not os.path.exists(name) else name


def list_jobs(newest: int | None = None) -> tuple[list[JobStatus], int]:
    """Return the status of the user's jobs, and how many were left out for having ended before the `newest` ones."""
    jobs = [job for job in all_jobs() if job.spec.on in BACKENDS]
    older = {job for job in jobs[:-newest] if job.read_state().ended} if newest else set()
    return statuses_of([job for job in jobs if job not in older]), len(older)
