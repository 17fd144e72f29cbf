"""The parent of one rank's trainer: it keeps its log, watches it, and records how it ended. It restarts nothing."""

import contextlib
import dataclasses
import json
import os
import signal
import time

from relight.record.console import say
from relight.record.errors import RecordError
from relight.record.folder import RunFolder
from relight.record.group import Group
from relight.record.history import SILENCE_LIMIT_S, History, history_if_readable
from relight.record.incident import Incident, Outcome, is_echo
from relight.record.journal import Journal, read_steps_passed
from relight.record.launch import Launch
from relight.record.persist import close_out
from relight.record.process import Process, die_with_parent
from relight.record.pulse import read_pulse
from relight.record.slots import SharedMemory
from relight.report.text import ending_text
from relight.supervisor.attempt import Attempts, Ending
from relight.supervisor.death import death_by_signal, name_batch, worker_out_of_memory
from relight.supervisor.signals import REQUESTS_TO_STOP
from relight.supervisor.supervise import KEEPER_WAIT_S
from relight.supervisor.watch import EXIT_CODE_OF_A_HANG, abort, is_aborted

LAUNCH_VARIABLE = "_RELIGHT_LAUNCH"  # torchrun would read `$` in an argument as a macro.
# For the rank at fault to say so itself, or for the others to stop in good order.
_GRACE_S = 5.0
_POLLS_S = (0.02, 1.0)


class RankParent:
    def __init__(self, launch: Launch, journal: Journal) -> None:
        assert journal.member
        self._member, self._journal = journal.member, journal
        self._memory = SharedMemory.create()
        self._memory.set_inheritable(True)
        self._launch = dataclasses.replace(launch, member=journal.member, shared_memory=self._memory.descriptors)
        log = journal.folder.rank_output(journal.rank)
        with contextlib.suppress(OSError):
            log.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._attempts = Attempts(log)

    def run(self) -> int:
        """Returns the trainer's exit code, or minus the signal that ended it."""
        ending = self._attempts.run_trainer(self._launch, self._journal, self._memory)
        self._journal.move_to(self._journal.folder.followed())
        ending.drain()
        exit_code = EXIT_CODE_OF_A_HANG if ending.given_up and ending.exit_code == -signal.SIGKILL else ending.exit_code
        if exit_code != ending.exit_code and self._group().ranks[self._member.rank].outcome:
            exit_code = 1  # It had failed by itself, and was stuck on its way out.
        outcome = self._record(ending, exit_code)
        if outcome == "failed" and not self._group().has_echoed(self._member.rank):
            abort(self._journal)
        if keeper := self._group().ranks[self._member.rank].keeper:
            keeper.wait(KEEPER_WAIT_S)
        if not self._launch.reports_itself:
            self._wait_for_the_others(outcome)
        try:
            close_out(self._memory, self._journal.folder, self._member.rank)
        except RecordError as problem:
            self._journal.not_saved(str(problem))
        return exit_code

    def _history(self) -> History:
        return history_if_readable(self._journal.folder)

    def _group(self) -> Group:
        member = self._member
        return self._history().group or Group(launch=member.launch, attempt=0, size=member.size, supervised=False)

    def _record(self, ending: Ending, exit_code: int) -> Outcome:
        rank, group = self._member.rank, self._group()
        own, aborted = group.ranks[rank].outcome, ending.given_up or is_aborted(self._journal)
        outcome: Outcome = "finished" if exit_code == 0 else "failed"
        if own in ("interrupted", "failed"):
            outcome = own
        elif -exit_code in REQUESTS_TO_STOP:
            outcome = "interrupted"
        if exit_code < 0 and outcome == "failed" and own != "failed" and not aborted and not group.has_echoed(rank):
            self._report(self._death(ending))
        for stop in self._history().stops[-1:] if ending.oom_killed else ():
            if stop.rank == rank and (better := worker_out_of_memory(stop)):
                self._journal.diagnosed(dataclasses.replace(better, rank=rank))
        batch = self._memory.batch_in_hand().get("number")
        self._journal.ended(outcome, exit_code, batch=batch, aborted=aborted and own is None)
        return outcome

    def _death(self, ending: Ending) -> Incident:
        steps = read_steps_passed(self._journal.folder, self._member.rank)
        incident = death_by_signal(-ending.exit_code, steps, ending.output.tail(), ending.oom_killed)
        name_batch(incident, -ending.exit_code, self._memory.batch_in_hand())
        return dataclasses.replace(incident, rank=self._member.rank)

    def _report(self, incident: Incident) -> None:
        if is_echo(incident):
            self._journal.echo(incident)
            return
        self._journal.incident(incident)
        if self._launch.reports_itself:
            say(ending_text([incident], "", self._member.size))

    def _wait_for_the_others(self, outcome: Outcome) -> None:
        """This rank's older snapshot is needed after all, should another rank die before it has taken the newest."""
        began, told = time.monotonic(), None
        while True:
            history, waited_s = self._history(), time.monotonic() - began
            ranks = history.group.ranks if history.group else {}
            left = [rank for rank in range(self._member.size) if rank not in ranks or ranks[rank].exit_code is None]
            if outcome != "finished" and left and (history.stops or waited_s > _GRACE_S):
                abort(self._journal)
            if self._attempts.told_to_stop:
                told = told or time.monotonic()
            if not history.group or all(self._is_lost(rank, waited_s) for rank in left):
                return
            if told and time.monotonic() - told > 2 * _GRACE_S:
                return
            time.sleep(min(max(waited_s / 10, _POLLS_S[0]), _POLLS_S[1]))

    def _is_lost(self, rank: int, waited_s: float) -> bool:
        pulse = read_pulse(self._journal.folder, rank, self._member.attempt_name)
        if pulse is None or pulse.state in ("dead", "finished"):  # Its end could not be recorded, or is just about to.
            return waited_s > (_GRACE_S if pulse else SILENCE_LIMIT_S)
        return pulse.state == "lost"


def main() -> None:
    """What torchrun starts for `relight run --nproc`. It exits 0, or torchrun would end the others as they save."""
    torchrun, arguments = json.loads(os.environ.pop(LAUNCH_VARIABLE))
    die_with_parent(torchrun, signal.SIGTERM)
    launch = Launch.from_arguments(arguments, os.getcwd())
    assert launch.member
    member = dataclasses.replace(launch.member, rank=int(os.environ["RANK"]))
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(member.attempt)
    journal = Journal(RunFolder.at(launch.folder).followed(), member)
    journal.joined(Process.current())
    RankParent(launch, journal).run()
