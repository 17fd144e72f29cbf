"""Choosing the folder of a run that is about to start."""

import os
import tempfile
from pathlib import Path

from relight.record.checkpoint import remove_unfinished
from relight.record.console import say
from relight.record.errors import RecordError, reason
from relight.record.failed_batch import forget_failed_batch
from relight.record.files import shown
from relight.record.folder import RUNS, RunFolder
from relight.record.history import History, read_history
from relight.record.journal import Journal
from relight.record.launch import Program

KEEPER_WAIT_S = 600.0


def start_run(program: Program, path: Path | None) -> Journal:
    """Raises RecordError, having changed nothing, if the named folder cannot be used."""
    journal = Journal(_default_folder(program.name) if path is None else _named_folder(path))
    journal.started(program)
    return journal


def move_run(journal: Journal, program: Program, path: Path) -> None:
    """The script has named a folder of its own. The one that `relight run` made points there from now on."""
    folder = _named_folder(path)
    left, history = journal.folder, read_history(journal.folder)
    journal.move_to(folder)
    journal.started(program)
    if group := history.group:
        journal.group_started(group.launch, group.attempt, group.size, supervised=group.supervised)
    for process in history.processes:
        journal.joined(process)
    left.forwarding.symlink_to(folder.path)


def wait_for_keepers(folder: RunFolder, history: History) -> None:
    for keeper in history.keepers:
        if not keeper.wait(KEEPER_WAIT_S):
            raise RecordError(f"{shown(folder.path)} is still being written by process {keeper.pid}. Try again later.")


def refuse_if_taken(path: Path, history: History) -> None:
    if history.live:
        owner = history.processes[-1]
        raise RecordError(f"{shown(path)} is in use by process {owner.pid} on {owner.host}. Name another folder.")
    if history.outcome == "finished":
        raise RecordError(f"{shown(path)} holds a finished run. Name another folder.")


def _named_folder(path: Path) -> RunFolder:
    try:
        if not RunFolder(path).header.exists():
            return RunFolder.create(path)
    except OSError as error:
        cause = "it is a file" if os.path.isfile(path) else reason(error)
        raise RecordError(f"cannot write the run folder {shown(path)}: {cause}. Name another one.") from error
    folder = RunFolder.open(path)
    history = read_history(folder)
    refuse_if_taken(path, history)
    if not os.access(path, os.W_OK):
        raise RecordError(f"cannot write the run folder {shown(path)}: Permission denied. Name another one.")
    wait_for_keepers(folder, history)
    remove_unfinished(folder)
    forget_failed_batch(folder)
    folder.note_reopened()
    return folder


def _default_folder(program: str) -> RunFolder:
    try:
        return RunFolder.create_numbered(RUNS, program)
    except OSError as error:
        problem = f"cannot write to {RUNS}: {reason(error)}"
    try:
        spare = Path(tempfile.mkdtemp(prefix=f"{RUNS}-"))
        folder = RunFolder.create_numbered(spare, program)
    except OSError as error:
        raise RecordError(f"{problem}, nor to a temporary folder. Name a run folder that can be written.") from error
    say(f"relight: {problem}. This run is kept in {folder.path} instead.")
    return folder
