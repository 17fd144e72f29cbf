"""`relight run`: choosing how the script is started, and starting it again for as long as the restart policy says."""

import dataclasses
import resource
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from relight.record.command import Command
from relight.record.config import RunConfig
from relight.record.events.reader import RunState, run_state_if_readable, trainings_in
from relight.record.events.writer import EventWriter
from relight.record.failed_batch import forget_failed_batch
from relight.record.folder import RunFolder
from relight.record.launchers import present_launcher
from relight.record.places import OF_INNER_RUN
from relight.record.rank_info import RankInfo
from relight.record.rank_join import start_or_join
from relight.record.resuming import (
    NOT_REACHED,
    check_resumable,
    folders_of,
    is_ambiguous,
    refusal,
    resume_points,
    resumes_on_request,
    unfinished_run_of,
    why_no_position,
)
from relight.record.start import refuse_if_taken, wait_for_earlier_attempt
from relight.report.start_warning import start_warning
from relight.report.text import ending_text, resume_advice
from relight.supervisor.launchers.base import Attempt, Launcher
from relight.supervisor.launchers.single import SingleLauncher
from relight.supervisor.launchers.torchrun import Nodes, TorchrunLauncher, follow_first_node
from relight.supervisor.notify.process import notifying
from relight.supervisor.rank_agent import RankAgent
from relight.supervisor.restart import Decision, Fault, RestartPolicy
from relight.supervisor.spawn import Spawner
from relight.util.console import say
from relight.util.errors import RecordError
from relight.util.process import shell_exit_code
from relight.util.signals import exit_by_signal
from relight.util.timeouts import WRITER_WAIT_OF_SUPERVISOR_S

_REPLAY_LIMIT_S = 600.0
_FATAL_TO_A_SHELL = (signal.SIGTERM, signal.SIGHUP)  # It dies of these at once, and leaves its children running.


def run(
    config: RunConfig,
    folder: Path | None,
    max_restarts: int,
    nodes: Nodes | None,
    *,
    options: list[str],
    notify: Sequence[str],
) -> int:
    """Run the script under protection, and return its exit code or minus its signal. Raises RecordError.

    `options` are recorded for `relight resume`. The URLs to `notify` never are.
    """
    if nodes and nodes.own:
        return follow_first_node(config, nodes)
    Spawner.check_settings()  # A refused run must leave no folder.
    rank_info = None if nodes else RankInfo.given_by(present_launcher())
    if config.resumes and (folder := folder or unfinished_run_of(config.program)):
        config = dataclasses.replace(config, folder_was_named=True)
        if RunFolder(folder).header.exists() and not rank_info:
            refuse_if_taken(folder, run_state_if_readable(run_folder := RunFolder.open(folder)))
            wait_for_earlier_attempt(run_folder)
            check_resumable(run_folder, config.program.cwd or "")
    elif folder and resumes_on_request(RunFolder(folder)) and not run_state_if_readable(RunFolder(folder)).live:
        step = resume_points(RunFolder(folder))[0].step
        say(f"relight: starting anew. To go on from step {step} instead, add --resume.")
    events = start_or_join(config.program, folder, rank_info)
    config = dataclasses.replace(config, folder=str(events.folder.path))
    if options and not events.rank:
        EventWriter(events.folder).options_given(options)
    if (outer := Command.inherited()) and outer.is_supervised:
        EventWriter(outer.root).claimed(config.folder, OF_INNER_RUN)
    if not events.rank and (warning := start_warning()):
        say(warning)
    with notifying(events.folder, () if events.rank else notify):
        if events.rank_info:  # The user's own launcher has started this rank, and restarts it.
            return RankAgent(dataclasses.replace(config, restarted=events.rank_info.attempt > 0), events).run()
        launcher = TorchrunLauncher(events, nodes) if nodes else SingleLauncher(events, may_restart=max_restarts > 0)
        return Supervisor(config, events, launcher, RestartPolicy(max_restarts)).run()


class Supervisor:
    """Runs attempts for as long as the restart policy allows, and records the end of the run."""

    def __init__(self, config: RunConfig, events: EventWriter, launcher: Launcher, policy: RestartPolicy) -> None:
        self._config, self._events, self._launcher, self._policy = config, events, launcher, policy

    def run(self) -> int:
        """Return the last attempt's exit code, or minus the signal that ended it."""
        config, spawner = self._config, self._launcher.spawner
        awaited = [saved for saved in resume_points(self._events.folder) if config.resumes and saved.resumes_on_request]
        while self._restart(attempt := self._run_attempt(config)):
            spawner.end_leftovers()
            config = config.for_restart(self._events.folder.path)
        spawner.close()
        if spawner.told_to_stop and -attempt.exit_code in _FATAL_TO_A_SHELL and not self._has_stopped_training():
            spawner.end_leftovers()  # One that was still starting would go on to train, with nobody to stop it.
        outcome = attempt.outcome
        if outcome == "finished" and spawner.told_to_stop and run_state_if_readable(self._events.folder).resumable:
            outcome = "interrupted"  # The script's own handler has ended it in good order.
        exit_code = attempt.exit_code
        if outcome == "finished" and awaited and not self._has_resumed():
            say(f"relight: {refusal(awaited[0], NOT_REACHED)}")
            outcome, exit_code = "failed", 1
        self._events.ended(outcome, exit_code)
        if outcome != "finished" and (not awaited or self._has_resumed()):  # A refusal has said what to do.
            self._advise()
        return exit_code

    def _run_attempt(self, config: RunConfig) -> Attempt:
        config = dataclasses.replace(config, has_restarts_left=self._policy.has_restarts_left)
        return self._launcher.run_attempt(config)

    def _wrap_up(self, attempt: Attempt, *, is_restarted: bool) -> None:
        """Have the attempt's end said. Unless a restart follows, whatever was handed over has to be on disk first."""
        for folder in () if is_restarted else folders_of(self._events.folder):
            for handover in run_state_if_readable(folder).open_handovers:
                handover.process.wait(WRITER_WAIT_OF_SUPERVISOR_S)
        attempt.wrap_up(is_restarted)

    def _states(self) -> list[RunState]:
        """Return the states of the run folder and of the trainings under the latest attempt."""
        return list(
            map(run_state_if_readable, dict.fromkeys([self._events.folder, *trainings_in(self._events.folder)]))
        )

    def _has_stopped_training(self) -> bool:
        states = map(run_state_if_readable, trainings_in(self._events.folder))
        return any(run_state.training_outcome in ("interrupted", "failed") for run_state in states)

    def _has_resumed(self) -> bool:
        return any(run_state.resumes and not run_state.earlier for run_state in self._states())

    def _advise(self) -> None:
        """Say how to go on, or why that cannot be done."""
        root = self._events.folder
        if not any(run_state.steps for run_state in self._states()):
            return
        if resume_points(root) and not is_ambiguous(root):
            say(resume_advice(self._config.program, root))
        elif why := why_no_position(root):
            say(f"It cannot be resumed, since {why}. relight.restore(model=model) loads the weights.")

    def _restart(self, attempt: Attempt) -> bool:
        """Ask the policy, say and record its decision, and return whether there is another attempt."""
        fault = attempt.fault
        run_state = next((each for each in self._states() if each.resumable), None) if fault else None
        if fault is None or run_state is None or self._launcher.spawner.told_to_stop:
            self._wrap_up(attempt, is_restarted=False)
            return False
        decision = self._policy.decide(fault, skipping=run_state.policy == "skip")
        if decision.action != "stop" and self._config.resumes and not self._can_resume(attempt):
            decision = Decision("stop", "it could only start from the beginning")
        self._wrap_up(attempt, is_restarted=decision.action != "stop")
        if decision.action == "stop":
            if decision.why:
                say(f"relight: not restarting: {decision.why}.")
            if fault.may_be_the_data and run_state.trainings.is_own_trainer(0) and not run_state.group:
                self._diagnose(fault)
            return False
        self._events.restarted(fault.batch if decision.action == "drop" else None, whole=True)
        forget_failed_batch(self._events.folder)
        without = ", without the batch that failed twice" if decision.action == "drop" else ""
        say(f"relight: restarting from step {fault.saved_step}{without}.")
        return True

    def _can_resume(self, attempt: Attempt) -> bool:
        with suppress(RecordError):
            check_resumable(self._events.folder, self._config.program.cwd or "", attempt.in_memory)
            return True
        return False

    def _diagnose(self, fault: Fault) -> None:
        """Replay the failing step on the CPU, and record the cause if that finds one."""
        from relight.supervisor.replay import ReplayFailed, did_not_come_back, replay

        say(f"relight: replaying step {fault.incident.step} on the CPU to find the cause. Ctrl-C skips this.")
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.default_int_handler)
        try:
            found = replay(self._events.folder, self._config.program, _REPLAY_LIMIT_S)
        except (ReplayFailed, RecordError, KeyboardInterrupt) as problem:
            say(f"relight: no replay: {str(problem) or 'it was interrupted.'}")
            return
        if found and found.cause != "killed":
            self._events.diagnosed(found)
        say(ending_text([found or did_not_come_back(self._events.folder)], ""))


def exit_like(exit_code: int) -> NoReturn:
    """End this process as the trainer ended. A shell stops a loop at Ctrl-C only if the command died of the signal."""
    if exit_code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        exit_by_signal(-exit_code)
    sys.exit(shell_exit_code(exit_code))
