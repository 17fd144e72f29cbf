"""The parent of one rank's trainer. It keeps the rank's log, watches it and records its end, and restarts nothing."""

import contextlib
import json
import math
import os
import signal
import time
from dataclasses import replace

from relight.incidents.incident import Incident, Outcome
from relight.record.checkpoint.handover import wait_for_handover
from relight.record.checkpoint.persist import finalize_checkpoints, has_position
from relight.record.config import RunConfig
from relight.record.events.ranks import AttemptState
from relight.record.events.reader import run_state_if_readable, trainings_in
from relight.record.events.writer import EventWriter, read_steps_passed
from relight.record.folder import RunFolder
from relight.record.heartbeat import read_heartbeat
from relight.record.shm import SharedMemory
from relight.report.text import advice_inside_launcher, ending_text
from relight.supervisor.exit import classify_exit, explain_dead_worker, explain_death, outcome_of_silent_exit
from relight.supervisor.exit_status import ExitStatus
from relight.supervisor.leftovers import inherited_mark
from relight.supervisor.spawn import Spawner
from relight.supervisor.watchdog.watchdog import EXIT_CODE_OF_A_HANG, abort, is_aborted
from relight.util.console import say
from relight.util.process import ProcessId, die_with_parent
from relight.util.timeouts import SILENCE_LIMIT_S, WRITER_WAIT_OF_SUPERVISOR_S

LAUNCH_VARIABLE = "_RELIGHT_LAUNCH"  # carries the config, since torchrun would read `$` in an argument as a macro
_GRACE_S = 5.0  # for the rank at fault to say so itself, or for the others to stop in good order
_MIN_POLL_S, _MAX_POLL_S = 0.02, 1.0


class RankAgent:
    """Runs one rank's trainer once, and makes sure that its end is recorded and its part of a snapshot written."""

    def __init__(self, config: RunConfig, events: EventWriter, mark: str | None = None) -> None:
        self._config, self._events = replace(config, rank_info=events.rank_info), events
        log = events.folder.rank_output(events.rank)
        self._memory, self._spawner = SharedMemory.create(), Spawner(log, mark=mark)
        with contextlib.suppress(OSError):
            log.parent.mkdir(mode=0o700, parents=True, exist_ok=True)

    def run(self) -> int:
        """Return the trainer's exit code, or minus the signal that ended it."""
        status = self._spawner.run_trainer(self._config, self._events, self._memory)
        status.drain()
        rank, exit_code = self._events.rank, status.exit_code
        if status.ended_by_watchdog and exit_code == -signal.SIGKILL:
            # With an outcome of its own it had failed by itself, and was stuck on its way out.
            exit_code = 1 if self._group().ranks[rank].outcome else EXIT_CODE_OF_A_HANG
        if run_state_if_readable(self._events.folder).trainings.leaves_out(rank):
            return self._end_after_followed(exit_code)
        outcome = self._record_end(status, exit_code)
        if outcome == "failed" and exit_code and not self._group().failed_secondarily(rank):
            abort(self._events)
        if writer := self._group().ranks[rank].writer:
            wait_for_handover(self._events.folder, [writer], WRITER_WAIT_OF_SUPERVISOR_S)
        if not self._config.reports_itself:
            self._wait_for_other_ranks(has_failed=exit_code != 0 and outcome != "finished")
        if not (writer and writer.runs_here()):  # Otherwise it has handed over, and the supervisor waits for it.
            finalize_checkpoints(self._memory, self._events)
        if self._config.reports_itself and outcome != "finished" and not rank and self._has_position():
            say(advice_inside_launcher(self._events.folder))
        return exit_code

    def _end_after_followed(self, exit_code: int) -> int:
        """Record the end of a command whose trainers have their own watchdogs, once their writers are done."""
        for folder in trainings_in(self._events.folder):
            run_state = run_state_if_readable(folder)
            if not any(trainer.process.may_be_alive() for trainer in run_state.trainings.trainers.values()):
                # A batch system ends the step's processes once this one has gone.
                wait_for_handover(folder, run_state.writers, WRITER_WAIT_OF_SUPERVISOR_S)
        recorded = self._group().ranks[self._events.rank].outcome
        self._events.ended(classify_exit(exit_code, recorded), exit_code, aborted=is_aborted(self._events))
        return exit_code

    def _has_position(self) -> bool:
        """Return whether the slots have an unmodified script's position. Other ranks may still be writing theirs."""
        with self._memory.newest() as slot:
            return slot is not None and has_position(slot)

    def _group(self) -> AttemptState:
        """Return the attempt's state as it is now, or an empty one if the event log cannot be read."""
        group = run_state_if_readable(self._events.folder).group
        return group or AttemptState(launch="", attempt=0, size=self._events.ranks, supervised=False)

    def _record_end(self, status: ExitStatus, exit_code: int) -> Outcome:
        events, rank, group, batch = self._events, self._events.rank, self._group(), self._memory.current_batch()
        recorded, aborted = group.ranks[rank].outcome, status.ended_by_watchdog or is_aborted(events)
        outcome = classify_exit(exit_code, recorded)
        if exit_code == 0 and recorded is None:
            outcome = outcome_of_silent_exit(run_state_if_readable(events.folder), self._memory)
        is_explained = recorded == "failed" or aborted or group.failed_secondarily(rank)
        if exit_code < 0 and outcome == "failed" and not is_explained:
            self._report(replace(explain_death(status, read_steps_passed(events.folder, rank), batch), rank=rank))
        stops = run_state_if_readable(events.folder).stops
        if stops and stops[-1].rank == rank and (better := explain_dead_worker(status, stops[-1])):
            events.diagnosed(better)
        events.ended(outcome, exit_code, batch=batch.get("number"), aborted=aborted and recorded is None)
        return outcome

    def _report(self, incident: Incident) -> None:
        if incident.is_secondary:
            self._events.secondary_failure(incident)
            return
        self._events.incident(incident)
        if self._config.reports_itself:
            say(ending_text([incident], "", self._events.ranks))

    def _wait_for_other_ranks(self, *, has_failed: bool) -> None:
        """Hold on to both slots until the other ranks have ended, and end those ranks if this one has failed.

        Should another rank die before it has taken the newest snapshot, this rank's older one is needed after all.
        """
        began, deadline = time.monotonic(), math.inf
        while True:
            run_state, waited_s = run_state_if_readable(self._events.folder), time.monotonic() - began
            ranks = run_state.group.ranks if run_state.group else {}
            left = [rank for rank in range(self._events.ranks) if rank not in ranks or ranks[rank].exit_code is None]
            if has_failed and left and (run_state.stops or waited_s > _GRACE_S):
                abort(self._events)
            if self._spawner.told_to_stop:
                deadline = min(deadline, time.monotonic() + 2 * _GRACE_S)
            if (
                not run_state.group
                or time.monotonic() > deadline
                or all(self._is_lost(rank, waited_s) for rank in left)
            ):
                return
            time.sleep(min(max(waited_s / 10, _MIN_POLL_S), _MAX_POLL_S))

    def _is_lost(self, rank: int, waited_s: float) -> bool:
        heartbeat = read_heartbeat(self._events.folder, rank, self._events.attempt_name)
        if heartbeat is None:
            return waited_s > SILENCE_LIMIT_S
        # The end of a rank that is dead or finished could not be recorded, or is just about to be.
        return heartbeat.state == "lost" or (not heartbeat.is_alive and waited_s > _GRACE_S)


def main() -> None:
    """Run as torchrun's child for `relight run --nproc`. Exits 0, or torchrun would end the others as they save."""
    torchrun, arguments = json.loads(os.environ.pop(LAUNCH_VARIABLE))
    die_with_parent(torchrun, signal.SIGTERM)
    config = RunConfig.from_arguments(arguments, os.getcwd())
    assert config.rank_info
    rank_info = replace(config.rank_info, rank=int(os.environ["RANK"]))
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(rank_info.attempt)
    events = EventWriter(RunFolder.at(config.folder).followed(), rank_info)
    events.joined(ProcessId.current())
    RankAgent(config, events, inherited_mark()).run()
