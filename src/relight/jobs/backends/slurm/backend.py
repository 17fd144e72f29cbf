"""Submits jobs to Slurm, and follows them there."""

import dataclasses
import functools
import os
import re
import socket
from collections.abc import Sequence
from contextlib import suppress

from relight.jobs.backends.base import SchedulerStatus
from relight.jobs.backends.slurm import commands
from relight.jobs.backends.slurm.allocation import SlurmAllocation
from relight.jobs.backends.slurm.commands import SinfoRow, SqueueRow, call
from relight.jobs.backends.slurm.reasons import NEVER, in_partition, reason_code, reason_in_words, why_impossible
from relight.jobs.backends.slurm.script import batch_script, check_options, job_name, overriding_variables
from relight.jobs.index import register
from relight.jobs.job import Handle, Job, Spec
from relight.jobs.request import Resources
from relight.util.console import say
from relight.util.errors import CommandError
from relight.util.files import read_tail, replace_file
from relight.util.format import listed
from relight.util.secrets import known_secrets, scrubbed_fields, without_secrets

_WAITING = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT")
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
    r"CANCELLED AT \S+ \*\*\*": "CANCELLED",
}
_TAIL_BYTES = 4096


class SlurmBackend:
    """The `Backend` for a Slurm cluster."""

    id_pattern = r"[0-9]+"
    is_cluster = True
    poll_interval_s = 10.0  # The cluster's slurmctld serves everybody.

    def has_gpus(self, partition: str | None) -> bool:
        return any(node.gpus for node in in_partition(self._nodes, partition)) or not self._nodes

    def check(self, request: Resources) -> None:
        check_options(request)

    def script(self, job: Job, spec: Spec, run_arguments: Sequence[str]) -> str:
        return batch_script(job, spec, run_arguments)

    def submit(self, job: Job, spec: Spec, run_arguments: Sequence[str]) -> None:
        never = why_impossible(spec.request, self._nodes)
        # The copy has no secrets. Slurm gets the real script on standard input.
        request = dataclasses.replace(spec.request, sbatch=without_secrets(spec.request.sbatch))
        copy = batch_script(job, dataclasses.replace(spec, request=request), without_secrets(run_arguments))
        replace_file(job.script, scrubbed_fields(copy, known_secrets(run_arguments)))
        script, dropped = batch_script(job, spec, run_arguments), overriding_variables(job, spec.request)
        try:
            said = call(["sbatch", "--parsable"], given=script, without=dropped)
        except CommandError as error:
            raise CommandError(f"the job could never start: {never}. {error}" if never else str(error)) from error
        if not (ids := re.findall(r"(?m)^([0-9]+)(?:;.*)?$", said)):
            raise CommandError(f"sbatch printed no job id, but: {said.strip()}")
        job.write_handle(Handle(id=ids[-1]))
        register(job, ids[-1])
        if never:
            say(f"relight: warning: Slurm has taken the job, but it can never start: {never}.")

    def statuses(self, jobs: Sequence[Job]) -> list[SchedulerStatus]:
        queued = commands.queued_jobs(jobs[0].id if len(jobs) == 1 else None)
        return [self._status(job, queued.get(job.id)) for job in jobs]

    def stop(self, job: Job, scheduler: SchedulerStatus, *, force: bool) -> None:
        if force:
            # For a whole job, Slurm turns SIGKILL into SIGTERM and a wait. For a step it does not.
            with suppress(CommandError):
                steps = call(["squeue", "--noheader", "--steps", f"--jobs={job.id}", "--format=%i"]).split()
                call(["scancel", "--signal=KILL", *(step for step in steps if step[-1].isdigit())])
        if force or scheduler.phase == "waiting" or scheduler.is_paused:
            call(["scancel", job.id])
        else:
            with suppress(CommandError):  # It may just have ended, or been requeued. The caller looks again.
                call(["scancel", "--batch", "--signal=USR1", job.id])

    def on_node(self, job: Job, node: str | None, *, terminal: bool) -> list[str]:
        names = commands.node_names(self.statuses([job])[0].nodes or "")
        chosen = {str(index): name for index, name in enumerate(names)} | dict(zip(names, names, strict=True))
        if (name := chosen.get(node or "0")) is None:
            raise CommandError(f"job {job.id} has no node {node}: it runs on {listed(names)}")
        unset = [
            word for variable in os.environ.keys() - commands.outside_any_job().keys() for word in ("-u", variable)
        ]
        step = [f"--jobid={job.id}", "--overlap", "--nodes=1", "--ntasks=1", f"--nodelist={name}"]
        return ["env", *unset, "srun", *step, "--export=ALL", "--quiet", *(["--pty"] if terminal else [])]

    def allocation(self, job: Job) -> SlurmAllocation:
        return SlurmAllocation(job.spec.request)

    def this_node(self) -> tuple[int, str]:
        return int(os.environ.get("SLURM_NODEID", 0)), os.environ.get("SLURMD_NODENAME") or socket.gethostname()

    @functools.cached_property
    def _nodes(self) -> list[SinfoRow]:
        """The cluster's nodes, or none if Slurm does not tell."""
        with suppress(CommandError):
            return commands.sinfo_rows()
        return []

    def _status(self, job: Job, found: SqueueRow | None) -> SchedulerStatus:
        name = job_name(job, job.spec.request)
        if found is None or (found.name != name and job.read_state().ended):  # The id is another job's by now.
            log = _latest_log(job)
            state = next((state for words, state in _LOGGED_STATES.items() if re.search(words, log)), "FAILED")
            if state == "FAILED" and not log:
                return SchedulerStatus(phase="over", cause=None, reason="It left Slurm's queue without having started.")
            return SchedulerStatus(phase="over", cause=_ENDINGS[state][0], reason=_ENDINGS[state][1])
        if found.state in _ENDINGS:
            return SchedulerStatus(phase="over", cause=_ENDINGS[found.state][0], reason=_ENDINGS[found.state][1])
        if found.state in _WAITING:
            return SchedulerStatus(phase="waiting", reason=self._why_waiting(job, found))
        running = SchedulerStatus(phase="running", nodes=found.nodes, time_left_s=found.time_left_s)
        if found.state in ("SUSPENDED", "STOPPED"):
            return dataclasses.replace(running, is_paused=True, reason="Slurm has suspended it.")
        return running

    def _why_waiting(self, job: Job, found: SqueueRow) -> str:
        # The user may have changed these since, with `scontrol update`.
        request = dataclasses.replace(job.spec.request, time_s=found.time_limit_s, partition=found.partition)
        if found.reason not in ("Resources", "Priority") and (never := why_impossible(request, self._nodes)):
            return f"{NEVER}: {never}." + reason_code(found)
        return reason_in_words(found)


def _latest_log(job: Job) -> str:
    """Return the end of what the job's latest start has logged."""
    offset = job.read_state().log_offset
    log = read_tail(job.log, _TAIL_BYTES, offset or 0).decode(errors="replace")
    return log.rpartition("of this job.")[2] if offset is None else log  # The first release recorded no offset.
