"""The end of a command under which others than the supervisor's own process have trained, or none has."""

import contextlib
import os
import signal
import time
from collections.abc import Sequence
from dataclasses import replace

from relight.incidents.incident import Incident, Outcome
from relight.record.checkpoint.handover import wait_for_last_snapshot
from relight.record.checkpoint.manifest import remove_unfinished
from relight.record.config import Program, RunConfig
from relight.record.events.reader import RunState, run_state_if_readable, trainings_in
from relight.record.events.writer import EventWriter
from relight.record.folder import RunFolder
from relight.record.launchers import is_launchers_error
from relight.record.places import OF_INNER_RUN, discard_if_finished
from relight.report.report import Report
from relight.report.trainings import closing_text
from relight.supervisor.exit import classify_exit, explain_failed_launch
from relight.supervisor.exit_status import ExitStatus
from relight.supervisor.launchers.base import Attempt, fault_of
from relight.supervisor.watchdog.watchdog import EXIT_CODE_OF_A_HANG
from relight.util.console import say
from relight.util.errors import RecordError
from relight.util.timeouts import WRITER_WAIT_OF_SUPERVISOR_S

_ORPHAN_WAIT_S = 5.0  # Its launcher is gone. If it has not begun to end by then, it is meant to go on.
_STOPPING_WAIT_S = 600.0


def conclude(
    events: EventWriter, config: RunConfig, status: ExitStatus, *, told_to_stop: bool, own: Attempt | None = None
) -> Attempt:
    """Wait for the followed trainings, record why the command has failed, and return how it has ended.

    `own` is how the supervisor's own trainer has ended, if it had one.
    """
    root, exit_code = events.folder, status.exit_code
    followed = [folder for folder in trainings_in(root) if not (own and folder == root)]
    is_stopping = told_to_stop or classify_exit(exit_code, None) == "interrupted"
    _wait_for_trainers(followed, _STOPPING_WAIT_S if is_stopping else _ORPHAN_WAIT_S if exit_code else 0)
    states = [_once_saved(folder, is_needed=bool(exit_code) or is_stopping) for folder in followed]
    of_command = own.outcome if own else classify_exit(exit_code, None)
    outcome = _outcome(states, of_command, is_stopping=is_stopping, has_exit_code=bool(exit_code))
    status.drain()
    stops = [stop for run_state in states for stop in run_state.stops]
    if (
        outcome == "failed"
        and exit_code
        and not (stops or own)
        and (found := _cause(root, config.program, status, states))
    ):
        events.incident(found)
    if outcome == "finished":
        for folder, run_state in zip(followed, states, strict=True):
            _clear_away(folder, run_state)

    def wrap_up(is_restarted: bool) -> None:
        if own:
            own.wrap_up(is_restarted)
        if outcome != "finished":
            _say_ending(root, followed, has_own=own is not None)

    if any(stop.ranks for stop in stops) and exit_code:
        exit_code = EXIT_CODE_OF_A_HANG
    elif exit_code == -signal.SIGKILL and stops and stops[0].cause not in ("killed", "host-out-of-memory"):
        exit_code = 1  # The command's own process was a rank, and was ended because of another.
    if own:
        return replace(own, outcome=outcome, wrap_up=wrap_up)
    # A command may do more than train, and so is started again only on request.
    failed = [(folder, run_state) for folder, run_state in zip(followed, states, strict=True) if run_state.stops]
    is_fault = config.resumes and outcome == "failed" and exit_code and failed
    return Attempt(outcome, exit_code, fault_of(*failed[0]) if is_fault else None, wrap_up=wrap_up)


def _say_ending(root: RunFolder, followed: Sequence[RunFolder], *, has_own: bool) -> None:
    places = run_state_if_readable(root).trainings.places.items()
    inner = [root.of_training(place) for place, key in places if key == OF_INNER_RUN]
    unspoken = [folder for folder in followed if folder not in inner]
    with contextlib.suppress(RecordError):
        if message := closing_text(Report.of(root), unspoken if followed or has_own else [root]):
            say(f"\n{message}")


def _wait_for_trainers(folders: Sequence[RunFolder], wait_s: float) -> None:
    deadline = time.monotonic() + wait_s
    for run_state in map(run_state_if_readable, folders):
        for trainer in run_state.trainings.trainers.values():
            trainer.process.wait(_STOPPING_WAIT_S if run_state.stops and wait_s else deadline - time.monotonic())


def _once_saved(folder: RunFolder, *, is_needed: bool) -> RunState:
    """Return a training's state once its last snapshot is safe. That of a living trainer is not waited for."""
    run_state = run_state_if_readable(folder)
    is_over = not any(trainer.process.runs_here() for trainer in run_state.trainings.trainers.values())
    if is_over and (is_needed or run_state.training_outcome != "finished"):
        wait_for_last_snapshot(folder)
        if run_state.group and not any(each.may_be_alive() for each in run_state.writers):
            remove_unfinished(folder)  # The next launch may have the same name, and would join these parts to its own.
    return run_state_if_readable(folder)


def _outcome(states: Sequence[RunState], of_command: Outcome, *, is_stopping: bool, has_exit_code: bool) -> Outcome:
    outcomes = {"failed" if run_state.stops else run_state.training_outcome for run_state in states}
    was_stopped = is_stopping and has_exit_code
    if "failed" in outcomes and not (was_stopped and not any(run_state.stops for run_state in states)):
        return "failed"
    was_pruned = "finished" in outcomes and not (is_stopping or has_exit_code)  # A sweep ends its poor trials.
    return "interrupted" if ("interrupted" in outcomes and not was_pruned) or was_stopped else of_command


def _cause(root: RunFolder, program: Program, status: ExitStatus, states: Sequence[RunState]) -> Incident | None:
    """Return why the command has failed, where no training has an incident. A launcher's error only passes one on."""
    asides = [aside for aside in run_state_if_readable(root).trainings.asides if aside.action == "stopped"]
    own = [aside for aside in asides if not (aside.is_secondary or is_launchers_error(aside.error_type))]
    if own:
        last = f"That was the last uncaught error under {program.name}, which may have failed for another reason."
        return replace(own[-1], step=None).with_details(*[last] * program.is_command)
    found = explain_failed_launch(status, None, os.path.basename(program.name))
    if found.cause != "killed" or status.exit_code < 0:
        return found
    has_failed = any(run_state.training_outcome == "failed" for run_state in states)
    return replace(asides[-1], step=None) if asides and not has_failed else None


def _clear_away(folder: RunFolder, run_state: RunState) -> None:
    """Delete the snapshots of a finished training, now that the whole command has ended well."""
    if run_state.training_outcome == "finished":
        for writer in run_state.writers:
            if not run_state.resumable and writer.runs_here():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(writer.pid, signal.SIGKILL)
            writer.wait(WRITER_WAIT_OF_SUPERVISOR_S)
        remove_unfinished(folder)
        discard_if_finished(folder)
