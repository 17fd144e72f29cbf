"""Reading a dead training's last snapshot from its checkpoint writers, so that a restart need not wait for the disk.

The writers name their slots in the event log, and other processes of the same user open them through /proc. Nothing
changes those slots any more. The writers end once they have written the snapshot, or have failed to.
"""

import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from relight.record.checkpoint.manifest import LOOPS, POSITION, Checkpoint, ManifestEntry, entries_of_snapshot
from relight.record.events.handovers import Handover
from relight.record.events.reader import ChangingRunState, run_state_if_readable
from relight.record.folder import RunFolder
from relight.util.console import say_once
from relight.util.process import ProcessId
from relight.util.timeouts import WRITER_WAIT_OF_SUPERVISOR_S

if TYPE_CHECKING:
    from relight.record.shm import Slot

_POLL_S = 0.02
_SILENT_WAIT_S = 5.0


@dataclass(frozen=True, kw_only=True)
class UnwrittenCheckpoint(Checkpoint):
    """Describes a snapshot as the checkpoint that it will be. It has no files yet."""

    of_ranks: Sequence[Mapping[str, ManifestEntry]]

    @classmethod
    def of(cls, slots: Sequence["Slot"], folder: RunFolder) -> "UnwrittenCheckpoint":
        """Describe the snapshot of which each rank has its part in one of the `slots`."""
        first, *_ = parts = [slot.manifest() for slot in slots]
        of_ranks = list(map(entries_of_snapshot, parts))
        return cls(
            path=folder.checkpoints / str(first["step"]),
            entries=of_ranks[0],
            of_ranks=of_ranks,
            ranks=len(parts),
            process=ProcessId(**first["process"]),
            origin="snapshot",
            **{name: first[name] for name in ("step", "exact", "created", "notes")},
        )

    def entry_of_rank(self, name: str, rank: int) -> ManifestEntry:
        return self.of_ranks[rank].get(name, self.entries[name])


@contextmanager
def offered_slots(folder: RunFolder) -> Iterator[list["Slot"]]:
    """Yield each rank's slot with the newest snapshot from which all can go on. It is empty if there is none."""
    handovers = sorted(run_state_if_readable(folder).open_handovers, key=lambda handover: handover.rank)
    with ExitStack() as opened:
        slots = []
        if handovers and [handover.rank for handover in handovers] == list(range(handovers[0].size)):
            with suppress(OSError):  # A writer has just ended.
                slots = _newest_in_common([_open_slots(handover, opened) for handover in handovers])
        yield slots


def offered_snapshot(folder: RunFolder) -> Checkpoint | None:
    """Describe the snapshot that the writers of a dead training offer, if they offer one."""
    with offered_slots(folder) as slots:
        return UnwrittenCheckpoint.of(slots, folder) if slots else None


def wait_for_handover(folder: RunFolder, writers: Iterable[ProcessId], timeout_s: float) -> None:
    """Wait until each of the writers has handed its slots over, or has ended."""
    deadline, log = time.monotonic() + timeout_s, ChangingRunState()
    for writer in writers:
        while all(handover.process != writer for handover in log.of(folder).handovers):
            if writer.wait(_POLL_S) or time.monotonic() > deadline:
                break


def wait_for_last_snapshot(folder: RunFolder, timeout_s: float = WRITER_WAIT_OF_SUPERVISOR_S) -> ProcessId | None:
    """Wait until a dead training's last snapshot is handed over or on disk. Return a writer that has taken too long."""
    deadline, writers = time.monotonic() + timeout_s, run_state_if_readable(folder).writers
    wait_for_handover(folder, writers, timeout_s)
    if offered_snapshot(folder):
        return None
    return next((writer for writer in writers if not writer.wait(deadline - time.monotonic())), None)


def earlier_writers(folder: RunFolder) -> list[ProcessId]:
    """Return the living writers from before a restart. Until they end, the disk is theirs."""
    return [handover.process for handover in run_state_if_readable(folder).open_handovers if handover.is_earlier]


def wait_for_earlier_writers(folder: RunFolder) -> None:
    """Wait for the writers from before a restart, unless this is one of them."""
    earlier = earlier_writers(folder)
    for writer in earlier if all(writer.pid != os.getpid() for writer in earlier) else ():
        if not writer.wait(_SILENT_WAIT_S):
            say_once("relight: waiting until the snapshot from before the restart is on disk ...")
            writer.wait(WRITER_WAIT_OF_SUPERVISOR_S)


def _open_slots(handover: Handover, opened: ExitStack) -> list["Slot"]:
    """Return a writer's valid slots, newest first. Raises OSError."""
    from relight.record.shm import SharedMemory  # `explain` imports this module, and works where there is no fcntl.

    memory = SharedMemory.of_process(handover.process.pid, handover.descriptors)
    opened.callback(memory.close)
    return [slot for slot in memory.newest_first() if slot.sequence]


def _newest_in_common(of_ranks: Sequence[Sequence["Slot"]]) -> list["Slot"]:
    """Return the slots of the newest snapshot that all ranks have. One that has died may lack the very last."""
    first, *_ = by_key = [{_key_of(slot.manifest()): slot for slot in slots} for slots in of_ranks]
    common = (key for key in first if key and all(key in slots for slots in by_key))
    return next(([slots[key] for slots in by_key] for key in common), [])


def _key_of(snapshot: Mapping[str, Any]) -> tuple[str, ...] | None:
    """Return what is the same in the parts that make up a whole snapshot, or None if it has no position."""
    objects = snapshot["objects"]
    sharded = sorted(name for name, fields in objects.items() if "sharded" in fields)
    name = snapshot["part"]["name"] if "part" in snapshot else str(snapshot["created"])
    return (name, *sharded) if POSITION in objects or LOOPS in objects else None
