"""The keeper: the part of the supervisor that writes slots to disk, every few minutes and when the trainer dies.

It is a process in a session of its own. So it also serves a script under plain `python`, and survives a SIGKILL of the
whole process group.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys

import psutil

from relight.record.console import say
from relight.record.errors import RecordError
from relight.record.folder import RunFolder
from relight.record.history import read_history
from relight.record.incident import Incident
from relight.record.journal import Journal, read_steps_passed
from relight.record.launch import own_program
from relight.record.member import Member
from relight.record.persist import close_out, persist, persist_wanted, save_every_s
from relight.record.process import Process
from relight.record.slots import SharedMemory
from relight.report.text import not_saved_text, saved_text
from relight.supervisor.signals import REQUESTS_TO_STOP
from relight.supervisor.watch import Watch, abort, is_aborted

_STOP_WAIT_S = 30.0
_RANK_POLL_S = 0.2


def start_keeper(journal: Journal, memory: SharedMemory, line: int | None = None) -> Process:
    """Through a shell that exits at once, so that the script never finds the keeper among its children.

    With a `line` it is the watch too, for a rank that has no parent of relight's.
    """
    duty = {"trainer": vars(Process.current()), "member": journal.member and vars(journal.member), "line": line}
    duty["parent"] = vars(Process.with_id(os.getppid())) if journal.member and line is None else None
    python = own_program("relight.supervisor.keeper")
    arguments = [str(journal.folder.path), json.dumps(duty), *map(str, memory.descriptors)]
    # A batch system sends these to every process of a job, and the keeper has to outlast the trainer.
    ignored = " ".join(number.name.removeprefix("SIG") for number in REQUESTS_TO_STOP)
    started = subprocess.run(
        ["/bin/sh", "-c", f'trap "" {ignored}; "$@" >/dev/null & echo $!', "sh", *python, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        pass_fds=[*memory.descriptors, *filter(None, [line])],
        start_new_session=True,
        check=True,
    )
    keeper = Process.with_id(int(started.stdout))
    journal.keeper_started(keeper)
    return keeper


def stop_keeper(keeper: Process) -> None:
    """For a trainer that ends in good order, and does the last writing itself."""
    if keeper.may_be_alive():
        with contextlib.suppress(ProcessLookupError):
            os.kill(keeper.pid, signal.SIGKILL)
        keeper.wait(_STOP_WAIT_S)


def main() -> None:
    path, settings, *descriptors = sys.argv[1:]
    duty, memory = json.loads(settings), SharedMemory([int(each) for each in descriptors])
    journal = Journal(RunFolder.at(path), duty["member"] and Member(**duty["member"]))
    trainer, folder = Process.from_json(duty["trainer"]), journal.folder
    watch = None
    with contextlib.suppress(psutil.NoSuchProcess):
        watch = Watch(trainer.pid, duty["line"], journal, memory, None) if duty["line"] else None
    with watch.running() if watch else contextlib.nullcontext():
        _keep_while_alive(trainer, memory, journal)
    if journal.member and (duty["line"] or not Process.from_json(duty["parent"]).may_be_alive()):
        _record_end_of_rank(journal, watch)
    supervised = any(each.may_be_alive() for each in read_history(folder).processes)  # Then another tells the user.
    try:
        checkpoint = close_out(memory, folder, journal.rank if journal.member else None)
        message = saved_text(checkpoint) if checkpoint else ""
    except RecordError as problem:
        journal.not_saved(str(problem))
        message = not_saved_text(str(problem))
    if message and not supervised:
        say(f"relight: the training process is gone.\n{message}")


def _keep_while_alive(trainer: Process, memory: SharedMemory, journal: Journal) -> None:
    """Ranks agree among themselves on which snapshots are written."""
    complained, write = False, persist_wanted if journal.member else persist
    while not trainer.wait(_RANK_POLL_S if journal.member else save_every_s()):
        try:
            write(memory, journal.folder)
        except RecordError as problem:
            if not complained:
                say(f"relight: {problem} Training goes on, and the snapshots stay in memory.")
            complained = True


def _record_end_of_rank(journal: Journal, watch: Watch | None) -> None:
    """For a rank that has no parent of relight's, and so none that knows its exit code."""
    history, aborted = read_history(journal.folder), is_aborted(journal)
    if history.group and history.group.ranks[journal.rank].outcome is None:
        if not aborted and not history.stops and not history.group.left_early:
            summary = "The process is gone and recorded no end: it was killed, or it crashed."
            steps = read_steps_passed(journal.folder, journal.rank)
            journal.incident(Incident(cause="killed", certain=False, step=steps, rank=journal.rank, summary=summary))
        journal.ended("failed", None, aborted=aborted)
        abort(journal)
    if watch:
        watch.note_end("dead")
