"""The queue for this machine's GPUs. It has no daemon: each waiting job holds a ticket, and each running one a claim.

Both are files that name a job, and count for as long as that job is not over. So a job that is killed frees its GPUs,
and one whose controller alone is killed keeps them while it trains.
"""

import json
import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from relight.jobs.backends.local.gpus import LocalGpu
from relight.jobs.finalize import lives_here
from relight.jobs.job import Job, jobs_of, replace_json
from relight.jobs.user_dirs import state_home
from relight.record.events.reader import read_run_state
from relight.util.errors import RecordError
from relight.util.process import ProcessId
from relight.util.validate import from_json


class QueueEntry(NamedTuple):
    """A waiting job's ticket for the GPUs that it could use, or a running job's claim on those that it has."""

    job: Job
    gpus: list[str]
    is_claim: bool


def controller_of(job: Job) -> ProcessId | None:
    """Return the job's controller, or None once it is gone."""
    try:
        controller = from_json(ProcessId, job.read_handle().process or {})
    except (KeyError, TypeError, ValueError):
        return None
    return controller if controller.may_be_alive() and not job.read_state().ended else None


def is_alive(job: Job) -> bool:
    if controller_of(job):
        return True
    return not job.read_state().ended and jobs_of(job.run)[:1] == [job] and lives_here(read_run_state(job.run))


def leave(job: Job) -> None:
    with suppress(OSError):
        _entry_file(job).unlink()


def enter(job: Job, gpus: list[LocalGpu], *, is_claim: bool) -> None:
    folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    replace_json(_entry_file(job), {"job": str(job.path), "gpus": [gpu.uuid for gpu in gpus], "claim": is_claim})


def entries() -> list[QueueEntry]:
    """Return the entries of live jobs, and delete all others."""
    found = []
    for file in folder().glob("*.json"):
        with suppress(OSError, ValueError, KeyError, TypeError, RecordError):
            fields = json.loads(file.read_bytes())
            job = Job(Path(fields["job"]))
            if job.id == file.stem and job.spec and is_alive(job):
                found.append(QueueEntry(job, fields["gpus"], fields["claim"]))
                continue
        file.unlink(missing_ok=True)
    return found


def _entry_file(job: Job) -> Path:
    return folder() / f"{job.id}.json"


def folder() -> Path:
    return state_home() / "queues" / socket.gethostname()  # Several machines may share the home folder.
