"""The first process of each of a job's pods. It runs the controller's tasks, and in pod 0 the controller itself.

When a pod is taken away, all ranks save. Only that pod ends: the others keep their nodes, and wait for its replacement.
"""

import json
import os
import signal
import subprocess
import tempfile
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from relight.jobs.backends.kubernetes.manifests import EXIT_CODE_OF_A_KILL, EXIT_CODE_TO_RESTART
from relight.jobs.backends.kubernetes.roster import POLL_S, PodFiles, PodState, Roster, Task
from relight.jobs.backends.registry import backend_of
from relight.jobs.envs.python_env import ENTRY, own_command
from relight.jobs.job import Job
from relight.jobs.logs import LogCopier
from relight.jobs.runner import node_agent
from relight.report.report import Report
from relight.util.console import say
from relight.util.errors import RecordError
from relight.util.format import listed
from relight.util.process import kill_all, shell_exit_code

_BEAT_EVERY_S = 5.0
_ASSEMBLY_WAIT_S = 900.0  # Two jobs that are each half placed would otherwise block each other for ever.
_ORPHAN_WAIT_S = 60.0  # for a task whose controller is gone
_FIRST_POD_WAIT_S = 20.0
_CERTIFICATES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem")
_TERMINATION_LOG, _MAX_MESSAGE_BYTES = Path("/dev/termination-log"), 4000


class Member:
    """Reports to pod 0 through the `PodState`, which it owns, and runs the tasks of the start that it belongs to."""

    def __init__(self, job: Job, index: int, run_arguments: Sequence[str]) -> None:
        self._job, self._files, self._index, self._run_arguments = job, PodFiles(job), index, list(run_arguments)
        self.state = PodState(token=uuid.uuid4().hex)
        self.process: subprocess.Popen[bytes] | None = None
        self._task, self._output = Task(), LogCopier(Path(os.devnull))
        self._stopped_at: float | None = None
        self._written = PodState()

    def step(self, roster: Roster, *, is_leaving: bool) -> None:
        task = self._files.task()
        self.state.is_leaving, self.state.beat = is_leaving, int(time.monotonic() / _BEAT_EVERY_S)
        if self.process:
            is_orphan = roster.start not in ("", self._task.start)
            self._follow(self.process, stop=is_leaving or is_orphan or task.is_stopped, is_orphan=is_orphan)
        elif not is_leaving:
            self.state.start = roster.start
            if self.state.token in roster.members and task.start == roster.start and task.id != self.state.task:
                self._begin(task)
        if self._written != self.state:
            self._written = PodState(**vars(self.state))
            self._files.write(self._index, self.state)

    def _begin(self, task: Task) -> None:
        self._task, self._stopped_at, self.state.task, self.state.exit_code = task, None, task.id, None
        self._output = LogCopier(self._files.output(self._index, task.id))
        with self._output.open_to_append() as output:
            command = own_command(task.role, self._job.path)
            self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output)
        if task.orders:  # The arguments may hold credentials, and so never pass through the volume.
            sent = json.loads(task.orders)
            node_agent.tell(self.process, node_agent.orders(self._run_arguments, sent["first_node"], sent["launch"]))

    def _follow(self, process: "subprocess.Popen[bytes]", *, stop: bool, is_orphan: bool) -> None:
        code = process.poll()
        if self._index:  # Pod 0 shows the whole job's log.
            self._output.copy(is_last=code is not None)
        if code is not None:
            self.process, self.state.exit_code = None, shell_exit_code(code)
        elif stop and self._stopped_at is None:
            self._stopped_at = time.monotonic()
            node_agent.tell(process, node_agent.STOP) if self._task.orders else process.terminate()
        elif is_orphan and self._stopped_at and time.monotonic() > self._stopped_at + _ORPHAN_WAIT_S:
            kill_all(psutil.Process(process.pid).children(recursive=True))


class Leader:
    """Starts a controller once all pods are ready, and stops it if one goes. It owns the `Roster`."""

    def __init__(self, job: Job) -> None:
        self._job, self._files, self._log = job, PodFiles(job), LogCopier(job.log, from_end=True)
        self._roster = Roster(start=uuid.uuid4().hex)
        self.process: subprocess.Popen[bytes] | None = None
        self.crash: int | None = None  # the exit code of a controller that has died

    def step(self, *, is_leaving: bool) -> Roster:
        roster = self._roster
        if self.process is None:
            pods = self._files.pods()
            are_ready = all(pod.start == roster.start and not pod.is_leaving for pod in pods)
            if are_ready and not (is_leaving or roster.members):
                self._begin([pod.token for pod in pods])
        elif (code := self.process.poll()) is not None:
            self.process = None
            if roster.is_broken or self._files.missing(roster):
                self._roster = Roster(start=uuid.uuid4().hex)
            elif not self._job.read_state().ended:  # Its time is up, unless it has died.
                roster.is_dismissed, self.crash = code == 0, shell_exit_code(code) or None
        elif not roster.is_broken and (missing := self._files.missing(roster)) and not self._job.read_state().ended:
            self._interrupt(self.process, missing)
        if self._files.roster() != self._roster:
            self._files.write("roster", self._roster)
        self._log.copy(is_last=self.process is None)
        return self._roster

    def _begin(self, members: list[str]) -> None:
        self._roster.members = members
        self._files.write("roster", self._roster)
        command = own_command("head", self._job.path, *own_command("pods", self._job.path), "--")
        with self._log.open_to_append() as log:
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def _interrupt(self, controller: "subprocess.Popen[bytes]", missing: list[int]) -> None:
        self._roster.is_broken = True
        self._files.write("roster", self._roster)
        if not self._job.is_cancelled:
            with suppress(OSError), self._log.open_to_append() as log:
                log.write(f"relight: the job loses pod {listed(missing)}.\n".encode())
        controller.send_signal(signal.SIGUSR1 if self._job.is_cancelled else signal.SIGTERM)


class PodProcess:
    """Drives the pod's `Member` and any `Leader`, and decides when the pod ends, and with which exit code."""

    def __init__(self, job: Job, run_arguments: Sequence[str]) -> None:
        self._job, self._files, self._is_leaving = job, PodFiles(job), False
        signal.signal(signal.SIGTERM, self._note_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        index, _ = backend_of(job).this_node()
        self._member, self._leader = Member(job, index, run_arguments), None if index else Leader(job)

    def run(self) -> int:
        member, leader, last_as_member = self._member, self._leader, time.monotonic()
        while not self._files.is_killed:
            is_over = not (leader and leader.process) and (self._job.read_state().ended or self._job.is_cancelled)
            is_leaving = self._is_leaving or is_over
            roster = leader.step(is_leaving=is_leaving) if leader else self._files.roster()
            is_member = member.state.token in roster.members
            member.step(roster, is_leaving=is_leaving)
            last_as_member = time.monotonic() if is_member else last_as_member
            if leader and leader.crash:
                return leader.crash
            if not (member.process or (leader and leader.process)):
                if self._job.read_state().ended or is_over:
                    return self._end()
                if is_leaving or (is_member and roster.is_dismissed):
                    return EXIT_CODE_TO_RESTART
                if time.monotonic() > last_as_member + _ASSEMBLY_WAIT_S and not self._is_leaving:
                    say("relight: the other pods have not come, so this one gives up its node for now.")
                    self._is_leaving = True
            self._reap_orphans()
            time.sleep(POLL_S)
        return 1

    def _end(self) -> int:
        """Leave the diagnosis in the pod's status, and return the exit code that finishes or fails the Job."""
        state, code = self._job.read_state(), 1
        with suppress(OSError, RecordError):
            report = Report.of(self._job.run)
            code = shell_exit_code(report.run_state.exit_code or 1)
            _TERMINATION_LOG.write_text(_final_report(report))
        if state.outcome == "finished":
            return 0
        # The first pod to fail is kept, with its log, and the others are deleted. Pod 0 has the whole log.
        deadline = time.monotonic() + _FIRST_POD_WAIT_S
        while not (self._leader or self._is_leaving) and time.monotonic() < deadline:
            time.sleep(POLL_S)
        return 1 if code in (EXIT_CODE_TO_RESTART, EXIT_CODE_OF_A_KILL) else code

    def _reap_orphans(self) -> None:
        """Wait for what has ended after its parent, as the first process of a container has to."""
        own = {each.process.pid for each in (self._member, self._leader) if each and each.process}
        with suppress(ChildProcessError):
            while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) and ended.si_pid not in own:
                os.waitpid(ended.si_pid, 0)

    def _note_signal(self, _number: int, _frame: object) -> None:
        self._is_leaving = True


def _final_report(report: Report) -> str:
    """Return the chief fields of the report as JSON, in as many bytes as Kubernetes keeps."""
    whole = report.to_json()
    fields = {name: whole[name] for name in ("status", "steps", "restarts", "checkpoint", "exit_code")}
    first = [incident.to_json() for incident in report.stops_first[:1] if incident.action == "stopped"]
    brief = [each | {"summary": each["summary"][:500], "details": (), "samples": None} for each in first]
    forms = (json.dumps(fields | {"incidents": incidents}) for incidents in (first, brief, []))
    return next((form for form in forms if len(form) <= _MAX_MESSAGE_BYTES), "")


def main(arguments: Sequence[str]) -> int:
    path, _, *run_arguments = arguments
    # The pod has the submitter's user id, for which the image may have no name and no home.
    os.environ.setdefault("USER", str(os.getuid()))
    if not os.access(os.path.expanduser("~"), os.W_OK):
        with suppress(OSError):
            os.environ["HOME"] = tempfile.mkdtemp(prefix="home-")
    # Nor may it have root certificates, without which obstore refuses even plain HTTP.
    if (lent := ENTRY.parents[2] / "botocore/cacert.pem").exists() and not any(map(os.path.exists, _CERTIFICATES)):
        os.environ.setdefault("SSL_CERT_FILE", str(lent))
    job = Job(Path(path))
    os.chdir(job.spec.program.cwd or ".")
    return PodProcess(job, run_arguments).run()
