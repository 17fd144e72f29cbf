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


def call(command: Sequence[str], *, given: str | None = None, without: Collection[str] = ()) -> str:
    """Run a Slurm command with `given` as its input, less the variables in `without`, and return its output."""
    variables = {name: value for name, value in outside_any_job().items() if name not in without}
    if command[0] != "sbatch":  # It would hand these on to the job.
        variables = {name: value for name, value in variables.items() if not name.startswith(_CLIENT_VARIABLES)}
        variables["SLURM_TIME_FORMAT"] = "standard"
    try:
        done = subprocess.run(
            command, input=os.fsencode(given or ""), env=variables, capture_output=True, timeout=_WAIT_S
        )
    except FileNotFoundError as error:
        hint = "Slurm's commands are on the cluster's login node."
        raise CommandError(f"{command[0]} is not on the PATH. {hint}") from error
    except subprocess.TimeoutExpired as error:
        raise CommandError(f"{command[0]} gave no answer in {_WAIT_S} s") from error
    if done.returncode:
        lines = os.fsdecode(done.stderr or done.stdout).strip().splitlines()
        said = (re.sub(r"^\w+: (?:error: |fatal: )?|^slurm_\w+ error: ", "", line) for line in lines)
        raise CommandError(f"{command[0]} says: {'; '.join(dict.fromkeys(said))}")
    return os.fsdecode(done.stdout)


def outside_any_job() -> dict[str, str]:
    """Return the environment without what an enclosing job has set, which would contradict a new job's settings."""
    if "SLURM_JOB_ID" not in os.environ:
        return dict(os.environ)
    return {
        name: value for name, value in os.environ.items() if not name.startswith("SLURM") or name in _SITE_VARIABLES
    }


def queued_jobs(job_id: str | None = None) -> dict[str, SqueueRow]:
    """Return squeue's row for one job or for all of the user's, by id."""
    fields = ",".join(f"{name}:|" for name in _JOB_FIELDS.split())
    which = f"--jobs={job_id}" if job_id else f"--user={os.getuid()}"
    try:
        lines = call(["squeue", "--noheader", "--all", "--states=all", which, f"--Format={fields}"]).splitlines()
    except CommandError as error:
        if "Invalid job id" not in str(error):
            raise
        lines = []
    rows = ([word.strip() for word in line.split("|")] for line in lines)
    return {row[0]: _squeue_row(row) for row in rows if len(row) > len(_JOB_FIELDS.split())}


def sinfo_rows() -> list[SinfoRow]:
    lines = call(["sinfo", "--noheader", "--all", "--Node", "--exact", "--format=%P|%c|%m|%l|%s|%G"]).splitlines()
    return [_sinfo_row(*row) for line in lines if len(row := line.split("|")) == 6]


def node_names(nodes: str) -> list[str]:
    """Expand a list such as `n[1-2]`, in Slurm's own order."""
    return call(["scontrol", "show", "hostnames", nodes]).split()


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
