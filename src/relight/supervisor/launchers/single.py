"""Running the script or the command as one process."""

import dataclasses
import functools

from relight.incidents.incident import Incident
from relight.record.checkpoint.manifest import SaveResult
from relight.record.checkpoint.persist import finalize_checkpoints
from relight.record.config import RunConfig
from relight.record.events.reader import RunState, run_state_if_readable
from relight.record.events.writer import EventWriter
from relight.record.failed_batch import FailedBatch, write_failed_batch
from relight.record.resuming import left_in_memory, resume_point
from relight.record.shm import SharedMemory
from relight.report.text import ending_text, save_result_text
from relight.supervisor.exit import CRASHES, classify_exit, explain_dead_worker, explain_death, outcome_of_silent_exit
from relight.supervisor.exit_status import ExitStatus
from relight.supervisor.launchers.base import Attempt
from relight.supervisor.launchers.conclusion import conclude
from relight.supervisor.restart import Fault
from relight.supervisor.spawn import Spawner
from relight.supervisor.watchdog.watchdog import EXIT_CODE_OF_A_HANG
from relight.util.console import say
from relight.util.process import ProcessId
from relight.util.timeouts import WRITER_WAIT_OF_SUPERVISOR_S


class SingleLauncher:
    """Starts one trainer for each attempt. It holds the slots, so a new trainer finds the last snapshot in memory."""

    def __init__(self, events: EventWriter, *, may_restart: bool) -> None:
        self.spawner = Spawner(events.folder.output, may_restart=may_restart)
        self._events, self._memory = events, SharedMemory.create()
        self._may_restart = may_restart
        self._writers: set[ProcessId] = set()  # those that may still be at work

    def run_attempt(self, config: RunConfig) -> Attempt:
        self._memory.clear_notes()
        status = self.spawner.run_trainer(config, self._events, self._memory)
        self._events.repair_folder()
        trainings = run_state_if_readable(self._events.folder).trainings
        is_launcher = trainings.leaves_out(0) or (bool(trainings.asides) and not trainings.trainers)
        own = None if is_launcher or config.program.is_command else self._attempt_of_trainer(config, status)
        if own and not trainings.has_followed:
            return own
        return conclude(self._events, config, status, told_to_stop=self.spawner.told_to_stop, own=own)

    def _attempt_of_trainer(self, config: RunConfig, status: ExitStatus) -> Attempt:
        run_state = run_state_if_readable(self._events.folder)
        self._writers.update(filter(None, [run_state.writer]))
        may_go_on = self._can_restart_before_writer_ends(config, status, run_state)
        if not may_go_on:
            self._wait_for_writers()
        status.drain()
        if run_state.outcome is None and status.exit_code == 0:
            self._events.ended(outcome_of_silent_exit(run_state, self._memory), 0)
        saved = None if may_go_on else finalize_checkpoints(self._memory, self._events)
        incidents = self._explain(status, run_state)
        # The trainer has said what it saved, unless it died first or its save failed.
        is_news = (run_state.not_saved and saved and saved.checkpoint) or (
            not run_state.outcome and (status.exit_code or not run_state.resumable)
        )
        if saved:
            _say_ending(incidents, saved if is_news else SaveResult())
        attempt = self._attempt(config, status, incidents)
        return attempt if saved else dataclasses.replace(attempt, wrap_up=functools.partial(self._wrap_up, incidents))

    def _attempt(self, config: RunConfig, status: ExitStatus, incidents: list[Incident]) -> Attempt:
        run_state = run_state_if_readable(self._events.folder)
        if incidents and not run_state.stops:  # The disk is full, but the decision on a restart needs the incident.
            run_state = dataclasses.replace(run_state, incidents=[*run_state.incidents, *incidents])
        exit_code = EXIT_CODE_OF_A_HANG if status.ended_by_watchdog else status.exit_code
        outcome = "failed" if status.ended_by_watchdog else classify_exit(exit_code, run_state.outcome)
        if outcome == "failed" and exit_code and not run_state.under_way and self.spawner.fall_back_to_cold_start():
            self._events.restarted(None)
            return self.run_attempt(config)
        if outcome != "failed" or not exit_code or not run_state.stops:
            return Attempt(outcome, exit_code)
        in_memory = left_in_memory(self._memory, self._events.folder)
        point = resume_point(self._events.folder, in_memory)
        fault = Fault(
            incident=run_state.stops[0],
            crashed=-exit_code in CRASHES and run_state.outcome is None,
            under_way=run_state.under_way,
            batch=self._memory.current_batch().get("number"),
            saved_step=point.step if point else 0,
        )
        return Attempt(outcome, exit_code, fault, in_memory)

    def _can_restart_before_writer_ends(self, config: RunConfig, status: ExitStatus, run_state: RunState) -> bool:
        """Return whether the trainer was killed, and the next one can load the slot that is being written to disk."""
        is_killed = status.exit_code < 0 and run_state.outcome is None and not run_state.trainings.has_followed
        is_writing = run_state.writer is not None and run_state.writer.may_be_alive()
        if not (self._may_restart and run_state.under_way and is_killed and is_writing):
            return False
        in_memory = left_in_memory(self._memory, self._events.folder)
        return in_memory is not None and (config.resumes or not in_memory.resumes_on_request)

    def _wrap_up(self, incidents: list[Incident], is_restarted: bool) -> None:
        if not is_restarted:
            self._wait_for_writers()
        _say_ending(incidents, SaveResult() if is_restarted else finalize_checkpoints(self._memory, self._events))

    def _wait_for_writers(self) -> None:
        while self._writers:
            self._writers.pop().wait(WRITER_WAIT_OF_SUPERVISOR_S)

    def _explain(self, status: ExitStatus, run_state: RunState) -> list[Incident]:
        """Record why the trainer has died, and return the incidents that it could not say itself."""
        if status.ended_by_watchdog:
            return run_state.stops[:1]
        if status.exit_code < 0 and run_state.outcome != "interrupted" and not run_state.stops:
            batch = self._memory.current_batch()
            if (death := explain_death(status, run_state.steps, batch)).samples is not None:
                failed = FailedBatch(step=batch["step"], loop=batch["loop"], keys=batch["keys"])
                write_failed_batch(self._events.folder, failed, {})
            self._events.incident(death)
            return [death]
        if run_state.stops and (better := explain_dead_worker(status, run_state.stops[-1])):
            self._events.diagnosed(better)
            return [better]
        return []


def _say_ending(incidents: list[Incident], saved: SaveResult) -> None:
    if message := ending_text(incidents, save_result_text(saved)):
        say(message)
