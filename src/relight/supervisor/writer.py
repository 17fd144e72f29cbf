"""The checkpoint writer: a process that writes slots to disk, every few minutes and when the trainer dies.

It has a session of its own, so it survives a SIGKILL of the whole process group. The trainer starts it, so it also
serves a script under plain `python`.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import asdict, dataclass

import psutil

from relight.incidents.incident import Incident
from relight.record.checkpoint.persist import finalize_checkpoints, persist, persist_wanted, save_every_s
from relight.record.checkpoint.pressure import give_way
from relight.record.events.reader import read_run_state
from relight.record.events.writer import EventWriter, read_steps_passed
from relight.record.folder import RunFolder
from relight.record.rank_info import RankInfo
from relight.record.shm import SharedMemory
from relight.report.text import save_result_text
from relight.supervisor.watchdog.watchdog import Watchdog, abort, is_aborted
from relight.util.console import say
from relight.util.entrypoints import EntryPoint
from relight.util.errors import RecordError
from relight.util.process import ProcessId
from relight.util.signals import REQUESTS_TO_STOP
from relight.util.validate import from_json

_STOP_WAIT_S = 30.0
_RANK_POLL_S = 0.2


@dataclass(frozen=True)
class _Task:
    """What the writer is told on its command line."""

    folder: str
    descriptors: list[int]
    trainer: ProcessId
    parent: ProcessId | None  # a rank's agent
    rank_info: RankInfo | None
    stack_socket: int | None


class WriterProcess:
    """The trainer's handle on its checkpoint writer, which is started once there is something to write."""

    def __init__(self, events: EventWriter, memory: SharedMemory, stack_socket: int | None = None) -> None:
        # With a `stack_socket` the writer is the watchdog too, for a rank that has no agent.
        self._events, self._memory, self._socket = events, memory, stack_socket
        self._process: ProcessId | None = None

    def start_watchdog(self) -> None:
        """Start the writer ahead of the first snapshot if it is the watchdog too."""
        if self._socket is not None:
            self.start()

    def start(self) -> None:
        """Start the writer through a shell that exits at once, so that the script never finds it among its children."""
        if self._process:
            return
        events, descriptors = self._events, self._memory.descriptors
        parent = ProcessId.with_id(os.getppid()) if events.rank_info and self._socket is None else None
        task = _Task(str(events.folder.path), descriptors, ProcessId.current(), parent, events.rank_info, self._socket)
        # A batch system sends these to every process of a job, and the writer has to outlast the trainer.
        ignored = " ".join(number.name.removeprefix("SIG") for number in REQUESTS_TO_STOP)
        shell = ["/bin/sh", "-c", f'trap "" {ignored}; "$@" >/dev/null & echo $!', "sh"]
        started = subprocess.run(
            [*shell, *EntryPoint.CHECKPOINT_WRITER.command(), json.dumps(asdict(task))],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            pass_fds=[*descriptors, *filter(None, [self._socket])],
            start_new_session=True,
            check=True,
        )
        self._process = ProcessId.with_id(int(started.stdout))
        events.writer_started(self._process)

    def stop(self) -> None:
        """Kill the writer. For a trainer that ends in good order, and does the last writing itself."""
        if self._process and self._process.may_be_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process.pid, signal.SIGKILL)
            self._process.wait(_STOP_WAIT_S)
        self._process = None


def main() -> None:
    """Write snapshots while the trainer lives, and after its death whatever it has left in the slots."""
    task = from_json(_Task, json.loads(sys.argv[1]))
    memory, events = SharedMemory(task.descriptors), EventWriter(RunFolder.at(task.folder), task.rank_info)
    watchdog = None
    with contextlib.suppress(psutil.NoSuchProcess):
        if task.stack_socket:
            watchdog = Watchdog(task.trainer.pid, socket.socket(fileno=task.stack_socket), events, memory, None)
    with watchdog.running() if watchdog else contextlib.nullcontext():
        _write_while_alive(task.trainer, memory, events)
    if task.rank_info and not (task.parent and task.parent.may_be_alive()):
        _record_end_of_rank(events, watchdog)
    supervised = any(process.may_be_alive() for process in read_run_state(events.folder).processes)
    message = save_result_text(finalize_checkpoints(memory, events))
    if message and not supervised:  # Otherwise another process tells the user.
        say(f"relight: the training process is gone.\n{message}")


def _write_while_alive(trainer: ProcessId, memory: SharedMemory, events: EventWriter) -> None:
    """Write the newest snapshot on a timer. A rank writes those that the ranks have agreed on instead."""
    complained, next_look, next_write = False, 0.0, time.monotonic() + (0 if events.rank_info else save_every_s())
    while not trainer.wait(max(0, min(next_look, next_write) - time.monotonic())):
        if time.monotonic() >= next_look:
            next_look = give_way(memory, events) + time.monotonic()
        if time.monotonic() < next_write:
            continue
        try:
            if events.rank_info:
                persist_wanted(memory, events.folder)
            else:
                persist(memory, events.folder, periodic=True)
        except RecordError as problem:
            if not complained:
                say(f"relight: {problem} Training goes on, and the snapshots stay in memory.")
            complained = True
        next_write = time.monotonic() + (_RANK_POLL_S if events.rank_info else save_every_s())


def _record_end_of_rank(events: EventWriter, watchdog: Watchdog | None) -> None:
    """Record the death of a rank that has no agent to do it. Its exit code is unknown."""
    run_state, aborted = read_run_state(events.folder), is_aborted(events)
    if run_state.group and run_state.group.ranks[events.rank].outcome is None:
        if not aborted and not run_state.stops and not run_state.group.left_early:
            summary = "The process is gone and recorded no end: it was killed, or it crashed."
            steps = read_steps_passed(events.folder, events.rank)
            events.incident(Incident(cause="killed", certain=False, step=steps, rank=events.rank, summary=summary))
        events.ended("failed", None, aborted=aborted)
        abort(events)
    if watchdog:
        watchdog.note_end("dead")
