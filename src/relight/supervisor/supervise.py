"""Running the trainer to its end: recording how each attempt ended, saving its snapshot, and restarting it."""

import contextlib
import math
import os
import resource
import signal
import sys
from typing import NoReturn

from relight.record.checkpoint import POSITION, list_checkpoints
from relight.record.console import say
from relight.record.errors import RecordError
from relight.record.failed_batch import FailedBatch, forget_failed_batch, write_failed_batch
from relight.record.history import History, history_if_readable
from relight.record.incident import Incident, Outcome
from relight.record.journal import Journal
from relight.record.launch import Launch
from relight.record.persist import close_out
from relight.record.slots import SharedMemory
from relight.report.text import ending_text, not_saved_text, resume_advice, saved_text
from relight.supervisor.attempt import Attempts, Ending
from relight.supervisor.death import CRASHES, death_by_signal, name_batch, worker_out_of_memory
from relight.supervisor.restart import Fault, Restarts
from relight.supervisor.signals import REQUESTS_TO_STOP
from relight.supervisor.spare import Spares
from relight.supervisor.watch import EXIT_CODE_OF_A_HANG

KEEPER_WAIT_S = 3600.0
_REPLAY_LIMIT_S = 600.0


class Supervisor:
    def __init__(
        self, launch: Launch, journal: Journal, memory: SharedMemory, max_restarts: int, spare_after_s: float = math.inf
    ) -> None:
        self._launch, self._journal, self._memory = launch, journal, memory
        self._spares = Spares(spare_after_s if max_restarts else math.inf)
        self._attempts = Attempts(journal.folder.output, self._spares if sys.platform == "linux" else None)
        self._restarts = Restarts(max_restarts)

    def run(self) -> int:
        """Returns the last exit code, or minus the signal that ended the trainer."""
        while True:
            outcome, exit_code, fault = self._attempt()
            if outcome == "finished" and self._history().resumable and self._attempts.told_to_stop:
                outcome = "interrupted"  # The script's own handler has ended it in good order.
            if fault is None or not self._restart(fault):
                self._spares.dismiss()
                self._journal.ended(outcome, exit_code)
                return exit_code
            self._launch = self._launch.again(self._journal.folder.path)

    def _attempt(self) -> tuple[Outcome, int, Fault | None]:
        self._memory.note_batch({})
        ending = self._attempts.run_trainer(self._launch, self._journal, self._memory)
        self._journal.move_to(self._journal.folder.followed())
        history = self._account_for(ending)
        exit_code = EXIT_CODE_OF_A_HANG if ending.given_up else ending.exit_code
        outcome = "failed" if ending.given_up else _outcome(exit_code, history)
        if outcome == "failed" and ending.was_spare and not history.under_way and not self._attempts.told_to_stop:
            say("relight: the script did not start in the spare interpreter. Restarting it in a new one.")
            self._spares.give_up()
            self._journal.restarted(None)
            return self._attempt()
        if outcome != "failed" or not history.stops:
            return outcome, exit_code, None
        fault = Fault(
            incident=history.stops[0],
            crashed=-exit_code in CRASHES and history.outcome is None,
            under_way=history.under_way,
            batch=self._memory.batch_in_hand().get("number"),
            saved_step=self._saved_step(),
        )
        return outcome, exit_code, fault

    def _history(self) -> History:
        return history_if_readable(self._journal.folder)

    def _account_for(self, ending: Ending) -> History:
        """Say and record what the trainer could not."""
        history = self._history()
        if history.keeper:
            history.keeper.wait(KEEPER_WAIT_S)
        ending.drain()
        if history.outcome is None and ending.exit_code == 0:
            self._journal.ended("finished", 0)
        saved = self._save()
        incidents = []
        if ending.given_up:
            incidents += history.stops[:1]
        elif ending.exit_code < 0 and history.outcome != "interrupted" and not history.stops:
            incidents.append(self._death(ending, history))
            self._journal.incident(incidents[0])
        elif history.stops and ending.oom_killed and (better := worker_out_of_memory(history.stops[-1])):
            self._journal.diagnosed(better)
            incidents.append(better)
        saved_after_all = history.not_saved and saved.startswith("Saved")
        unsaid = saved if saved_after_all or (ending.exit_code and not history.outcome) else ""
        if incidents or unsaid:
            say(ending_text(incidents, unsaid))
        history = self._history()
        if incidents and not history.stops:  # The disk is full, but the decision on a restart needs the incident.
            history.incidents += incidents
        return history

    def _save(self) -> str:
        try:
            checkpoint = close_out(self._memory, self._journal.folder)
        except RecordError as problem:
            self._journal.not_saved(str(problem))
            return not_saved_text(str(problem))
        return saved_text(checkpoint) if checkpoint else ""

    def _death(self, ending: Ending, history: History) -> Incident:
        incident = death_by_signal(-ending.exit_code, history.steps, ending.output.tail(), ending.oom_killed)
        batch = self._memory.batch_in_hand()
        if name_batch(incident, -ending.exit_code, batch) and batch.get("keys") is not None:
            failed = FailedBatch(step=batch["step"], loop=batch["loop"], keys=batch["keys"])
            write_failed_batch(self._journal.folder, failed, {})
        return incident

    def _restart(self, fault: Fault) -> bool:
        history = self._history()
        if not history.resumable or self._attempts.told_to_stop:
            return False
        decision = self._restarts.decide(fault, skipping=history.policy == "skip")
        if decision.action == "stop":
            if decision.why:
                say(f"relight: not restarting: {decision.why}.")
            if fault.may_be_the_data:
                self._diagnose(fault)
            if fault.saved_step:
                say(resume_advice(self._launch.program, self._journal.folder))
            return False
        self._journal.restarted(fault.batch if decision.action == "drop" else None)
        forget_failed_batch(self._journal.folder)
        without = ", without the batch that failed twice" if decision.action == "drop" else ""
        say(f"relight: restarting from step {fault.saved_step}{without}.")
        return True

    def _saved_step(self) -> int:
        with self._memory.newest() as slot:
            if slot and POSITION in (manifest := slot.manifest())["objects"]:
                return int(manifest["step"])
        checkpoints, _ = list_checkpoints(self._journal.folder)
        return next((each.step for each in checkpoints if each.resumable), 0)

    def _diagnose(self, fault: Fault) -> None:
        from relight.supervisor.replay import ReplayFailed, did_not_come_back, replay

        say(f"relight: replaying step {fault.incident.step} on the CPU to find the cause. Ctrl-C skips this.")
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.default_int_handler)
        try:
            found = replay(self._journal.folder, self._launch.program, _REPLAY_LIMIT_S)
        except (ReplayFailed, RecordError, KeyboardInterrupt) as problem:
            say(f"relight: no replay: {str(problem) or 'it was interrupted.'}")
            return
        if found and found.cause != "killed":
            self._journal.diagnosed(found)
        say(ending_text([found or did_not_come_back(self._journal.folder)], ""))


def exit_like(exit_code: int) -> NoReturn:
    """End as the trainer did. A shell stops a loop at Ctrl-C only if the command died of the signal."""
    if exit_code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-exit_code, signal.SIG_DFL)
        os.kill(os.getpid(), -exit_code)
        exit_code = 128 - exit_code
    sys.exit(exit_code)


def _outcome(exit_code: int, history: History) -> Outcome:
    if history.outcome in ("interrupted", "failed"):
        return history.outcome
    if -exit_code in REQUESTS_TO_STOP:
        return "interrupted"
    return "finished" if exit_code == 0 else "failed"
