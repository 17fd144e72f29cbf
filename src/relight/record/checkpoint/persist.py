"""Writing a slot to disk as a checkpoint. Any process of the run may do this, and doing it twice does no harm."""

import functools
import os
from contextlib import nullcontext, suppress

from relight.record.checkpoint import manifest
from relight.record.checkpoint.handover import wait_for_earlier_writers
from relight.record.checkpoint.manifest import (
    Checkpoint,
    Origin,
    SaveResult,
    discard,
    draft_checkpoint,
    list_checkpoints,
)
from relight.record.checkpoint.room import (
    kept_for_divergence,
    make_room_beside_script,
    own_checkpoints,
    periodic_checkpoints,
    write_wherever_it_fits,
)
from relight.record.checkpoint.safetensors import StoredTensor, chunks_of
from relight.record.checkpoint.shards import RankPart, is_waiting, publish
from relight.record.events.reader import read_run_state
from relight.record.events.writer import EventWriter, Role
from relight.record.folder import RunFolder
from relight.record.shm import Location, PersistState, SharedMemory, Slot
from relight.util.errors import RecordError, reason
from relight.util.process import ProcessId

_SAVE_EVERY_S = 120.0
_KEPT = 2


def save_every_s() -> float:
    """Return how often the newest snapshot is written to disk."""
    return float(os.environ.get("_RELIGHT_SAVE_EVERY_S", _SAVE_EVERY_S))  # Tests cannot wait for minutes.


def persist(
    memory: SharedMemory, folder: RunFolder, *, periodic: bool = False, origin: Origin = "snapshot"
) -> Checkpoint | None:
    """Write the newest snapshot to disk, and return its checkpoint. Raises RecordError.

    Returns None if no snapshot is worth keeping, or if other ranks have yet to write their parts. A `periodic`
    checkpoint is written only if it leaves the script room for its own.
    """
    with memory.newest() as slot:
        return _write(slot, folder, periodic=periodic, origin=origin) if slot else None


def persist_wanted(memory: SharedMemory, folder: RunFolder) -> None:
    """Write the snapshots that the ranks have agreed to keep, oldest first. Raises RecordError."""
    for slot in reversed(memory.newest_first()):
        if slot.disk is PersistState.WANTED:
            with slot.held() as valid:
                try:
                    if valid and slot.disk is PersistState.WANTED:
                        _write(slot, folder, periodic=True)
                except RecordError:
                    slot.note_written()  # Or it would be tried without pause.
                    raise


def persist_until_complete(memory: SharedMemory, folder: RunFolder) -> None:
    """Write this rank's parts, newest first, until one completes a checkpoint. Raises RecordError.

    A rank that died may lack the newest snapshot, but then it has the one before.
    """
    for slot in memory.newest_first():
        with slot.held() as valid:
            written = _write(slot, folder) if valid else None
            if valid and ((written and written.ranks > 1) or "part" not in slot.manifest()):
                return


def _write(
    slot: Slot, folder: RunFolder, *, periodic: bool = False, origin: Origin = "snapshot", even_if_written: bool = False
) -> Checkpoint | None:
    wait_for_earlier_writers(folder)
    snapshot = slot.manifest()
    step, part = snapshot["step"], RankPart(**snapshot.pop("part")) if "part" in snapshot else None
    objects, process = snapshot.pop("objects"), ProcessId(**snapshot.pop("process"))
    if periodic and slot.disk is PersistState.WRITTEN:  # If it is no longer there, it has made room for the script.
        return None
    on_disk, _ = list_checkpoints(folder)
    if part and slot.disk is PersistState.WRITTEN and not even_if_written:
        return next((joined for joined in own_checkpoints(folder) if joined.step >= step and joined.ranks > 1), None)
    written = [checkpoint for checkpoint in on_disk if checkpoint.created == snapshot["created"]]
    if written := [checkpoint for checkpoint in written if origin in ("snapshot", checkpoint.origin)]:
        return written[0]
    if on_disk and not step:  # Untrained weights must not hide an earlier run's.
        slot.note_written()
        return None

    def write(target: RunFolder) -> Checkpoint | None:
        with draft_checkpoint(target, part.rank if part else 0) as draft:
            for name, description in objects.items():
                tensors = {key: _stored(slot, Location.from_json(at)) for key, at in description["tensors"].items()}
                draft.add(name, tensors, **{key: value for key, value in description.items() if key != "tensors"})
            draft.seal(process=process, origin=origin, **snapshot)
            return publish(draft, part)

    if periodic:
        is_sharded = any("sharded" in description for description in objects.values())
        make_room_beside_script(folder, slot.snapshot_bytes * (part.size if part and is_sharded else 1))
    try:
        checkpoint = write(folder) if periodic or part else write_wherever_it_fits(folder, write)
    except OSError as error:
        raise RecordError(f"the snapshot of step {step} could not be written: {reason(error)}.") from error
    slot.note_written()
    if checkpoint:
        prune(folder)
    return checkpoint


def prune(folder: RunFolder) -> None:
    """Keep this run's last two snapshots, whatever is newer than the older one, and its first and last good state."""
    own = own_checkpoints(folder)
    # A later one may hold NaN that the script's recovery has left in a buffer or in the optimizer.
    good = [checkpoint for checkpoint in own if checkpoint.origin == "last-good"]
    snapshots = [checkpoint for checkpoint in own if checkpoint.origin == "snapshot"]
    older = own[own.index(snapshots[_KEPT - 1]) + 1 :] if len(snapshots) >= _KEPT else []
    kept = good + [checkpoint for checkpoint in own if checkpoint.resumes_on_request][:1]
    needless = [*good[1:-1], *(checkpoint for checkpoint in older if checkpoint not in kept)]
    before_rise = kept_for_divergence(folder, own) if needless else []
    for checkpoint in needless:
        if checkpoint not in before_rise:
            discard(checkpoint)


def finalize_checkpoints(memory: SharedMemory, events: EventWriter, *, in_step: bool = False) -> SaveResult:
    """Bring the disk up to date once the trainer writes no more, and return the run's newest checkpoint.

    `in_step` says that all ranks have agreed to stop here, and so have the same newest snapshot.
    """
    try:
        _finalize(memory, events, in_step)
    except RecordError as problem:
        events.not_saved(str(problem))
        return SaveResult(problem=str(problem))
    return SaveResult(next(iter(own_checkpoints(events.folder)), None))


def _finalize(memory: SharedMemory, events: EventWriter, in_step: bool) -> None:
    folder, run_state = events.folder, read_run_state(events.folder)
    if not events.rank_info:  # Other ranks may still be writing.
        with memory.all_held() if run_state.restarts else nullcontext():  # So may the writer from before a restart.
            manifest.remove_unfinished(folder)
    group = run_state.group if events.rank_info else None
    outcome = (group.outcome or group.ranks[events.rank].outcome) if group else run_state.training_outcome
    if outcome == "finished" and not run_state.resumable:  # The script has saved what it wanted saved.
        is_over = events.role is Role.OWN and (group is None or group.outcome)  # Otherwise the command may yet fail.
        if is_over:
            discard_snapshots(folder)
    elif run_state.resumable or not _is_rescued(memory, folder):
        if group and outcome != "finished" and not in_step:
            persist_until_complete(memory, folder)
        else:
            persist(memory, folder)
    if outcome != "finished":
        persist_position(memory, folder)


def discard_snapshots(folder: RunFolder) -> None:
    for checkpoint in periodic_checkpoints(folder):
        discard(checkpoint)


def persist_up_to(step: int, memory: SharedMemory, folder: RunFolder) -> None:
    """Write the newest snapshot that is no later than `step`, if the slots still have one. Raises RecordError."""
    for slot in memory.newest_first():
        with slot.held() as valid:
            if valid and slot.manifest()["step"] <= step:
                _write(slot, folder, even_if_written=_is_pruned_part(slot, folder))
                return


def _is_pruned_part(slot: Slot, folder: RunFolder) -> bool:
    """Return whether a rank's part has been written, and its checkpoint has since made way for later ones."""
    snapshot = slot.manifest()
    if "part" not in snapshot or is_waiting(folder, RankPart(**snapshot["part"])):
        return False
    return not any(each.step == snapshot["step"] and each.ranks > 1 for each in own_checkpoints(folder))


def discard_after(step: int, memory: SharedMemory, folder: RunFolder) -> None:
    """Drop the snapshots that are later than `step`, in the slots and on disk."""
    for slot in memory.slots:
        with slot.held() as valid:
            if valid and slot.manifest()["step"] > step:
                slot.invalidate()
    for checkpoint in periodic_checkpoints(folder):
        if checkpoint.step > step:
            discard(checkpoint)


def persist_position(memory: SharedMemory, folder: RunFolder) -> None:
    """Write the newest snapshot from which an unmodified script can go on. A rescue in the middle of a step is none.

    A rank goes on to its older one, which may be the newest that all ranks have.
    """
    for slot in memory.newest_first():
        with slot.held() as valid, suppress(RecordError):  # The weights are safe already.
            saved_step = max((saved.step for saved in own_checkpoints(folder) if saved.resumes_on_request), default=0)
            if valid and has_position(slot) and slot.manifest()["step"] > saved_step:
                _write(slot, folder, periodic=True)


def has_position(slot: Slot) -> bool:
    """Return whether an unmodified script can go on from the slot's snapshot."""
    return manifest.is_of_unmodified({name: entry["state"] for name, entry in slot.manifest()["objects"].items()})


def _is_rescued(memory: SharedMemory, folder: RunFolder) -> bool:
    """Return whether a rescue has the last snapshot's state, or a later one. A script may train on after a rescue."""
    rescues = [checkpoint for checkpoint in own_checkpoints(folder) if checkpoint.origin == "rescue"]
    with memory.newest() as slot:
        return bool(rescues) and not (slot and slot.manifest()["step"] > rescues[0].step)


def _stored(slot: Slot, at: Location) -> StoredTensor:
    read = functools.partial(chunks_of, (slot.frozen if at.is_frozen else slot).descriptor, at.offset, at.total_bytes)
    return StoredTensor(dtype=at.dtype, shape=at.shape, item_bytes=at.item_bytes, total_bytes=at.total_bytes, read=read)
