"""Choosing the folder of a run that is about to start."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from relight.record.checkpoint.handover import wait_for_last_snapshot
from relight.record.checkpoint.manifest import remove_unfinished
from relight.record.config import Program
from relight.record.events.reader import RunState, read_run_state
from relight.record.events.writer import EventWriter
from relight.record.failed_batch import forget_failed_batch
from relight.record.folder import RUNS, RunFolder, is_private, temporary_runs
from relight.util.console import say
from relight.util.errors import RecordError, reason
from relight.util.files import display_path
from relight.util.locks import locked
from relight.util.process import ProcessId
from relight.util.timeouts import WRITER_WAIT_OF_NEW_RUN_S


def start_run(program: Program, path: Path | None) -> EventWriter:
    """Record a start in the folder `path`, or in a new numbered one.

    Raises RecordError, having changed nothing, if the named folder cannot be used.
    """
    with _named_folder(path) if path else nullcontext(_default_folder(program.title)) as folder:
        events = EventWriter(folder)
        events.started(program)
    return events


def move_run(events: EventWriter, program: Program, path: Path) -> None:
    """Move a run to the folder that its script has named, and point the folder that `relight run` made there."""
    left, run_state = events.folder, read_run_state(events.folder)
    with _named_folder(path) as folder:
        events.move_to(folder)
        events.started(program)
    if group := run_state.group:
        events.group_started(group.launch, group.attempt, group.size, supervised=group.supervised)
    for process in run_state.processes:
        events.joined(process)
    left.forwarding.symlink_to(folder.path)


def wait_for_earlier_attempt(folder: RunFolder) -> None:
    """Wait for the last snapshot of an earlier attempt. Raises RecordError if a checkpoint writer does not end."""
    if writer := wait_for_last_snapshot(folder, WRITER_WAIT_OF_NEW_RUN_S):
        where = display_path(folder.path)
        raise RecordError(f"{where} is still being written by process {writer.pid}. Try again later.")


def refuse_if_taken(path: Path, run_state: RunState) -> None:
    """Raise RecordError if the folder holds a run that is live or finished."""
    followed = [trainer.process for trainer in run_state.trainings.trainers.values() if trainer.followed]
    left_running = [process for process in followed if process.runs_here() and not run_state.trainings.outcome]
    if users := run_state.processes if run_state.live else _supervisors(run_state) or left_running:
        owner = f"process {users[-1].pid} on {users[-1].host}"
        raise RecordError(f"{display_path(path)} is in use by {owner}. Name another folder.")
    if run_state.outcome == "finished":
        raise RecordError(f"{display_path(path)} holds a finished run. Name another folder.")


def _supervisors(run_state: RunState) -> list[ProcessId]:
    """Return the run's processes that outlive a failed trainer and have recorded no exit code. They may restart it."""
    is_open = run_state.outcome == "failed" and run_state.exit_code is None and not run_state.group
    others = [process for process in run_state.processes if process.pid != os.getpid() and process.runs_here()]
    return others if is_open and len(run_state.processes) > 1 else []


@contextmanager
def _named_folder(path: Path) -> Iterator[RunFolder]:
    """Yield the folder, and keep other starts out until the block has recorded this one."""
    with ExitStack() as held:
        with suppress(OSError):  # `_checked_folder` has the message for a folder that cannot be written.
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            held.enter_context(locked(RunFolder(path).start_lock))
        yield _checked_folder(path)


def _checked_folder(path: Path) -> RunFolder:
    try:
        if not RunFolder(path).header.exists():
            return RunFolder.create(path)
    except OSError as error:
        cause = "it is a file" if os.path.isfile(path) else reason(error)
        raise RecordError(f"cannot write the run folder {display_path(path)}: {cause}. Name another one.") from error
    folder = RunFolder.open(path)
    run_state = read_run_state(folder)
    refuse_if_taken(path, run_state)
    if not os.access(path, os.W_OK):
        raise RecordError(f"cannot write the run folder {display_path(path)}: Permission denied. Name another one.")
    wait_for_earlier_attempt(folder)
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
        (parent := temporary_runs()).mkdir(mode=0o700, exist_ok=True)
        parent = parent if is_private(parent) else Path(tempfile.mkdtemp(prefix=f"{RUNS}-"))
        folder = RunFolder.create_numbered(parent, program)
    except OSError as error:
        raise RecordError(f"{problem}, nor to a temporary folder. Name a run folder that can be written.") from error
    say(f"relight: {problem}. This run is kept in {folder.path} instead.")
    return folder
