"""Finding the run and the checkpoints from which a script without a `Run` goes on."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from relight.record.checkpoint.handover import UnwrittenCheckpoint, offered_snapshot
from relight.record.checkpoint.manifest import LOOPS, Checkpoint, ManifestEntry, list_checkpoints
from relight.record.config import Program
from relight.record.events.reader import run_state_if_readable
from relight.record.folder import RunFolder, runs_at
from relight.record.loops import FrameSite, Sources
from relight.util.errors import RecordError
from relight.util.files import display_path
from relight.util.process import ProcessId
from relight.util.validate import from_json

if TYPE_CHECKING:  # `explain` imports this module, and works where there is no fcntl.
    from relight.record.shm import SharedMemory

RESUMING = "Resuming"  # the subject of a gap
NOT_REACHED = "the script has ended without coming to the loop that it was in"
_NO_POSITION = "its checkpoints lack the place in the script's loops"
_AMBIGUOUS = "several of its trainings had the same script and arguments, so there is no telling which is which"
_MAX_RANKS_READ = 8  # Only the stages of a pipeline have loops of their own.


def unfinished_run_of(program: Program) -> Path | None:
    """Return the folder of the latest run of this very command, unless that has finished."""
    with suppress(RecordError):
        for folder in runs_at(None):
            run_state = run_state_if_readable(folder.followed())
            if run_state.program and run_state.program.is_same_command(program):
                return None if run_state.outcome == "finished" else folder.followed().path
    return None


def folders_of(root: RunFolder) -> list[RunFolder]:
    """Return the run folder and the folders of the trainings of all its starts."""
    return run_state_if_readable(root).trainings.folders_in(root)


def left_in_memory(memory: "SharedMemory", folder: RunFolder) -> Checkpoint | None:
    """Describe a dead trainer's last snapshot as the checkpoint that it will be, if a script can go on from it.

    A restart loads it from its slot, and so need not wait for its files. A rank's has only a part of the state.
    """
    if (slot := memory.newest_unlocked()) is None or "part" in slot.manifest():
        return None
    saved = UnwrittenCheckpoint.of([slot], folder)
    return saved if saved.has_position and not saved.process.is_same(ProcessId.current()) else None


def resume_point(folder: RunFolder, in_memory: Checkpoint | None = None) -> Checkpoint | None:
    """Return the newest state of one training from which a script can go on: on disk, handed over, or `in_memory`."""
    points = (saved for saved in (*_states_in(folder), in_memory) if saved and saved.has_position)
    return max(points, key=lambda saved: saved.created, default=None)


def _states_in(folder: RunFolder) -> list[Checkpoint]:
    unwritten = offered_snapshot(folder)  # First: if its writers end meanwhile, it is on disk.
    return [*list_checkpoints(folder)[0], *filter(None, [unwritten])]


def resume_points(root: RunFolder, in_memory: Checkpoint | None = None) -> list[Checkpoint]:
    """Return one for each of the command's trainings that has one. Unfinished trainings come first."""
    folders = sorted(folders_of(root), key=lambda folder: run_state_if_readable(folder).training_outcome == "finished")
    return list(filter(None, (resume_point(folder, in_memory if folder == root else None) for folder in folders)))


def resumes_on_request(root: RunFolder) -> bool:
    """Return whether the run has a training that goes on only under `--resume`."""
    return any(saved.resumes_on_request for saved in resume_points(root))


def is_ambiguous(root: RunFolder) -> bool:
    """Return whether two of the command's trainings could not be told apart in a later start."""
    keys = [key for key in run_state_if_readable(root).trainings.places.values() if key]
    return len(set(keys)) < len(keys)


def why_no_position(root: RunFolder) -> str | None:
    """Return the reason that a training has recorded for keeping no position."""
    gaps = (gap for folder in folders_of(root) for gap in run_state_if_readable(folder).trainings.gaps)
    return next((gap.why for gap in gaps if gap.what == RESUMING), None)


def check_resumable(root: RunFolder, home: str, in_memory: Checkpoint | None = None) -> None:
    """Raise RecordError, before anything has started, if there is training to lose and no way back to it."""
    points = resume_points(root, in_memory)
    for saved in (saved for saved in points if saved.resumes_on_request):
        try:
            if is_ambiguous(root):
                raise RecordError(_AMBIGUOUS)
            Sources().match(frame_sites(saved.entries[LOOPS], home) if LOOPS in saved.entries else [])
        except RecordError as problem:
            raise RecordError(refusal(saved, str(problem))) from None
    listings = [] if points else [list_checkpoints(folder) for folder in folders_of(root)]
    problems = "; ".join(problem for _, damaged in listings for problem in damaged)
    if trained := [saved for whole, _ in listings for saved in whole if saved.step > 1]:
        why = ", since ".join(filter(None, [_NO_POSITION, why_no_position(root)]))
        raise RecordError(refusal(trained[0], problems or why))
    if problems:
        raise RecordError(f"cannot resume {display_path(root.path)}: {problems}.")


def saved_stacks(root: RunFolder, home: str, in_memory: Checkpoint | None = None) -> list[list[FrameSite]]:
    """Return every stack of open loops that a process under the command may have to get back into."""
    stacks: list[list[FrameSite]] = []
    checkpoints = (saved for folder in folders_of(root) for saved in _states_in(folder))
    for saved in (saved for saved in (in_memory, *checkpoints) if saved and LOOPS in saved.entries):
        for rank in range(min(saved.ranks, _MAX_RANKS_READ)):
            with suppress(RecordError):
                stacks += [] if (sites := frame_sites(saved.entry_of_rank(LOOPS, rank), home)) in stacks else [sites]
    return stacks


def frame_sites(entry: ManifestEntry, home: str) -> list[FrameSite]:
    """Return the saved frames. Files that lay in the command's working directory are now looked for in `home`."""
    try:
        sites, old = from_json(list[FrameSite], entry.state["frames"]), Path(entry.state["home"])
        moved = {
            site.file: str(home / file.relative_to(old))
            for site in sites
            if (file := Path(site.file)).is_relative_to(old)
        }
        return [replace(site, file=new) if os.path.exists(new := moved.get(site.file, "")) else site for site in sites]
    except (KeyError, TypeError) as error:
        raise RecordError("its record of the script's loops cannot be read") from error


def refusal(checkpoint: Checkpoint, why: str) -> str:
    """Return the message for a resume that cannot be done, with the way to the newest weights beside `checkpoint`."""
    folder = RunFolder(checkpoint.path.parents[1])
    newest = next(iter(list_checkpoints(folder)[0]), checkpoint)
    return (
        f"cannot resume {display_path(folder.path)}: {why}.\n  Its checkpoints are untouched. To load the weights of "
        f"step {newest.step} in the script: relight.restore(dir={display_path(newest.path)!r}, model=model)"
    )
