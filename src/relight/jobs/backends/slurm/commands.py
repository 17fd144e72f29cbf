"""Calls Slurm's commands, and parses what they print."""

import os
import re
import subprocess
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from relight.jobs.request import parse_duration_s
from relight.util.errors import CommandError

_WAIT_S = 120
# They would change what is printed, or quietly leave jobs out of scancel.
_CLIENT_VARIABLES = ("SQUEUE_", "SINFO_", "SCANCEL_", "SCONTROL_")
_SITE_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")
_JOB_FIELDS = "JobID State StartTime NodeList TimeLeft TimeLimit Partition RestartCnt PreemptTime Name Reason"

# Slurm's words for a controller that is down or busy: when a request has surely had no effect, and when it may have.
_NOT_TAKEN = r"connect failure|standby mode|Rate limit|try again later"
_UNANSWERED = (
    r"timed out|Zero Bytes|(send|receive|shutdown) failure|Connection (reset|refused)|missing socket|Unexpected message"
)


class Unavailable(CommandError):
    """Slurm's controller is down or busy, which may pass."""


class Unanswered(Unavailable):
    """No answer came, so the controller may have carried the request out, or may yet."""


@dataclass(frozen=True, kw_only=True)
class SqueueRow:
    """A job as squeue has it. Slurm forgets one a few minutes after its end."""

    id: str
    state: str
    start: str | None
    nodes: str | None
    time_left_s: int | None
    time_limit_s: int | None
    partition: str
    restarts: int
    is_preempted: bool
    name: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class SinfoRow:
    """One node, as a member of one partition."""

    partition: str
    is_default: bool
    cores: int
    memory_mib: int
    gpus: int
    time_limit_s: int | None
    max_nodes: int | None


def call(
    command: Sequence[str],
    *,
    given: str | None = None,
    without: Collection[str] = (),
    cluster: str | None = None,
    timeout_s: float = _WAIT_S,
) -> str:
    """Run a Slurm command with `given` as its input, less the variables in `without`, and return its output."""
    variables = {name: value for name, value in variables_for(cluster).items() if name not in without}
    if command[0] != "sbatch":  # It would hand these on to the job.
        variables = {name: value for name, value in variables.items() if not name.startswith(_CLIENT_VARIABLES)}
        variables["SLURM_TIME_FORMAT"] = "standard"
    try:
        done = subprocess.run(
            command, input=os.fsencode(given or ""), env=variables, capture_output=True, timeout=timeout_s
        )
    except FileNotFoundError as error:
        hint = "Slurm's commands are on the cluster's login node."
        raise CommandError(f"{command[0]} is not on the PATH. {hint}") from error
    except subprocess.TimeoutExpired as error:
        raise Unanswered(f"{command[0]} gave no answer in {timeout_s:g} s") from error
    if done.returncode < 0:  # Inside a job, the signal with which Slurm ends or requeues it reaches the command too.
        raise Unanswered(f"{command[0]} was ended by signal {-done.returncode}")
    if done.returncode:
        lines = os.fsdecode(done.stderr or done.stdout).strip().splitlines()
        said = (re.sub(r"^\w+: (?:error: |fatal: )?|^slurm_\w+ error: ", "", line) for line in lines)
        message = f"{command[0]} says: {'; '.join(dict.fromkeys(said))}"
        if re.search(_UNANSWERED, message):
            raise Unanswered(message)
        raise Unavailable(message) if re.search(_NOT_TAKEN, message) else CommandError(message)
    return os.fsdecode(done.stdout)


def variables_for(cluster: str | None) -> dict[str, str]:
    """Return the environment in which Slurm's commands ask a cluster: "" is the local one, and None the user's choice.

    It lacks what an enclosing job has set, which would contradict a new job's settings.
    """
    variables = dict(os.environ)
    if "SLURM_JOB_ID" in variables:
        variables = {
            name: value for name, value in variables.items() if not name.startswith("SLURM") or name in _SITE_VARIABLES
        }
    if cluster is not None:
        variables.pop("SLURM_CLUSTERS", None)
    return variables | ({"SLURM_CLUSTERS": cluster} if cluster else {})


def queued_jobs(
    job_id: str | None = None, cluster: str | None = None, timeout_s: float = _WAIT_S
) -> dict[str, SqueueRow]:
    """Return squeue's row for one job or for all of the user's, by id."""
    fields = ",".join(f"{name}:|" for name in _JOB_FIELDS.split())
    which = f"--jobs={job_id}" if job_id else f"--user={os.getuid()}"
    command = ["squeue", "--noheader", "--all", "--federation", "--states=all", which, f"--Format={fields}"]
    try:
        lines = call(command, cluster=cluster, timeout_s=timeout_s).splitlines()
    except CommandError as error:
        if "Invalid job id" not in str(error):
            raise
        lines = []
    rows = ([word.strip() for word in line.split("|")] for line in lines)
    jobs = [_squeue_row(row) for row in rows if len(row) > len(_JOB_FIELDS.split())]
    # In a federation, each cluster that has not got the job keeps a revoked copy.
    return {job.id: job for job in sorted(jobs, key=lambda job: job.state != "REVOKED")}


def sinfo_rows(cluster: str | None = None) -> list[SinfoRow]:
    command = ["sinfo", "--noheader", "--all", "--Node", "--exact", "--format=%P|%c|%m|%l|%s|%G"]
    lines = call(command, cluster=cluster).splitlines()
    return [_sinfo_row(*row) for line in lines if len(row := line.split("|")) == 6]


def default_cores_per_gpu(partition: str | None) -> int:
    """Return how many cores the site gives a job for each GPU unasked, or 0. Of several partitions the least counts."""
    pattern = r"DefCpuPerGPU=([0-9]+)"
    of_site = re.findall(pattern, call(["scontrol", "show", "config"]))
    counts = []
    for line in call(["scontrol", "--all", "--oneliner", "show", "partition"]).splitlines():
        wanted = {f"PartitionName={name}" for name in partition.split(",")} if partition else {"Default=YES"}
        if not wanted.isdisjoint(line.split()):
            counts.append(int([*re.findall(pattern, line), *of_site, 0][0]))
    return min(counts, default=0)


def node_names(nodes: str) -> list[str]:
    """Expand a list such as `n[1-2]`, in Slurm's own order."""
    return call(["scontrol", "show", "hostnames", nodes], cluster="").split()


def version() -> tuple[int, ...]:
    """Return the year and month of Slurm's release, or nothing if it does not tell."""
    found = re.search(r"([0-9]+)\.([0-9]+)", call(["srun", "--version"]))
    return tuple(map(int, found.groups())) if found else ()


def _squeue_row(row: list[str]) -> SqueueRow:
    job_id, state, start, nodes, left, limit, partition, restarts, preempted, name, reason, *_ = row
    return SqueueRow(
        id=job_id,
        state=state,
        start=start if start[:1].isdigit() else None,
        nodes=nodes or None,
        time_left_s=0 if left == "INVALID" else _duration_s(left),  # Past its end.
        time_limit_s=_duration_s(limit),
        partition=partition,
        restarts=_number(restarts),
        is_preempted=preempted[:1].isdigit() and preempted >= start,  # Not in an earlier start.
        name=name,
        reason=reason,
    )


def _sinfo_row(partition: str, cores: str, memory: str, limit: str, job_size: str, resources: str) -> SinfoRow:
    # gpu:4, gpu:a100:2(S:0-1),gpu:v100:2, or gpu alone
    gpus = re.findall(r"(?:^|,)gpu((?::[^,:(]+)*)(?=[,(]|$)", resources)
    counts = [gpu.rpartition(":")[2] for gpu in gpus]
    return SinfoRow(
        partition=partition.removesuffix("*"),
        is_default=partition.endswith("*"),
        cores=_number(cores),
        memory_mib=_number(memory),
        gpus=sum(int(count) if count.isdecimal() else 1 for count in counts),
        time_limit_s=_duration_s(limit),
        max_nodes=_number(job_size.rpartition("-")[2]) or None,
    )


def _duration_s(text: str) -> int | None:
    return parse_duration_s(text) if re.fullmatch(r"[0-9][0-9:-]*", text) else None


def _number(text: str) -> int:
    found = re.match(r"[0-9]+", text)
    return int(found[0]) if found else 0
