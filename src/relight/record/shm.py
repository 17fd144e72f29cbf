"""Shared memory that outlives the trainer: two slots for snapshots, and a note of the current batch.

They are anonymous files (memfd), so they do not count against /dev/shm, and vanish with the last process that has them.
"""

import contextlib
import enum
import fcntl
import json
import mmap
import os
import pickle
import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

DATA_START = mmap.PAGESIZE
_HEADER = struct.Struct("<QQQQ")  # sequence number (0: not valid), offset and length of the manifest, `PersistState`
_NOTE_HEADER = struct.Struct("<II")  # length and checksum


class PersistState(enum.IntEnum):
    """Whether a slot is to be written to disk. Ranks need this, since all must write the same snapshot."""

    NOT_ASKED = 0
    WANTED = 1
    WRITTEN = 2


@dataclass(frozen=True)
class Slot:
    """Holds one snapshot: a header, the tensors' bytes and a JSON manifest.

    The header is written last, in one call, so a slot is whole or not valid whenever its writer is killed.
    """

    descriptor: int

    @property
    def sequence(self) -> int:
        """A number that rises with each snapshot, or 0 if the slot is not valid."""
        return self._header()[0]

    @property
    def disk(self) -> PersistState:
        return PersistState(self._header()[3])

    def note_written(self) -> None:
        os.pwrite(self.descriptor, _HEADER.pack(*self._header()[:3], PersistState.WRITTEN), 0)

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def manifest(self) -> dict[str, Any]:
        _, offset, length, _ = self._header()
        manifest: dict[str, Any] = json.loads(os.pread(self.descriptor, length, offset))
        return manifest

    def invalidate(self) -> None:
        if self.size:
            os.pwrite(self.descriptor, _HEADER.pack(0, 0, 0, 0), 0)

    def commit(self, sequence: int, manifest: bytes, offset: int, disk: PersistState = PersistState.NOT_ASKED) -> None:
        """Write the manifest at `offset`, and then the header that makes the slot valid."""
        if os.pwrite(self.descriptor, manifest, offset) == len(manifest):
            os.pwrite(self.descriptor, _HEADER.pack(sequence, offset, len(manifest), disk), 0)

    def reserve(self, size: int) -> mmap.mmap:
        """Take the memory now, so that a shortage is an OSError here and not a SIGBUS in the middle of a copy."""
        os.posix_fallocate(self.descriptor, 0, size)
        return mmap.mmap(self.descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)

    def map(self) -> mmap.mmap:
        return mmap.mmap(self.descriptor, 0)

    def release_memory(self) -> None:
        os.ftruncate(self.descriptor, 0)

    def lock(self, *, wait: bool) -> bool:
        """Lock the slot against other processes, and return whether that worked. The lock dies with its holder."""
        try:
            fcntl.lockf(self.descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except (BlockingIOError, PermissionError):
            return False
        return True

    def unlock(self) -> None:
        fcntl.lockf(self.descriptor, fcntl.LOCK_UN)

    @contextlib.contextmanager
    def held(self) -> Iterator[bool]:
        """Hold the lock, and yield whether the slot is valid."""
        self.lock(wait=True)
        try:
            yield bool(self.sequence)
        finally:
            self.unlock()

    def _header(self) -> tuple[int, ...]:
        return _HEADER.unpack(os.pread(self.descriptor, _HEADER.size, 0).ljust(_HEADER.size, b"\0"))


class SharedMemory:
    """The two snapshot slots and the batch note, as descriptors that the processes of a rank share."""

    def __init__(self, descriptors: Sequence[int]) -> None:
        self.descriptors = list(descriptors)
        self.slots = [Slot(descriptor) for descriptor in descriptors[:2]]

    @classmethod
    def create(cls) -> "SharedMemory":
        """Create empty shared memory. It has no slots where the system has no memfd."""
        try:
            return cls([os.memfd_create(f"relight-{name}") for name in ("slot", "slot", "batch")])
        except (OSError, AttributeError):
            return cls([])

    def close(self) -> None:
        """Let go of the memory. It is freed once no other process has it."""
        while self.descriptors:
            os.close(self.descriptors.pop())

    def set_inheritable(self, inheritable: bool) -> None:
        for descriptor in self.descriptors:
            os.set_inheritable(descriptor, inheritable)

    def newest_first(self) -> list[Slot]:
        return sorted(self.slots, key=lambda slot: slot.sequence, reverse=True)

    @contextlib.contextmanager
    def newest(self) -> Iterator[Slot | None]:
        """Yield the newest valid slot with its lock held, or None."""
        for slot in self.newest_first():
            if slot.sequence:
                with slot.held() as valid:
                    if valid:
                        yield slot
                        return
        yield None

    @contextlib.contextmanager
    def all_held(self) -> Iterator[None]:
        with contextlib.ExitStack() as held:
            for slot in self.slots:
                held.enter_context(slot.held())
            yield

    def note_batch(self, note: dict[str, Any]) -> None:
        """Note which batch is being trained on, so that the supervisor can name it after a crash.

        The note is pickled, which for thousands of samples is ten times as fast as JSON. It never reaches the disk.
        """
        content = pickle.dumps(note)
        with contextlib.suppress(OSError, IndexError):
            os.pwrite(self.descriptors[2], _NOTE_HEADER.pack(len(content), zlib.crc32(content)) + content, 0)

    def current_batch(self) -> dict[str, Any]:
        """Return the batch note. A torn note reads as empty, since its pickle could ask for any amount of memory."""
        try:
            whole = os.pread(self.descriptors[2], os.fstat(self.descriptors[2]).st_size, 0)
            length, checksum = _NOTE_HEADER.unpack_from(whole)
        except (OSError, IndexError, struct.error):
            return {}
        content = whole[_NOTE_HEADER.size :][:length]
        return dict(pickle.loads(content)) if content and zlib.crc32(content) == checksum else {}
