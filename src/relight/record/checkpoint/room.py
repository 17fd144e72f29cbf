"""Sharing the disk with the script: periodic checkpoints give way to it, and a rescue goes wherever it fits."""

import errno
import io
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from relight.record.checkpoint.manifest import Checkpoint, discard, free_path, list_checkpoints, read_checkpoint
from relight.record.events.reader import run_state_if_readable
from relight.record.folder import RUNS, RunFolder
from relight.util.console import say_once
from relight.util.errors import RecordError
from relight.util.files import display_path
from relight.util.format import format_bytes

# A script that saves its best and its last state, or replaces its file in one step, needs room for two.
SCRIPT_COPIES = 2


def own_checkpoints(folder: RunFolder) -> list[Checkpoint]:
    """Return this run's checkpoints, newest first, without those of earlier runs that it did not resume."""
    started = run_state_if_readable(folder).started
    return [checkpoint for checkpoint in list_checkpoints(folder)[0] if started and checkpoint.created >= started]


def before_divergence(folder: RunFolder) -> Checkpoint | None:
    """Return the newest checkpoint from before a divergence that the run has not got over. It is the one to keep."""
    return next(iter(kept_for_divergence(folder, own_checkpoints(folder))), None)


def kept_for_divergence(folder: RunFolder, listed: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Return those of the `listed` checkpoints that have the last step before a divergence, if the run has one.

    Pass the listing from which you discard. In a later one, another rank may have replaced rank 0's weights with the
    whole checkpoint, at the same path.
    """
    divergence = run_state_if_readable(folder).divergence
    earlier = [each for each in listed if divergence and each.step <= divergence.good_step]
    return [each for each in earlier if each.step == earlier[0].step]


def periodic_checkpoints(folder: RunFolder) -> list[Checkpoint]:
    """Return the snapshots on disk, newest first, that a later one makes needless."""
    kept = kept_for_divergence(folder, own := own_checkpoints(folder))
    return [each for each in own if each.origin == "snapshot" and each not in kept]


def free_bytes(path: Path) -> float:
    """Return the room on the disk of `path`. A file system that tells no size is taken to have enough."""
    with suppress(OSError):
        if (usage := shutil.disk_usage(path)).total:
            return usage.free
    return float("inf")


def make_room(folder: RunFolder, needed_bytes: int, *, for_script: bool = True) -> bool:
    """Delete periodic checkpoints, oldest first, until that much is free. Return whether it is.

    None is deleted if that would not be enough. Last good states go after the others, and only `for_script`.
    """
    if (lacking := needed_bytes - free_bytes(folder.path)) <= 0:
        return True
    periodic = periodic_checkpoints(folder)
    good = [each for each in own_checkpoints(folder) if for_script and each.origin != "rescue" and each not in periodic]
    periodic = good + periodic
    if sum(checkpoint.size for checkpoint in periodic) < lacking:
        return False
    while periodic and free_bytes(folder.path) < needed_bytes:
        discard(last := periodic.pop())
        if for_script and (last in good or not periodic):
            say_once(f"relight: {display_path(last.path)} was deleted, to leave the script room on the disk.")
    return True


def make_room_beside_script(folder: RunFolder, size: int) -> None:
    """Make room for a checkpoint while the script lives. Raises RecordError if it would take the script's."""
    if not make_room(folder, (1 + SCRIPT_COPIES) * size, for_script=False):
        make_room(folder, SCRIPT_COPIES * size)
        free = format_bytes(free_bytes(folder.path))
        raise RecordError(
            f"a checkpoint takes {format_bytes(size)}, and the {free} that are free are left to the script."
        )


def is_on_same_disk(folder: RunFolder, target: object) -> bool:
    """Return whether a path or an open file, as `torch.save` takes them, shares its disk with the run folder."""
    name = getattr(target, "name", None) if isinstance(target, io.IOBase) else target
    with suppress(OSError):
        return isinstance(name, (str, os.PathLike)) and Path(name).parent.stat().st_dev == folder.path.stat().st_dev
    return False


def is_out_of_room(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def write_wherever_it_fits(folder: RunFolder, write: Callable[[RunFolder], Checkpoint | None]) -> Checkpoint | None:
    """Call `write` for the run folder. If its disk is full, write to a temporary folder, and leave a link to that."""
    try:
        return write(folder)
    except OSError as error:
        if not is_out_of_room(error):
            raise
        full = error
    if _discard_all_but_newest(folder):
        with suppress(OSError):
            return write(folder)
    try:
        with ExitStack() as on_error:
            temporary = Path(tempfile.mkdtemp(prefix=f"{RUNS}-"))
            on_error.callback(shutil.rmtree, temporary, ignore_errors=True)
            checkpoint = write(RunFolder(temporary))
            on_error.pop_all()
    except OSError:
        raise full from None
    with suppress(OSError):  # Without the link, only the message tells where it is.
        if checkpoint:
            folder.checkpoints.mkdir(mode=0o700, exist_ok=True)
            (link := free_path(folder.checkpoints, checkpoint.step)).symlink_to(checkpoint.path)
            return read_checkpoint(link)
    return checkpoint


def _discard_all_but_newest(folder: RunFolder) -> bool:
    newest = own_checkpoints(folder)[:1]
    older = [checkpoint for checkpoint in periodic_checkpoints(folder) if checkpoint not in newest]
    for checkpoint in older:
        discard(checkpoint)
    return bool(older)
