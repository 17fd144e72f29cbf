"""Leaving a failed training's slots to its checkpoint writers, which lend them to the restart as they write them.

record/checkpoint/handover.py is the side of those who read the slots.
"""

import os
import socket
import time
from collections.abc import Callable

from relight.incidents.causes.catalogue import cause_named
from relight.record.checkpoint.handover import earlier_writers, wait_for_earlier_writers
from relight.record.checkpoint.manifest import LOOPS, POSITION, remove_unfinished
from relight.record.checkpoint.persist import persist_position, persist_until_complete
from relight.record.events.handovers import WRITING_MARK
from relight.record.events.reader import ChangingRunState, RunState, run_state_if_readable
from relight.record.events.writer import EventWriter
from relight.record.folder import RunFolder
from relight.record.shm import SharedMemory
from relight.util.errors import RecordError
from relight.util.linux import memfd_create
from relight.util.process import ProcessId

_CAUSE_WAIT_S = 2.0  # for a dead rank's agent or writer to record why it has died
_OTHER_RANKS_WAIT_S = 30.0  # One that takes longer to end is saving by itself.
_POLL_S = 0.02


def can_hand_over(run_state: RunState, events: EventWriter, memory: SharedMemory) -> bool:
    """Return whether the slots have something to go on from, and every rank of the restart could read them."""
    group, trainers = run_state.group if events.rank_info else None, run_state.trainings.trainers.values()
    outcome = group.ranks[events.rank].outcome if group else run_state.training_outcome
    is_one_host = sum(trainer.process.host == socket.gethostname() for trainer in trainers) == events.ranks
    entries = {name for slot in memory.slots if slot.sequence for name in slot.manifest()["objects"]}
    return run_state.resumable and outcome != "finished" and is_one_host and bool(entries & {POSITION, LOOPS})


def restart_follows(events: EventWriter, *, has_lost_a_rank: bool) -> bool:
    """Return whether another rank has died of a fault for which a supervisor with restarts left restarts all.

    `has_lost_a_rank` says that this rank has noticed a death that may not be on record yet.
    """
    deadline = time.monotonic() + _CAUSE_WAIT_S
    while True:
        run_state = run_state_if_readable(events.folder)
        dead = [rank for rank, each in run_state.trainings.trainers.items() if not each.process.may_be_alive()]
        has_ended = run_state.group is None or any(rank.outcome for rank in run_state.group.ranks.values())
        if run_state.stops or has_ended or not (dead or has_lost_a_rank) or time.monotonic() > deadline:
            break
        time.sleep(_POLL_S)
    if not run_state.stops or (root := run_state.stops[0]).rank not in dead:
        return False
    may_be_a_repeat = any(each.action == "restarted" and each.step == root.step for each in run_state.incidents)
    return cause_named(root.cause).retryable and not may_be_a_repeat


def hand_over(memory: SharedMemory, events: EventWriter, finish_writing: Callable[[], None]) -> None:
    """Offer the slots, write them to disk, and keep them until the other ranks' parts are written too.

    `finish_writing` waits for a write that is under way. From the offer on, the event log may be the next attempt's.
    """
    folder = events.folder
    wait_for_earlier_writers(folder)
    writers = run_state_if_readable(folder).writers
    deadline = time.monotonic() + _OTHER_RANKS_WAIT_S
    events.handed_over(memory.descriptors, mark := memfd_create(WRITING_MARK))
    finish_writing()
    try:
        persist_until_complete(memory, folder)
    except RecordError as problem:
        events.handover_failed(memory.newest_first()[0].manifest()["step"], str(problem))
        if not earlier_writers(folder):  # Otherwise it would count against the next attempt.
            events.not_saved(str(problem))
    persist_position(memory, folder)
    os.close(mark)
    if _wait_for_others(folder, writers, deadline) == events.ranks:
        remove_unfinished(folder)  # the parts of snapshots that not all ranks had


def _wait_for_others(folder: RunFolder, writers: list[ProcessId], deadline: float) -> int:
    """Wait until those that have handed over are done, and for the rest until `deadline`. Return how many have."""
    log = ChangingRunState()
    while True:
        living = {writer for writer in writers if writer.runs_here()}
        handovers = [handover for handover in log.of(folder).handovers if handover.process in writers]
        may_yet_come = time.monotonic() < deadline and living - {handover.process for handover in handovers}
        is_on_record = any(handover.process.pid == os.getpid() for handover in handovers)  # The disk may be full.
        if not is_on_record or not (may_yet_come or any(handover.is_writing for handover in handovers)):
            return len(handovers)
        time.sleep(_POLL_S)
