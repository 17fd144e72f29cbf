"""Giving each training under a command its place in the run folder.

The first has the run folder itself. Each later one has a folder of the same kind under trainings/.
"""

import itertools
from pathlib import Path

from relight.record.checkpoint.manifest import remove_unfinished
from relight.record.checkpoint.persist import discard_snapshots
from relight.record.command import Command
from relight.record.config import Program
from relight.record.events.reader import RunState, read_run_state, run_state_if_readable, trainings_in
from relight.record.events.writer import EventWriter, Role
from relight.record.failed_batch import forget_failed_batch
from relight.record.folder import OWN_PLACE, RunFolder
from relight.record.rank_info import RankInfo, launch_named
from relight.record.rank_join import join_group, start_or_join
from relight.util.console import say
from relight.util.locks import locked
from relight.util.process import ProcessId

OF_INNER_RUN = "inner"  # the key of a `relight run` under the command, which speaks for itself
_STARTS_ANEW = (
    "relight: this training starts anew, since several earlier ones had the same script and arguments. To resume such "
    "trainings, give each its own relight.Run(dir=...)."
)
_MAX_SEARCHED = 20
_FINISHED_KEPT = 4  # A sweep must not fill the disk.


def take_place(
    command: Command, program: Program, rank_info: RankInfo | None, *, is_own: bool, can_replay: bool
) -> EventWriter:
    """Record that this process trains, and return the writer for its place. Raises OSError or RecordError.

    `is_own` says that the supervisor has started this process as its trainer.
    """
    root = command.root
    with locked(root.start_lock):
        whole = read_run_state(root)
        key = _key(command, whole, program, rank_info)
        place = _place_of_group(root, whole, rank_info) if rank_info else None
        if is_new := place is None:
            place = _free_place(root, whole, key, is_own=is_own)
        folder = root.of_training(str(place))
        if is_new and place != OWN_PLACE:
            _start_in(folder, program)
        if place not in whole.trainings.places:
            EventWriter(root).claimed(str(place), key)
            _discard_old_snapshots(root, whole)
        events = EventWriter(folder, rank_info)
        if not (is_own and place == OWN_PLACE and rank_info == command.rank_info):
            if rank_info:
                events = join_group(folder, read_run_state(folder), rank_info, supervised=place == OWN_PLACE)
            else:
                events.joined(ProcessId.current())
            events.role = Role.FOLLOWED
        events.training_began(program, can_replay=can_replay)
    return events


def take_named_place(
    command: Command, program: Program, rank_info: RankInfo | None, path: Path, *, can_replay: bool
) -> EventWriter:
    """Record that this process trains in the folder that its script has named. Raises RecordError."""
    events = start_or_join(program, path, rank_info)
    events.role = Role.FOLLOWED
    events.training_began(program, can_replay=can_replay)
    EventWriter(command.root).claimed(str(events.folder.path), "")
    return events


def release_place(command: Command, folder: RunFolder) -> None:
    """Give up a place in which nothing has been trained."""
    if folder.path.is_relative_to(root := command.root.path) and not (folder.path == root and command.rank_info):
        EventWriter(command.root).released(str(folder.path.relative_to(root)))


def discard_if_finished(folder: RunFolder) -> None:
    """Delete the periodic checkpoints of a training that has finished, and has saved what it wanted saved."""
    run_state = run_state_if_readable(folder)
    if run_state.training_outcome == "finished" and not run_state.resumable:
        discard_snapshots(folder)


def latest_trainings(root: RunFolder, whole: RunState | None = None) -> list[RunFolder]:
    """Return the folders of the command's last few trainings. A sweep may have too many to read them all."""
    return trainings_in(root, whole)[-_MAX_SEARCHED:]


def has_had_place(command: Command, program: Program) -> bool:
    """Return whether this program, as one process, has trained under an earlier start of the command."""
    whole = run_state_if_readable(command.root)
    return _key(command, whole, program, None) in whole.trainings.earlier_places.values()


def _key(command: Command, whole: RunState, program: Program, rank_info: RankInfo | None) -> str:
    """Return what tells a training from the command's others. In a project that has moved, it keeps its earlier key."""
    identities = [program.identity]
    if program.is_script and (script := Path(program.identity)).is_relative_to(command.home):
        identities += [str(home / script.relative_to(command.home)) for home in whole.trainings.earlier_homes]
    arguments = "ranks" if rank_info else program.to_record()["arguments"]  # A launcher may add to those of each rank.
    keys = [launch_named(repr([identity, arguments])) for identity in identities]
    return next((key for key in keys if key in whole.trainings.earlier_places.values()), keys[0])


def _place_of_group(root: RunFolder, whole: RunState, rank_info: RankInfo) -> str | None:
    """Return the place at which the other ranks of this launch wait for this one, if they have taken one."""
    for place in dict.fromkeys([OWN_PLACE, *list(whole.trainings.places)[-_MAX_SEARCHED:]]):
        run_state = whole if place == OWN_PLACE else run_state_if_readable(root.of_training(place))
        group, is_awaited = run_state.group, rank_info.rank not in run_state.trainings.trainers
        is_same_launch = group is not None and group.launch == rank_info.launch
        if group and is_same_launch and (group.attempt < rank_info.attempt or is_awaited):
            return place
    return None


def _free_place(root: RunFolder, whole: RunState, key: str, *, is_own: bool) -> str:
    """Return the place for a new training. A `Run` resumes from what it finds there, so that must not be another's."""
    taken, earlier = whole.trainings.places, whole.trainings.earlier_places
    if is_own and not whole.trainings.trainers and not whole.group and (whole.restarts or OWN_PLACE not in taken):
        return OWN_PLACE
    root_is_free = whole.program is not None and not (OWN_PLACE in taken or whole.group or whole.outcome)
    alike = [place for place, its_key in earlier.items() if its_key == key]
    if len(alike) == 1 and alike[0] not in taken and (root_is_free or alike[0] != OWN_PLACE):
        return alike[0]
    if len(alike) > 1 and any(run_state_if_readable(root.of_training(place)).resumable for place in alike):
        say(_STARTS_ANEW)
    if root_is_free and earlier.keys() <= {OWN_PLACE}:
        return OWN_PLACE
    folders = (root.trainings / str(number) for number in itertools.count(len(taken) + 1))
    return str(next(folder for folder in folders if not folder.exists()).relative_to(root.path))


def _start_in(folder: RunFolder, program: Program) -> None:
    if not folder.header.exists():
        folder.write_header()
    remove_unfinished(folder)
    forget_failed_batch(folder)
    (events := EventWriter(folder)).started(program)
    events.close()


def _discard_old_snapshots(root: RunFolder, whole: RunState) -> None:
    for folder in latest_trainings(root, whole)[:-_FINISHED_KEPT]:
        discard_if_finished(folder)
