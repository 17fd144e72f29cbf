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
from concurrent import futures
from dataclasses import asdict, dataclass

import psutil

from relight.record.checkpoint.handover import earlier_writers
from relight.record.checkpoint.persist import (
    finalize_checkpoints,
    persist,
    persist_position,
    persist_wanted,
    save_every_s,
)
from relight.record.checkpoint.pressure import give_way
from relight.record.command import Command
from relight.record.events.reader import read_run_state
from relight.record.events.writer import EventWriter, Role
from relight.record.folder import RunFolder
from relight.record.places import discard_if_finished
from relight.record.rank_info import RankInfo
from relight.record.shm import SharedMemory
from relight.report.text import not_saved_text, save_result_text
from relight.supervisor.exit_status import oom_killed_since
from relight.supervisor.handover import can_hand_over, hand_over
from relight.supervisor.unseen_end import record_unseen_end
from relight.supervisor.watchdog.watchdog import Watchdog
from relight.util import cgroup
from relight.util.console import say
from relight.util.descriptors import moved_up
from relight.util.entrypoints import EntryPoint
from relight.util.errors import RecordError
from relight.util.process import ProcessId, exit_code_of, open_handle
from relight.util.signals import REQUESTS_TO_STOP
from relight.util.validate import from_json

_STOP_WAIT_S = 30.0
_RANK_POLL_S = 0.2
_DEATH_POLL_S = 0.05


@dataclass(frozen=True)
class _Task:
    """What the writer is told on its command line."""

    folder: str
    descriptors: list[int]
    trainer: ProcessId
    parent: ProcessId | None  # a rank's agent
    rank_info: RankInfo | None
    stack_socket: int | None
    handle: int | None  # a pidfd of the trainer
    command: Command | None  # for a followed trainer
    earlier_request: str  # to stop, from before that took its place
    restarter: ProcessId | None  # the supervisor or agent, if a restart may want the slots


class WriterProcess:
    """The trainer's handle on its checkpoint writer, which is started once there is something to write."""

    def __init__(self, events: EventWriter, memory: SharedMemory, command: Command | None = None) -> None:
        self._events, self._memory, self.command = events, memory, command
        self._socket: int | None = None
        self._earlier_request = ""
        self._process: ProcessId | None = None

    @property
    def restarter(self) -> ProcessId | None:
        """The process that restarts the training if a trainer is killed."""
        return self.command.restarter_of(self._events.role) if self.command else None

    def watch_on(self, stack_socket: int, earlier_request: str) -> None:
        """Make the writer the watchdog too, for a trainer that has no supervisor or agent of its own."""
        self._socket, self._earlier_request = moved_up(stack_socket), earlier_request

    def start_watchdog(self) -> None:
        """Start the writer ahead of the first snapshot if it is the watchdog too."""
        if self._socket is not None:
            self.start()

    def start(self) -> None:
        """Start the writer through a shell that exits at once, so that the script never finds it among its children.

        A writer that has been killed is replaced, or nothing would reach the disk until the trainer ends.
        """
        if self._process and self._process.may_be_alive():
            return
        events, descriptors = self._events, self._memory.descriptors
        parent = ProcessId.with_id(os.getppid()) if events.rank_info and self._socket is None else None
        handle = None if self._socket is None else open_handle()
        folder, trainer = str(events.folder.path), ProcessId.current()
        task = _Task(
            folder,
            descriptors,
            trainer,
            parent,
            events.rank_info,
            self._socket,
            handle,
            None if self._socket is None else self.command,
            self._earlier_request,
            self.restarter,
        )
        # A batch system sends these to every process of a job, and the writer has to outlast the trainer.
        ignored = " ".join(number.name.removeprefix("SIG") for number in REQUESTS_TO_STOP)
        shell = ["/bin/sh", "-c", f'trap "" {ignored}; "$@" >/dev/null & echo $!', "sh"]
        started = subprocess.run(
            [*shell, *EntryPoint.CHECKPOINT_WRITER.command(), json.dumps(asdict(task))],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            pass_fds=[*descriptors, *filter(None, [self._socket, handle])],
            start_new_session=True,
            check=True,
        )
        if handle:
            os.close(handle)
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
    command, memory, kills_before = task.command, SharedMemory(task.descriptors), cgroup.memory().oom_kills
    events = EventWriter(RunFolder.at(task.folder), task.rank_info, Role.FOLLOWED if command else Role.OWN)
    settings = (command.hang_timeout_s, command.root, task.earlier_request) if command else (None, None, "")
    watchdog, disk = None, futures.ThreadPoolExecutor(1)  # A death is seen in the middle of a long write too.
    with contextlib.suppress(psutil.NoSuchProcess):
        if task.stack_socket:
            watchdog = Watchdog(task.trainer.pid, socket.socket(fileno=task.stack_socket), events, memory, *settings)
    with watchdog.running() if watchdog else contextlib.nullcontext():
        _write_while_alive(task.trainer, memory, events, disk)
        exit_code = exit_code_of(task.trainer.pid, task.handle)
    if command and command.is_supervised:  # Whoever reads the trainer's output would wait for this process too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    has_spoken = read_run_state(events.folder).training_outcome is not None and command is not None
    if command or (task.rank_info and not (task.parent and task.parent.may_be_alive())):
        record_unseen_end(events, memory, exit_code, oom_killed_since(kills_before), command.root if command else None)
    if watchdog:
        watchdog.note_end("finished" if exit_code == 0 else "dead")
    run_state = read_run_state(events.folder)
    supervised = any(process.may_be_alive() for process in run_state.processes)
    has_own_slots = command or task.rank_info  # Otherwise they are the supervisor's, and pass to the next trainer.
    if has_own_slots and task.restarter and task.restarter.may_be_alive() and can_hand_over(run_state, events, memory):
        hand_over(memory, events, disk.shutdown)
        return
    disk.shutdown()
    if supervised and run_state.resumable and not has_own_slots:
        _write_beside_restart(memory, events.folder, was_killed=run_state.outcome is None)
        return
    message = save_result_text(finalize_checkpoints(memory, events))
    if command:
        _keep_while_command_runs(command, memory, events)
    if message and not (supervised or has_spoken):  # Otherwise another process tells the user.
        say(f"relight: the training process is gone.\n{message}")


def _write_beside_restart(memory: SharedMemory, folder: RunFolder, *, was_killed: bool) -> None:
    """Write the last snapshot and no more. A new trainer may have the folder by now, or the supervisor will tidy it."""
    try:
        persist(memory, folder)
    except RecordError as problem:
        if was_killed:  # A supervisor that restarts it will not learn of this.
            say(f"relight: {not_saved_text(str(problem))}")
    persist_position(memory, folder)


def _keep_while_command_runs(command: Command, memory: SharedMemory, events: EventWriter) -> None:
    """Write the last snapshot of a training that has finished. The command may yet fail, and lose what it made."""
    if command.is_supervised and read_run_state(events.folder).training_outcome in ("finished", None):
        with contextlib.suppress(RecordError):
            persist(memory, events.folder, periodic=True)
        persist_position(memory, events.folder)
    if not command.is_supervised:
        discard_if_finished(events.folder)


def _write_while_alive(trainer: ProcessId, memory: SharedMemory, events: EventWriter, disk: futures.Executor) -> None:
    """Write the newest snapshot on a timer. A rank writes those that the ranks have agreed on instead.

    The last write may still be under way on `disk`. The slots' locks do not keep this process's own threads out.
    """
    complained, next_look, next_write = False, 0.0, time.monotonic() + (0 if events.rank_info else save_every_s())
    earlier = earlier_writers(events.folder)

    def write() -> None:
        nonlocal complained
        try:
            if events.rank_info:
                persist_wanted(memory, events.folder)
            else:
                persist(memory, events.folder, periodic=True)
        except RecordError as problem:
            if not complained:
                say(f"relight: {problem} Training goes on, and the snapshots stay in memory.")
            complained = True

    while not trainer.wait(max(0, min(next_look, next_write) - time.monotonic())):
        if time.monotonic() >= next_look:
            next_look = give_way(memory, events) + time.monotonic()
        if time.monotonic() < next_write:
            continue
        if earlier := [writer for writer in earlier if writer.runs_here()]:  # Waiting would hold a slot's lock.
            next_write = time.monotonic() + _RANK_POLL_S
            continue
        writing = disk.submit(write)
        while futures.wait([writing], _DEATH_POLL_S).not_done:
            if not trainer.runs_here():
                return
        writing.result()
        next_write = time.monotonic() + (_RANK_POLL_S if events.rank_info else save_every_s())
