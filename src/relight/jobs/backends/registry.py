"""The table of back ends."""

from collections.abc import Callable

from relight.jobs.backends.base import Backend
from relight.jobs.backends.kubernetes.backend import KubernetesBackend
from relight.jobs.backends.local.backend import LocalBackend
from relight.jobs.backends.slurm.backend import SlurmBackend
from relight.jobs.job import Job
from relight.util.errors import RecordError
from relight.util.files import display_path

BACKENDS: dict[str, Callable[[], Backend]] = {
    "local": LocalBackend,
    "slurm": SlurmBackend,
    "kubernetes": KubernetesBackend,
}


def backend_of(job: Job) -> Backend:
    """Return the job's back end. Raises RecordError for one that only a later release has."""
    if job.spec.on not in BACKENDS:
        raise RecordError(f"{display_path(job.header)} names a back end that this relight lacks: {job.spec.on!r}")
    return BACKENDS[job.spec.on]()
