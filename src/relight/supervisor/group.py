"""Supervising several ranks. torchrun starts them, anew for each attempt; node 0 decides whether there is another."""

import dataclasses
import os
import signal
import time
from dataclasses import dataclass

from relight.record.checkpoint import list_checkpoints, remove_unfinished
from relight.record.console import say
from relight.record.errors import RecordError
from relight.record.files import shown
from relight.record.folder import RunFolder
from relight.record.history import History, read_history
from relight.record.incident import Incident, Outcome
from relight.record.journal import Journal
from relight.record.launch import Launch, own_program
from relight.record.member import Member
from relight.record.persist import own_checkpoints
from relight.record.slots import SharedMemory
from relight.report.text import ending_text, not_saved_text, resume_advice, saved_text
from relight.supervisor.attempt import Attempts, Ending
from relight.supervisor.death import CRASHES
from relight.supervisor.restart import Fault
from relight.supervisor.signals import REQUESTS_TO_STOP
from relight.supervisor.supervise import KEEPER_WAIT_S, Supervisor
from relight.supervisor.watch import EXIT_CODE_OF_A_HANG, abort

_LEADER_WAIT_S = 1800.0
_POLL_S = 0.2
_SILENT_DEATH_WAIT_S = 60.0


@dataclass(frozen=True, kw_only=True)
class Nodes:
    launch: str
    ranks_each: int
    count: int = 1
    own: int = 0
    master: str = "127.0.0.1"

    def member(self, attempt: int) -> Member:
        """Its rank is the first of this node."""
        return Member(
            rank=self.own * self.ranks_each, size=self.count * self.ranks_each, launch=self.launch, attempt=attempt
        )

    def command(self, launch: Launch, attempt: int, port: int = 0) -> list[str]:
        launch = dataclasses.replace(launch, member=self.member(attempt), reports_itself=False)
        settings = (self.ranks_each, self.count, self.own, self.master, port)
        return [*own_program("relight.trainer.torchrun"), *map(str, settings), *launch.arguments()]


class GroupSupervisor(Supervisor):
    def __init__(self, launch: Launch, journal: Journal, max_restarts: int, nodes: Nodes) -> None:
        super().__init__(launch, journal, SharedMemory([]), max_restarts)
        self._nodes, self._attempt_number = nodes, -1

    def _attempt(self) -> tuple[Outcome, int, Fault | None]:
        self._attempt_number += 1
        member = self._nodes.member(self._attempt_number)
        self._journal.group_started(member.launch, member.attempt, member.size, supervised=True)
        ending = self._attempts.run_launcher(self._nodes.command(self._launch, member.attempt))
        self._journal.move_to(self._journal.folder.followed())
        self._wait_for_stragglers(ending, member)
        ending.drain()
        outcome, exit_code = _how_it_ended(self._history(), ending)
        if outcome == "failed" and ending.exit_code and not self._history().stops:
            self._record_failed_launch(ending)
        history = self._history()
        self._tell(outcome, history)
        return outcome, exit_code, self._fault(history) if outcome == "failed" and history.stops else None

    def _wait_for_stragglers(self, ending: Ending, member: Member) -> None:
        """There are none, unless torchrun or a rank's parent was killed."""
        history = self._history()
        if ending.exit_code and -ending.exit_code not in REQUESTS_TO_STOP:
            abort(Journal(self._journal.folder, member))
        for process in history.processes:
            if process.pid != os.getpid():
                process.wait(_SILENT_DEATH_WAIT_S)
        for keeper in self._history().keepers:
            keeper.wait(KEEPER_WAIT_S)
        remove_unfinished(self._journal.folder)

    def _record_failed_launch(self, ending: Ending) -> None:
        from relight.diagnose.logs.explain import explain_text

        found = explain_text(ending.output.tail())
        how = f"signal {-ending.exit_code}" if ending.exit_code < 0 else f"exit code {ending.exit_code}"
        incident = Incident(
            cause=found.cause or "killed",
            certain=found.certain if found.cause else True,
            step=self._history().steps,
            rank=None,
            summary=f"torchrun ended with {how}.",
            details=[f"> {line}" for line in found.evidence],
            advice=found.advice if found.cause else [],
        )
        self._journal.incident(incident)

    def _tell(self, outcome: Outcome, history: History) -> None:
        folder = self._journal.folder
        checkpoint = next(iter(own_checkpoints(folder)), None)
        saved = saved_text(checkpoint) if checkpoint else not_saved_text(history.not_saved) if history.not_saved else ""
        if outcome == "failed" and history.stops:
            stops = history.stops[:1] + [each for each in history.stops[1:3] if each.step == history.stops[0].step]
            say("\n" + ending_text(stops, saved, self._nodes.member(0).size))
        elif outcome == "interrupted":
            advice = resume_advice(self._launch.program, folder) if history.resumable and checkpoint else ""
            say("\n".join(filter(None, [f"relight: stopped at step {history.steps}", saved, advice])))

    def _fault(self, history: History) -> Fault:
        root, checkpoints = history.stops[0], list_checkpoints(self._journal.folder)[0]
        rank = history.group.ranks[root.rank] if history.group and root.rank is not None else None
        return Fault(
            incident=root,
            crashed=bool(rank and rank.exit_code and -rank.exit_code in CRASHES and root.file is None),
            under_way=history.under_way,
            batch=rank.batch if rank else None,
            saved_step=next((each.step for each in checkpoints if each.resumable), 0),
        )

    def _diagnose(self, fault: Fault) -> None:
        """A replay is one process, and the script would wait for the others."""


def follow(launch: Launch, nodes: Nodes) -> int:
    """On the nodes but the first. Returns the run's exit code. Raises RecordError if node 0 does not come."""
    folder, attempts, done = RunFolder.at(launch.folder), None, -1
    deadline = time.monotonic() + _LEADER_WAIT_S
    while not (attempts and attempts.told_to_stop and time.monotonic() > deadline):
        history = read_history(folder.followed())
        group = history.group if history.group and history.group.launch == nodes.launch else None
        if group and history.outcome:
            return history.exit_code or 0
        if group and group.port and group.attempt > done and not (attempts and attempts.told_to_stop):
            attempts = attempts or Attempts(folder.path / f"output-node-{nodes.own}.log")
            done = group.attempt
            attempts.run_launcher(
                nodes.command(launch.again(folder.path) if done else launch, done, group.port)
            ).drain()
            deadline = time.monotonic() + (_SILENT_DEATH_WAIT_S if attempts.told_to_stop else _LEADER_WAIT_S)
        elif time.monotonic() > deadline or (attempts and not history.live):
            raise RecordError(f"node 0 does not answer in {shown(folder.path)}. All nodes must see that folder.")
        time.sleep(_POLL_S)
    return -signal.SIGTERM


def _how_it_ended(history: History, ending: Ending) -> tuple[Outcome, int]:
    """With the exit code of the rank that failed first."""
    group = history.group
    if group is None or (group.outcome is None and not history.stops):
        return "interrupted" if -ending.exit_code in REQUESTS_TO_STOP else "failed", ending.exit_code or 1
    outcome = "failed" if history.stops else group.outcome or "failed"
    if history.stops and history.stops[0].ranks:
        return outcome, EXIT_CODE_OF_A_HANG
    first = [each.rank for each in history.stops[:1] if each.rank is not None] + group.left_early
    codes = (group.ranks[rank].exit_code for rank in first)
    return outcome, next(filter(None, codes), 0 if outcome == "finished" else 1)
