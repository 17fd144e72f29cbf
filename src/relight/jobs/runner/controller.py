"""Sees a job through one start: waits for resources, prepares the nodes, trains, and requeues."""

import os
import signal
import subprocess
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from relight.incidents.incident import Incident
from relight.jobs.backends.kubernetes.volume import build_in_pod
from relight.jobs.backends.registry import backend_of
from relight.jobs.envs.python_env import own_command
from relight.jobs.finalize import is_unended, job_incident, last_lines, lives_here, record_end
from relight.jobs.job import Job, NodeState
from relight.jobs.provenance import git_state
from relight.jobs.runner import node_agent
from relight.jobs.runner.mirror_sync import MirrorSync
from relight.jobs.runner.requeue import RequeuePolicy
from relight.record.events.reader import read_run_state
from relight.record.events.writer import EventWriter
from relight.report.text import ending_text
from relight.util.console import say
from relight.util.errors import CommandError
from relight.util.process import shell_exit_code

_POLL_S = 0.25
_RETRY_EVERY_S = 1.0
_MIRROR_BEFORE_REQUEUE_S = 60.0


class JobController:
    """The first process of a job, which `entry.py` calls the head. It owns the job's `State`."""

    def __init__(self, job: Job, launcher: Sequence[str], run_arguments: Sequence[str]) -> None:
        self._job, self._launcher, self._run_arguments = job, launcher, run_arguments
        self._terminated = self._signalled = self._time_is_up = False
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            signal.signal(number, self._note_signal)
        self._cancelled = job.is_cancelled
        self._state, self._allocation = job.read_state(), backend_of(job).allocation(job)
        self._requeue = RequeuePolicy(job, self._allocation)
        self._mirror_sync = MirrorSync(job, self._note_mirror)

    def run(self) -> int:
        """Run this start of the job, and return the exit code."""
        self._state.starts, self._state.stop_reason = self._state.starts + 1, None
        self._state.outcome, self._state.warnings, self._state.log_offset = None, [], 0
        if self._state.starts > 1:
            with suppress(OSError):
                self._state.log_offset = self._job.log.stat().st_size
            say(f"relight: start {self._state.starts} of this job.")
            if not self._requeue.may_start_again():
                return self._end()
        self._note_activity(None)
        EventWriter(self._job.run).queued()
        self._run_phases()
        stop = self._allocation.stop_reason()
        stop = "timed-out" if stop == "none" and self._time_is_up else stop
        self._state.stop_reason = stop
        if stop == "cancelled":  # Slurm forgets that after some minutes.
            with suppress(OSError):
                self._job.mark_cancelled()
        requeues, self._state.fruitless_starts, _ = self._requeue.decide(stop, self._state.fruitless_starts)
        self._finish_mirror(in_a_hurry=requeues and stop != "requeued")
        if requeues:
            self._note_activity("It is going back into the queue.")
            if self._requeue.requeue(stop):
                return 0
        code = self._end()
        if stop == "requeued" or self._cancelled:
            self._allocation.withdraw()
        return code

    def _run_phases(self) -> None:
        try:
            for phase in (self._wait_for_resources, self._fetch_from_mirror, self._build, self._prepare, self._train):
                if not self._should_stop():
                    phase()
        except _Failed as failure:
            record_end(self._job, failure.incident, 1)
            say(ending_text([failure.incident], ""))
        finally:
            self._allocation.release()
        if is_unended(read_run_state(self._job.run)):
            record_end(self._job, None)

    def _wait_for_resources(self) -> None:
        while not self._should_stop() and (why := self._allocation.acquire()):
            self._note_activity(why)
            time.sleep(_RETRY_EVERY_S)
        self._state.variables = self._allocation.variables()
        os.environ.update(self._state.variables)
        self._note_activity(None)

    def _fetch_from_mirror(self) -> None:
        def progress(text: str, _share: float | None = None) -> None:
            self._note_activity(text)
            if self._should_stop():
                raise CommandError("the job was stopped")

        try:
            self._mirror_sync.fetch(progress)
        except CommandError as error:
            if not self._should_stop():
                raise _Failed(job_incident("exception", f"The mirror cannot be used: {error}")) from error
        self._note_activity(None)

    def _build(self) -> None:
        """Install the requirements of a job on Kubernetes. Before it has started, nobody knows its image's Python."""
        if self._job.spec.request.pods and self._job.spec.runtime.overlay and not self._job.environment.exists():
            self._note_activity("It is installing its requirements.")
            try:
                build_in_pod(self._job)
            except CommandError as error:
                failure = job_incident("exception", f"The job's requirements cannot be installed: {error}")
                raise _Failed(failure.with_details(*last_lines(self._job))) from error
            self._note_activity(None)

    def _prepare(self) -> None:
        spec = self._job.spec
        now = git_state(spec.program.cwd or ".") if spec.git and not spec.pinned else None
        if spec.git and now and now["commit"] != spec.git.get("commit"):
            self._warn(
                f"The code is at commit {now['commit']} now, and was at {spec.git.get('commit')} when submitted."
            )
        for node in range(spec.request.nodes):
            self._job.write_node(node, NodeState())
        nodes = self._on_each_node("prepare")
        self._wait(nodes, nodes.terminate)
        states = self._job.read_nodes()
        for state in states:
            for warning in state.warnings:
                self._warn(f"On {state.name}: {warning}")
        for state in states:
            if state.incident:
                incident = Incident.from_json(state.incident)
                raise _Failed(incident.with_details(f"That was on {state.name}, before training began."))
        if nodes.returncode:
            self._fail_unless_stopped("The nodes could not be prepared")

    def _train(self) -> None:
        self._requeue.note_start()
        nodes = self._on_each_node("train")
        self._mirror_sync.start()
        node_agent.tell(nodes, node_agent.orders(self._run_arguments, self._allocation.first_node(), uuid.uuid4().hex))
        self._wait(nodes, lambda: node_agent.tell(nodes, node_agent.STOP))
        run_state = read_run_state(self._job.run)
        while lives_here(run_state) and not self._launcher and not self._terminated:  # Only its supervisor was killed.
            time.sleep(_RETRY_EVERY_S)
            run_state = read_run_state(self._job.run)
        if is_unended(run_state):
            what = "did not start" if run_state.queued else "ended without a record"
            self._fail_unless_stopped(f"Training {what} (exit code {nodes.returncode})")

    def _on_each_node(self, role: str) -> "subprocess.Popen[bytes]":
        launcher = [*self._launcher, *self._allocation.launcher_options(role)]
        try:
            return subprocess.Popen([*launcher, *own_command(role, self._job.path)], stdin=subprocess.PIPE)
        except OSError as error:
            raise _Failed(job_incident("exception", f"The job cannot start its processes: {error}")) from error

    def _wait(self, nodes: "subprocess.Popen[bytes]", stop: Callable[[], None]) -> None:
        while nodes.poll() is None and not self._should_stop():
            time.sleep(_POLL_S)
        if nodes.poll() is None:
            say(f"relight: stopping the job: {self._why_stopping()}.")
            stop()
        while nodes.poll() is None and not self._terminated:
            time.sleep(_POLL_S)
        if nodes.poll() is None:
            self._requeue.requeue_early()
        nodes.wait()

    def _should_stop(self) -> bool:
        signalled, self._signalled = self._signalled, False
        self._cancelled = self._cancelled or (signalled and self._job.is_cancelled)
        if not (self._cancelled or self._time_is_up or self._terminated):
            self._time_is_up = self._allocation.is_time_up(signalled=signalled)
        return self._cancelled or self._time_is_up or self._terminated

    def _why_stopping(self) -> str:
        if self._cancelled:
            return "it is cancelled"
        return "its time is nearly up" if self._time_is_up else "it got SIGTERM"

    def _finish_mirror(self, *, in_a_hurry: bool) -> None:
        """Wait for the last upload, but not so long that it costs the requeue. The next start makes up for it."""
        deadline = time.monotonic() + _MIRROR_BEFORE_REQUEUE_S
        if self._job.spec.mirror:
            self._note_activity("It is copying the last checkpoint to the mirror.")
            self._mirror_sync.finish(lambda: in_a_hurry and (self._terminated or time.monotonic() > deadline))

    def _fail_unless_stopped(self, what: str) -> None:
        self._terminated |= self._allocation.stop_reason() != "none"  # A preemption signals only the nodes.
        self._cancelled |= self._job.is_cancelled  # So does a forced cancel, at first.
        if not self._should_stop():
            raise _Failed(job_incident("exception", f"{what}.").with_details(*last_lines(self._job)))

    def _end(self) -> int:
        run_state = read_run_state(self._job.run)
        self._state.outcome = run_state.outcome or "failed"
        self._note_activity(None)
        return shell_exit_code(run_state.exit_code or int(run_state.outcome != "finished"))

    def _note_signal(self, number: int, _frame: object) -> None:
        self._signalled |= number == signal.SIGUSR1
        self._terminated |= number != signal.SIGUSR1

    def _note_activity(self, activity: str | None) -> None:
        self._state.activity = activity
        self._job.write_state(self._state)

    def _note_mirror(self, step: int | None, problem: str | None) -> None:
        self._state.mirrored_step, self._state.mirror_problem = step, problem
        self._job.write_state(self._state)

    def _warn(self, warning: str) -> None:
        say(f"relight: warning: {warning}")
        self._state.warnings.append(warning)
        self._job.write_state(self._state)


class _Failed(Exception):
    def __init__(self, incident: Incident) -> None:
        self.incident = incident


def main(arguments: Sequence[str]) -> int:
    path, *rest = arguments
    split = rest.index("--")
    return JobController(Job(Path(path)), rest[:split], rest[split + 1 :]).run()
