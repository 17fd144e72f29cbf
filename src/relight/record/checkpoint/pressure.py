"""Giving the slots' memory and the checkpoints' room back to a script that has come to need them."""

from contextlib import suppress

from relight.record.checkpoint.persist import persist
from relight.record.checkpoint.room import SCRIPT_COPIES, make_room
from relight.record.events.writer import EventWriter
from relight.record.shm import SharedMemory
from relight.util.cgroup import free_host_memory
from relight.util.errors import RecordError

_FILL_BYTES_PER_S = 2 << 30  # about as fast as a process can touch new memory
_MIN_PAUSE_S, _MAX_PAUSE_S = 0.05, 2.0
_LEAST_FREE = 0.75  # of the slots' size. They are made only where more than their size stays free.


def give_way(memory: SharedMemory, events: EventWriter) -> float:
    """Free what the script is about to lack, and return the seconds until the next look.

    The checkpoint writer does this, since the script may need the most when it is no longer training.
    """
    make_room(events.folder, SCRIPT_COPIES * max((slot.snapshot_bytes for slot in memory.slots), default=0))
    for slot in reversed(memory.newest_first()):
        if slot.size and (free := free_host_memory()) < _LEAST_FREE * memory.size:
            is_last = slot.snapshot_bytes == memory.size
            if is_last and free > slot.size / 2 and not events.rank_info:  # There is no hurry.
                with suppress(RecordError):
                    persist(memory, events.folder, periodic=True)
            with slot.held():
                slot.release_memory()
            _release_frozen_if_unused(memory)
    spare = free_host_memory() - _LEAST_FREE * memory.size
    return min(max(spare / _FILL_BYTES_PER_S, _MIN_PAUSE_S), _MAX_PAUSE_S) if memory.size else _MAX_PAUSE_S


def _release_frozen_if_unused(memory: SharedMemory) -> None:
    if not any(slot.size for slot in memory.slots):
        with memory.all_held():  # The trainer may be filling one for the first time.
            if not any(slot.size for slot in memory.slots):
                memory.frozen.release_memory()
