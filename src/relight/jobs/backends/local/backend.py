"""Runs jobs on this machine as detached processes, which needs no set-up."""

import dataclasses
import os
import shlex
import signal
import socket
import subprocess
from collections.abc import Sequence
from contextlib import suppress

import psutil

from relight.jobs.backends.base import SchedulerStatus
from relight.jobs.backends.local import queue
from relight.jobs.backends.local.allocation import LocalAllocation
from relight.jobs.backends.local.gpus import usable_gpus
from relight.jobs.envs.python_env import own_command
from relight.jobs.index import register_numbered
from relight.jobs.job import Handle, Job, Spec
from relight.jobs.request import Resources
from relight.record.events.reader import read_run_state
from relight.util.errors import CommandError
from relight.util.format import counted, listed
from relight.util.process import ProcessId, kill_all


class LocalBackend:
    """The `Backend` for this machine."""

    id_pattern = r"local-[0-9]+"
    options: tuple[str, ...] = ("container",)
    poll_interval_s = 0.0

    def has_gpus(self, partition: str | None) -> bool:
        return bool(usable_gpus())

    def check(self, request: Resources) -> None:
        if request.gpu_type and request.gpus > len(usable_gpus(request.gpu_type)) and (others := usable_gpus()):
            raise CommandError(
                f"the job could never start: it asks for {counted(request.gpus, 'GPU')} of type {request.gpu_type}, "
                f"and this machine has {listed([gpu.name or 'one of unknown type' for gpu in others])}"
            )
        if request.gpus and request.gpus > (usable := len(usable_gpus())):
            selection = os.environ.get("CUDA_VISIBLE_DEVICES")
            raise CommandError(
                f"the job could never start: it asks for {counted(request.gpus, 'GPU')}, and this machine has "
                + (str(usable) if usable else "no NVIDIA GPU that answers")
                + (f" under CUDA_VISIBLE_DEVICES={selection}" if selection is not None else "")
                + ("" if usable else ". --gpus 0 runs it without waiting for one, and `relight doctor` says more.")
            )

    def script(self, job: Job, spec: Spec, run_arguments: Sequence[str]) -> str:
        command = shlex.join(own_command("head", job.path, "--", *run_arguments))
        return f"#!/bin/sh\ncd {shlex.quote(spec.program.cwd or '.')} || exit\nexec {command}\n"

    def submit(self, job: Job, spec: Spec, run_arguments: Sequence[str]) -> None:
        job_id = register_numbered(job, "local")
        # The submitter stands in for the controller at first, so that the ticket counts from now on.
        job.write_handle(Handle(id=job_id, process=dataclasses.asdict(ProcessId.current())))
        if spec.request.gpus:
            queue.enter(job, usable_gpus(spec.request.gpu_type), is_claim=False)
        with job.log.open("ab") as log:
            controller = subprocess.Popen(
                own_command("head", job.path, "--", *run_arguments),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # So that it outlives the terminal.
                preexec_fn=lambda: signal.signal(signal.SIGUSR1, signal.SIG_IGN),  # Until it has its handler.
            )
        job.write_handle(Handle(id=job_id, process=dataclasses.asdict(ProcessId.with_id(controller.pid))))

    def statuses(self, jobs: Sequence[Job]) -> list[SchedulerStatus]:
        return list(map(_status, jobs))

    def stop(self, job: Job, scheduler: SchedulerStatus, *, force: bool) -> None:
        controller = queue.controller_of(job)
        _must_be_here(job, controller)
        supervisor = read_run_state(job.run).processes[:1] if scheduler.phase == "running" else []
        for target in [controller] if controller and not force else [controller, *supervisor]:
            if not (target and target.runs_here()):
                continue
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(target.pid)
                if force:  # The checkpoint writer is nobody's child, and stays to write the last snapshot.
                    kill_all([process, *process.children(recursive=True)])
                else:
                    process.send_signal(signal.SIGUSR1 if controller else signal.SIGTERM)

    def on_node(self, job: Job, node: str | None, *, terminal: bool) -> list[str]:
        _must_be_here(job, queue.controller_of(job))
        if node not in (None, "0", socket.gethostname()):
            raise CommandError(f"job {job.id} has no node {node}: it runs on {socket.gethostname()} alone")
        return []

    def allocation(self, job: Job) -> LocalAllocation:
        return LocalAllocation(job)

    def this_node(self) -> tuple[int, str]:
        return 0, socket.gethostname()


def _status(job: Job) -> SchedulerStatus:
    if not queue.is_alive(job):
        return SchedulerStatus(phase="over")
    state, controller = job.read_state(), queue.controller_of(job)
    if controller and job.spec.request.gpus and not state.variables:
        return SchedulerStatus(phase="waiting", reason=state.activity or "It is looking for free GPUs.")
    return SchedulerStatus(phase="running", nodes=controller.host if controller else socket.gethostname())


def _must_be_here(job: Job, controller: ProcessId | None) -> None:
    if controller and controller.host != socket.gethostname():
        raise CommandError(f"job {job.id} runs on {controller.host}: give this command there")
