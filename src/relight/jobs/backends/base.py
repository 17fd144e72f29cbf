"""The interface of a back end: `Backend` for the user's commands, and `Allocation` for the job's own controller."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from relight.jobs.job import Job, Spec
from relight.jobs.request import Resources
from relight.util.errors import CommandError

StopReason = Literal["none", "requeued", "preempted", "evicted", "timed-out", "cancelled"]
LOST_A_POD = "lost a pod (evicted, deleted, suspended or killed)"  # what "evicted" stands for


class UnconfirmedSubmission(CommandError):
    """The back end gave no answer, and may have taken the job all the same. So the job's folder has to stay."""


@dataclass(frozen=True, kw_only=True)
class SchedulerStatus:
    """What a back end knows of a job."""

    phase: Literal["waiting", "running", "over"]
    reason: str | None = None  # why it waits or is paused, or why it is over if the back end ended it
    cause: str | None = "killed"  # for a job that is over and has recorded no end; None if it was cancelled
    is_paused: bool = False
    nodes: str | None = None
    time_left_s: int | None = None


class Allocation:
    """The resources of a running job, as its controller sees them. No method raises, except `requeue`.

    The defaults are those of one node, which the job has from its start and for as long as it likes.
    """

    def acquire(self) -> str | None:
        """Try to get the resources. Returns the reason if it has to be tried again."""
        return None

    def variables(self) -> dict[str, str]:
        """Return the environment variables that the job's processes need to use the resources."""
        return {}

    def first_node(self) -> str:
        """Return the name or address at which the other nodes reach the first."""
        return "127.0.0.1"

    def launcher_options(self, role: str) -> list[str]:
        """Return the options of the launcher that starts `role` on each node."""
        return []

    def is_time_up(self, *, signalled: bool) -> bool:
        """Return whether to save now and give the allocation back. `signalled`: SIGUSR1 came since the last call."""
        return False

    def stop_reason(self) -> StopReason:
        """Return what the back end has done to the job, or is about to."""
        return "none"

    def requeue(self) -> None:
        """Put the job back into the queue. Raises CommandError if the back end refuses."""

    def withdraw(self) -> None:
        """Have the back end count the job as cancelled, and never start it again."""

    def release(self) -> None:
        """Give the resources back, once nothing trains any more."""


class Backend(Protocol):
    """Starts, follows and stops jobs. Every method may raise CommandError.

    The submitter and all nodes must share the run folder: the status, a cancel and the start of several nodes use it.
    """

    id_pattern: str  # a regular expression for its job ids
    options: tuple[str, ...]  # those that it takes, of the fields of `SubmitOptions` that not every back end does
    poll_interval_s: float  # how often a command that follows a job may ask for its status

    def has_gpus(self, partition: str | None) -> bool:
        """Return whether a job that does not say should get GPUs."""

    def check(self, request: Resources) -> None:
        """Refuse an impossible request before anything is built for it."""

    def script(self, job: Job, spec: Spec, run_arguments: Sequence[str]) -> str:
        """Return what would be started, as a shell script or as manifests."""

    def submit(self, job: Job, spec: Spec, run_arguments: Sequence[str]) -> None:
        """Start or queue the job's controller, and write the job's handle."""

    def statuses(self, jobs: Sequence[Job]) -> list[SchedulerStatus]:
        """Return the status of each job, from one query."""

    def stop(self, job: Job, scheduler: SchedulerStatus, *, force: bool) -> None:
        """Signal a job that is marked as cancelled, or with `force` kill it."""

    def on_node(self, job: Job, node: str | None, *, terminal: bool) -> list[str]:
        """Return the words to put before a command so that it runs inside the job."""

    def allocation(self, job: Job) -> Allocation:
        """Return the job's resources. Only its controller calls this."""

    def this_node(self) -> tuple[int, str]:
        """Return the index and the name of the node on which this process of a job runs."""
