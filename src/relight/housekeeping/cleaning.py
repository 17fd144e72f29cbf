"""Deciding what `relight clean` may delete of a run, and deleting it."""

import os
import re
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from relight.housekeeping.stored import StoredCheckpoint, stored_checkpoints
from relight.jobs.job import jobs_of
from relight.jobs.status import status_of
from relight.record.checkpoint.manifest import Checkpoint, discard_folder, list_checkpoints
from relight.record.checkpoint.room import before_divergence
from relight.record.events.reader import read_run_state
from relight.record.folder import RunFolder
from relight.report.report import Report
from relight.util.errors import CommandError, RecordError
from relight.util.files import bytes_of, files_under
from relight.util.locks import locked

_OWN_FOLDERS = r"(trainings/\d+/)?(checkpoints(/.+)?|ranks(/\d+)?)|trainings(/\d+)?|jobs(/\d+(/pods(/.+)?)?)?"
_STARTING_S = 60.0  # A new folder has its header a moment before its first event.


@dataclass(frozen=True, kw_only=True)
class Cleaning:
    """What is to be deleted of one run."""

    folder: RunFolder
    status: str = ""
    why_untouched: str | None = None
    checkpoints: list[StoredCheckpoint] = field(default_factory=list)
    other_files: list[Path] = field(default_factory=list)  # only if the whole run goes; the header last
    kept_steps: list[int] = field(default_factory=list)
    verified: list[Checkpoint] = field(default_factory=list)  # the kept ones that need no second check

    @property
    def is_of_whole_run(self) -> bool:
        return bool(self.other_files)

    @property
    def files(self) -> list[Path]:
        return [*(file for stored in self.checkpoints for file in stored.own_files), *self.other_files]

    @property
    def size(self) -> int:
        return bytes_of(self.files)

    @property
    def foreign_files(self) -> list[Path]:
        """What stays of a run that goes as a whole."""
        own = {*self.files, *(stored.path for stored in self.checkpoints)}
        return sorted(set(files_under(self.folder.path)) - own) if self.is_of_whole_run else []


def plan(folder: RunFolder, *, everything: bool, verified: Collection[Checkpoint] = ()) -> Cleaning:
    """Return what may go. Unless it is `everything`, a run that may still be needed keeps what it goes on from.

    The files of the `verified` checkpoints are not read again, which could take minutes.
    """
    try:
        if folder.path.is_symlink() or folder.forwarding.is_dir():
            return Cleaning(folder=folder, why_untouched="it is kept in a folder of your own")
        report = Report.of(RunFolder.open(folder.path))
        trainings = [folder, *_training_folders(folder)]
        if _is_in_use(report, trainings):
            return Cleaning(folder=folder, status=report.status, why_untouched="it is in use")
        stored = [each for training in trainings for each in stored_checkpoints(training)]
        if everything or report.has_ended_well or not any(any(list_checkpoints(each)) for each in trainings):
            return Cleaning(
                folder=folder, status=report.status, checkpoints=stored, other_files=_other_files(trainings)
            )
        newest = [each for training in trainings for each in _newest_intact(training, verified)]
        kept = [*newest, *filter(None, map(before_divergence, trainings))]
    except (RecordError, CommandError, OSError) as error:
        return Cleaning(folder=folder, why_untouched=str(error))
    # Where none is usable, a damaged one may still hold most of the weights.
    paths, have_one = {each.path for each in kept}, {each.path.parent for each in kept}
    needless = [each for each in stored if each.is_unfinished or each.path.parent in have_one]
    needless = [each for each in needless if each.is_all_own and each.path not in paths]
    steps = sorted({each.step for each in kept})
    return Cleaning(folder=folder, status=report.status, checkpoints=needless, kept_steps=steps, verified=newest)


def carry_out(agreed: Cleaning, *, everything: bool) -> int:
    """Delete what the user has agreed to and may still go, and return its size. Raises OSError.

    The run may have been resumed while the user was asked. A kill at any moment leaves no half checkpoint.
    """
    folder = agreed.folder
    with locked(folder.start_lock):
        now = plan(folder, everything=everything, verified=agreed.verified)
        if not set(now.files) <= set(agreed.files):
            return 0
        size = now.size
        _delete(now)
    with suppress(OSError):
        folder.path.rmdir()
    return size


def _delete(cleaning: Cleaning) -> None:
    for stored in cleaning.checkpoints:
        if stored.is_all_own:
            discard_folder(stored.path)
        for file in stored.own_files:  # Beside the user's files, or to raise the error that `discard` has met.
            file.unlink(missing_ok=True)
    for file in cleaning.other_files:
        file.unlink(missing_ok=True)
    for name, _, _ in os.walk(cleaning.folder.path, topdown=False) if cleaning.is_of_whole_run else ():
        if re.fullmatch(_OWN_FOLDERS, os.path.relpath(name, cleaning.folder.path)):
            with suppress(OSError):
                os.rmdir(name)


def _training_folders(root: RunFolder) -> list[RunFolder]:
    """Return those inside the run folder. The event log may also name one that the script has chosen."""
    paths = () if root.trainings.is_symlink() else root.trainings.glob("[0-9]*")
    return [folder for folder in map(RunFolder, paths) if folder.header.exists() and not folder.path.is_symlink()]


def _is_in_use(report: Report, trainings: list[RunFolder]) -> bool:
    if report.run_state.program is None and time.time() - report.folder.last_active < _STARTING_S:
        return True
    if any(part.status in ("queued", "running") for part in (report, *report.trainings)):
        return True
    # Between two starts of a job, its record says that it has ended.
    if not all(status_of(job).is_over for job in jobs_of(report.folder) if job.id and not job.read_state().ended):
        return True
    # A supervisor outlives a failed trainer, and a checkpoint writer outlives both.
    for run_state in map(read_run_state, trainings):
        trainers = [trainer.process for trainer in run_state.trainings.trainers.values()]
        if any(process.runs_here() for process in (*run_state.processes, *run_state.writers, *trainers)):
            return True
    return False


def _newest_intact(training: RunFolder, verified: Collection[Checkpoint]) -> list[Checkpoint]:
    """Return the newest intact checkpoint, and the newest to resume from. An only one is kept unread."""
    checkpoints, damaged = list_checkpoints(training)
    if len(checkpoints) + len(damaged) < 2:
        return checkpoints
    needed: list[Checkpoint] = []
    for checkpoint in checkpoints:
        is_wanted = not needed or (checkpoint.has_position and not any(each.has_position for each in needed))
        if is_wanted and (checkpoint in verified or _is_intact(checkpoint)):
            needed.append(checkpoint)
    return needed


def _is_intact(checkpoint: Checkpoint) -> bool:
    with suppress(RecordError):
        for name in checkpoint.entries:
            checkpoint.verify(name)
        return True
    return False


def _other_files(trainings: list[RunFolder]) -> list[Path]:
    """Return the files beside the checkpoints, in an order in which a cleaning that was cut short can go on."""
    of_jobs = [file for job in jobs_of(trainings[0]) for file in sorted(job.own_files(), key=job.header.__eq__)]
    return of_jobs + [file for folder in reversed(trainings) for file in (*folder.own_files(), folder.header)]
