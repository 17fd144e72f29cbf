"""Finds a job by its id from any folder: the user's state folder holds a link to each job."""

import itertools
import re
from contextlib import suppress
from pathlib import Path

from relight.jobs.job import Job, jobs_of
from relight.jobs.user_dirs import state_home
from relight.record.folder import RUNS, RunFolder
from relight.util.console import say
from relight.util.errors import CommandError, RecordError, reason
from relight.util.files import display_path


def register(job: Job, job_id: str) -> None:
    """Link the id to the job. Slurm's ids can repeat, on another cluster or after a reset; the newest job wins."""
    try:
        link = _made_links() / job_id
        link.unlink(missing_ok=True)
        link.symlink_to(job.path)
    except OSError as error:
        _say_unlisted(job, error)


def register_numbered(job: Job, prefix: str) -> str:
    """Register the job under the next free id of the form `prefix-N`, and return that id."""
    names = [link.name for link in _links().glob("*")] + [nearby.id for nearby in _nearby()]
    taken = (re.fullmatch(rf"{prefix}-([0-9]+)", name) for name in names)
    numbers = itertools.count(max((int(found[1]) for found in taken if found), default=0) + 1)
    while True:
        job_id = f"{prefix}-{next(numbers)}"
        try:
            (_made_links() / job_id).symlink_to(job.path)
        except OSError as error:
            if (_links() / job_id).is_symlink():
                continue
            _say_unlisted(job, error)
        return job_id


def find_job(name: str) -> Job:
    """Return the job with that id, or the last job of that run folder."""
    if linked := _linked(_links() / name) if re.fullmatch(r"[\w-]{1,99}", name) else None:
        return linked
    candidates = [job for job in _nearby() if job.id == name]
    with suppress(OSError):
        candidates += jobs_of(RunFolder(Path(name).absolute())) or jobs_of(RunFolder((RUNS / name).absolute()))
    if not candidates:
        raise CommandError(f"there is no job {name}, or its run folder is gone. `relight job status` lists your jobs.")
    return candidates[0]


def all_jobs() -> list[Job]:
    """Return the user's readable jobs, the first submitted first."""
    found = {}
    for job in [*_nearby(), *map(_linked, _links().glob("*"))]:
        with suppress(RecordError):
            if job and job.spec and job.id:
                found[job.path.resolve()] = job
    return sorted(found.values(), key=lambda job: job.spec.submitted)


def _linked(link: Path) -> Job | None:
    with suppress(OSError):
        job = Job(link.readlink())
        if job.id == link.name:  # The folder may have been deleted, and its name given to another run.
            return job
    return None


def _nearby() -> list[Job]:
    return [job for header in RUNS.glob("*/run.json") for job in jobs_of(RunFolder(header.parent.absolute()))]


def _links() -> Path:
    return state_home() / "jobs"


def _made_links() -> Path:
    _links().mkdir(mode=0o700, parents=True, exist_ok=True)
    return _links()


def _say_unlisted(job: Job, error: OSError) -> None:
    say(
        f"relight: cannot write to {_links()}: {reason(error)}. "
        f"If the id is not found, use {display_path(job.run.path)}."
    )
