"""Submits jobs to Slurm, and follows them there."""

import dataclasses
import os
import re
import shlex
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

from relight.jobs.backends.base import SchedulerStatus, UnconfirmedSubmission
from relight.jobs.backends.slurm import commands
from relight.jobs.backends.slurm.allocation import SlurmAllocation
from relight.jobs.backends.slurm.commands import SinfoRow, SqueueRow, Unanswered, call
from relight.jobs.backends.slurm.options import check_options
from relight.jobs.backends.slurm.reasons import NEVER, in_partition, reason_code, reason_in_words, why_impossible
from relight.jobs.backends.slurm.script import batch_script, is_script_of, job_name, overriding_variables
from relight.jobs.index import register, register_numbered
from relight.jobs.job import Handle, Job, Spec
from relight.jobs.request import Resources
from relight.util.console import say
from relight.util.errors import CommandError
from relight.util.files import display_path, read_tail, replace_file
from relight.util.format import listed
from relight.util.secrets import known_secrets, scrubbed_fields, without_secrets

_WAITING = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT", "EXPEDITING")
_BOOTING = ("CONFIGURING", "POWER_UP_NODE")
_ENDINGS: dict[str, tuple[str | None, str | None]] = {
    "CANCELLED": (None, "It was cancelled."),
    "TIMEOUT": ("time-limit", "Slurm ended the job at its time limit."),
    "DEADLINE": ("time-limit", "Slurm ended the job at its deadline."),
    "OUT_OF_MEMORY": ("host-out-of-memory", "Slurm ended the job for using more memory than it had asked for."),
    "NODE_FAIL": ("killed", "A node of the job failed."),
    "BOOT_FAIL": ("killed", "A node of the job did not boot."),
    "PREEMPTED": ("killed", "Slurm ended the job to make room for one of higher priority."),
    "FAILED": ("killed", None),
    "COMPLETED": ("killed", None),
}
# What slurmstepd writes to the log tells the state after Slurm has forgotten the job.
_LOGGED_STATES = {
    "DUE TO TIME LIMIT": "TIMEOUT",
    "DUE TO NODE FAILURE": "NODE_FAIL",
    "DUE TO PREEMPTION": "PREEMPTED",
    "oom[-_]kill event": "OUT_OF_MEMORY",
    r"CANCELLED AT \S+ (DUE to SIGNAL \w+ )?\*\*\*": "CANCELLED",  # The signal is named since 25.05.
}
_TAIL_BYTES = 4096
_OLDEST_VERSION = (22, 5)
_UNCONFIRMED = "unconfirmed"  # A job is numbered under this prefix until Slurm's id for it is known.


class SlurmBackend:
    """The `Backend` for a Slurm cluster."""

    id_pattern = r"[0-9]+"
    options: tuple[str, ...] = ("nodes", "cores", "memory", "time", "partition", "sbatch", "container")
    poll_interval_s = 10.0  # The cluster's slurmctld serves everybody.

    def __init__(self) -> None:
        self._nodes_by_cluster: dict[str | None, list[SinfoRow]] = {}

    def has_gpus(self, partition: str | None) -> bool:
        return any(node.gpus for node in in_partition(self._nodes(), partition)) or not self._nodes()

    def check(self, request: Resources) -> None:
        check_options(request)

    def script(self, job: Job, spec: Spec, run_arguments: Sequence[str]) -> str:
        return batch_script(job, _with_a_core_for_each_rank(spec), run_arguments)

    def submit(self, job: Job, spec: Spec, run_arguments: Sequence[str]) -> None:
        spec = _with_a_core_for_each_rank(spec)
        never = why_impossible(spec.request, self._nodes())
        # The copy has no secrets. Slurm gets the real script on standard input.
        request = dataclasses.replace(spec.request, sbatch=without_secrets(spec.request.sbatch))
        copy = batch_script(job, dataclasses.replace(spec, request=request), without_secrets(run_arguments))
        replace_file(job.script, scrubbed_fields(copy, known_secrets(run_arguments)))
        script, dropped = batch_script(job, spec, run_arguments), overriding_variables(job, spec.request)
        try:
            said = call(["sbatch", "--parsable"], given=script, without=dropped)
        except Unanswered as error:
            _confirm(job, error)
        except CommandError as error:
            raise CommandError(f"the job could never start: {never}. {error}" if never else str(error)) from error
        else:
            if not (ids := re.findall(r"(?m)^([0-9]+)(?:;(.*))?$", said)):
                raise CommandError(f"sbatch printed no job id, but: {said.strip()}")
            _adopt(job, *ids[-1])
        if never:
            say(f"relight: warning: Slurm has taken the job, but it can never start: {never}.")

    def statuses(self, jobs: Sequence[Job]) -> list[SchedulerStatus]:
        for job in jobs:
            if not job.id.isdecimal() and not job.read_state().ended:
                _look_for(job)
        only = jobs[0].id if len(jobs) == 1 and jobs[0].id.isdecimal() else None
        queues = {cluster: commands.queued_jobs(only, cluster) for cluster in set(map(_cluster, jobs))}
        return [self._status(job, queues[_cluster(job)].get(job.id)) for job in jobs]

    def stop(self, job: Job, scheduler: SchedulerStatus, *, force: bool) -> None:
        cluster = _cluster(job)
        if force:
            # For a whole job, Slurm turns SIGKILL into SIGTERM and a wait. For a step it does not.
            with suppress(CommandError):
                steps = call(["squeue", "--noheader", "--steps", f"--jobs={job.id}", "--format=%i"], cluster=cluster)
                call(["scancel", "--signal=KILL", *re.findall(r"[0-9]+\.[0-9]+", steps)], cluster=cluster)
        if force or scheduler.phase == "waiting" or scheduler.is_paused:
            call(["scancel", job.id], cluster=cluster)
        else:
            with suppress(CommandError):  # It may just have ended, or been requeued. The caller looks again.
                call(["scancel", "--batch", "--signal=USR1", job.id], cluster=cluster)

    def on_node(self, job: Job, node: str | None, *, terminal: bool) -> list[str]:
        names = commands.node_names(self.statuses([job])[0].nodes or "")
        chosen = {str(index): name for index, name in enumerate(names)} | dict(zip(names, names, strict=True))
        if (name := chosen.get(node or "0")) is None:
            raise CommandError(f"job {job.id} has no node {node}: it runs on {listed(names)}")
        if () < commands.version() < _OLDEST_VERSION:
            say("relight: warning: before Slurm 22.05 a shell cannot share the job's memory and GPUs, and may wait.")
        variables = commands.variables_for(_cluster(job))
        unset = [word for variable in os.environ.keys() - variables.keys() for word in ("-u", variable)]
        cluster = [f"SLURM_CLUSTERS={_cluster(job)}"] if _cluster(job) else []
        step = [f"--jobid={job.id}", "--overlap", "--nodes=1", "--ntasks=1", f"--nodelist={name}"]
        return ["env", *unset, *cluster, "srun", *step, "--export=ALL", "--quiet", *(["--pty"] if terminal else [])]

    def allocation(self, job: Job) -> SlurmAllocation:
        return SlurmAllocation(job.spec.request)

    def this_node(self) -> tuple[int, str]:
        return int(os.environ.get("SLURM_NODEID", 0)), os.environ.get("SLURMD_NODENAME") or socket.gethostname()

    def _nodes(self, cluster: str | None = None) -> list[SinfoRow]:
        """Return the cluster's nodes, or none if Slurm does not tell. It is asked once."""
        if cluster not in self._nodes_by_cluster:
            self._nodes_by_cluster[cluster] = []
            with suppress(CommandError):
                self._nodes_by_cluster[cluster] = commands.sinfo_rows(cluster)
        return self._nodes_by_cluster[cluster]

    def _status(self, job: Job, found: SqueueRow | None) -> SchedulerStatus:
        name = job_name(job, job.spec.request)
        if found is None or (found.name != name and job.read_state().ended):  # The id is another job's by now.
            log = _latest_log(job)
            state = next((state for words, state in _LOGGED_STATES.items() if re.search(words, log)), "FAILED")
            if state == "FAILED" and not log:
                why = "It left Slurm's queue without having started." if job.id.isdecimal() else "Slurm has not got it."
                return SchedulerStatus(phase="over", cause=None, reason=why)
            return SchedulerStatus(phase="over", cause=_ENDINGS[state][0], reason=_ENDINGS[state][1])
        if found.state in _ENDINGS:
            return SchedulerStatus(phase="over", cause=_ENDINGS[found.state][0], reason=_ENDINGS[found.state][1])
        if found.state in _WAITING:
            return SchedulerStatus(phase="waiting", reason=self._why_waiting(job, found))
        if found.state in _BOOTING:
            return SchedulerStatus(phase="waiting", reason="It has got its nodes, and they are booting.")
        if found.state == "REVOKED":
            phase: Literal["waiting", "running"] = "running" if job.read_state().starts else "waiting"
            return SchedulerStatus(phase=phase, reason="Another cluster of the federation has it, and does not answer.")
        running = SchedulerStatus(phase="running", nodes=found.nodes, time_left_s=found.time_left_s)
        if found.state in ("SUSPENDED", "STOPPED"):
            return dataclasses.replace(running, is_paused=True, reason="Slurm has suspended it.")
        return running

    def _why_waiting(self, job: Job, found: SqueueRow) -> str:
        # The user may have changed these since, with `scontrol update`.
        request = dataclasses.replace(job.spec.request, time_s=found.time_limit_s, partition=found.partition)
        is_in_line = found.reason in ("Resources", "Priority")
        never = None if is_in_line else why_impossible(request, self._nodes(_cluster(job)))
        return f"{NEVER}: {never}.{reason_code(found)}" if never else reason_in_words(found)


def _with_a_core_for_each_rank(spec: Spec) -> Spec:
    """Slurm's default is one core for all. Asking would override a site's default for each GPU, which may be more."""
    request = spec.request
    ranks, given = max(request.gpus, spec.program.nproc or 1), 1
    if request.cores or request.has_option("--cpus-per-gpu") or ranks == 1:
        return spec
    with suppress(CommandError):
        given = request.gpus * commands.default_cores_per_gpu(request.partition)
    return spec if given >= ranks else dataclasses.replace(spec, request=dataclasses.replace(request, cores=ranks))


def _cluster(job: Job) -> str | None:
    return job.read_handle().cluster


def _adopt(job: Job, job_id: str, cluster: str | None) -> None:
    job.write_handle(Handle(id=job_id, cluster=cluster))
    register(job, job_id)


def _confirm(job: Job, failure: Unanswered) -> None:
    """Find the job that sbatch may have queued without hearing back, or raise UnconfirmedSubmission."""
    job.write_handle(Handle(id=register_numbered(job, _UNCONFIRMED)))
    say(f"relight: {failure}. Looking whether Slurm has taken the job all the same.")
    with suppress(CommandError, OSError):
        if _look_for(job):
            return
    folder = shlex.quote(display_path(job.run.path))
    raise UnconfirmedSubmission(
        f"Slurm has not confirmed the job, and may still run it, so its folder is kept. "
        f"Before you submit it again, ask: relight job status {folder}"
    ) from failure


def _look_for(job: Job) -> bool:
    """Look among the user's jobs for the one whose script names this folder, and take its id."""
    name = job_name(job, job.spec.request)
    for found in commands.queued_jobs().values():
        may_be_it = found.name == name and found.state not in _ENDINGS
        if may_be_it and is_script_of(job, call(["scontrol", "write", "batch_script", found.id, "-"])):
            _adopt(job, found.id, None)
            return True
    return False


def _latest_log(job: Job) -> str:
    """Return the end of what the job's latest start has logged."""
    offset = job.read_state().log_offset
    log = read_tail(job.log, _TAIL_BYTES, offset or 0).decode(errors="replace")
    return log.rpartition("of this job.")[2] if offset is None else log  # The first release recorded no offset.
