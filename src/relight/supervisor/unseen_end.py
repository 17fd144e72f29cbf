"""Recording the end of a trainer whose parent is no process of relight's. Its checkpoint writer does that."""

import time
from dataclasses import replace

from relight.incidents.incident import Incident, Outcome
from relight.record.events.reader import RunState, read_run_state
from relight.record.events.writer import EventWriter, read_steps_passed
from relight.record.folder import RunFolder
from relight.record.shm import SharedMemory
from relight.supervisor.exit import classify_exit, explain_death, outcome_of_silent_exit
from relight.supervisor.exit_status import ExitStatus
from relight.supervisor.watchdog.watchdog import abort, is_aborted
from relight.util.files import read_tail

_GONE = "The process is gone and recorded no end: it was killed, or it crashed."
_TAIL_BYTES = 8 << 10
_RELAY_WAIT_S = 0.1


def record_unseen_end(
    events: EventWriter, memory: SharedMemory, exit_code: int | None, oom_killed: bool | None, command: RunFolder | None
) -> None:
    """Record what the trainer could not. `exit_code` is None if it is unknown, and `command` has the output."""
    run_state, aborted = read_run_state(events.folder), is_aborted(events)
    group = run_state.group if events.rank_info else None
    if (recorded := group.ranks[events.rank].outcome if group else run_state.trainings.outcome) is not None:
        if recorded == "finished" and exit_code and exit_code > 0:  # No hook sees `raise SystemExit(1)`.
            events.ended("failed", exit_code)
        return
    outcome: Outcome = "failed" if exit_code is None else classify_exit(exit_code, None)
    if exit_code == 0:
        outcome = outcome_of_silent_exit(run_state, memory)
    if outcome == "failed" and (exit_code is None or exit_code < 0) and not (aborted or _is_explained(run_state)):
        steps = read_steps_passed(events.folder, events.rank)
        death = Incident(cause="killed", certain=False, step=steps, summary=_GONE)
        if exit_code:
            status = ExitStatus(exit_code=exit_code, tail=lambda: _last_output(command), oom_killed=oom_killed)
            death = explain_death(status, steps, memory.current_batch())
        (events.secondary_failure if death.is_secondary and group else events.incident)(
            replace(death, rank=events.rank)
        )
    events.ended(outcome, exit_code, aborted=aborted)
    if outcome == "failed":
        abort(events)


def _is_explained(run_state: RunState) -> bool:
    """Return whether something has ended the training before, after which a launcher kills the other ranks."""
    group = run_state.group
    return bool(run_state.stops or (group and any(not group.failed_secondarily(rank) for rank in group.left_early)))


def _last_output(command: RunFolder | None) -> str:
    time.sleep(_RELAY_WAIT_S)
    return read_tail(command.output, _TAIL_BYTES).decode(errors="replace") if command else ""
