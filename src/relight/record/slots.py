"""Shared memory that outlives the trainer: two slots for snapshots, and a note of the batch in hand.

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
_HEADER = struct.Struct("<QQQQ")  # sequence number (0: not valid), offset and length of the manifest, and `Disk`
_NOTE_HEADER = struct.Struct("<II")  # length and checksum


class Disk(enum.IntEnum):
    """For ranks, which must all write the same snapshot."""

    NOT_ASKED = 0
    WANTED = 1
    WRITTEN = 2


@dataclass(frozen=True)
class Slot:
    """The header is written last, in one call, so a slot is whole or not valid whenever its writer is killed."""

    descriptor: int

    @property
    def sequence(self) -> int:
        return self._header()[0]

    @property
    def disk(self) -> Disk:
        return Disk(self._header()[3])

    def note_written(self) -> None:
        os.pwrite(self.descriptor, _HEADER.pack(*self._header()[:3], Disk.WRITTEN), 0)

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

    def commit(self, sequence: int, manifest: bytes, offset: int, disk: Disk = Disk.NOT_ASKED) -> None:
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
        """Against other processes. The lock dies with its holder."""
        try:
            fcntl.lockf(self.descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except (BlockingIOError, PermissionError):
            return False
        return True

    def unlock(self) -> None:
        fcntl.lockf(self.descriptor, fcntl.LOCK_UN)

    @contextlib.contextmanager
    def held(self) -> Iterator[bool]:
        """No other process changes it meanwhile. Yields whether it is valid."""
        self.lock(wait=True)
        try:
            yield bool(self.sequence)
        finally:
            self.unlock()

    def _header(self) -> tuple[int, ...]:
        return _HEADER.unpack(os.pread(self.descriptor, _HEADER.size, 0).ljust(_HEADER.size, b"\0"))


class SharedMemory:
    def __init__(self, descriptors: Sequence[int]) -> None:
        self.descriptors = list(descriptors)
        self.slots = [Slot(descriptor) for descriptor in descriptors[:2]]

    @classmethod
    def create(cls) -> "SharedMemory":
        """It has no slots where the system has no memfd."""
        try:
            return cls([os.memfd_create(f"relight-{name}") for name in ("slot", "slot", "batch")])
        except (OSError, AttributeError):
            return cls([])

    def set_inheritable(self, inheritable: bool) -> None:
        for descriptor in self.descriptors:
            os.set_inheritable(descriptor, inheritable)

    def newest_first(self) -> list[Slot]:
        return sorted(self.slots, key=lambda slot: slot.sequence, reverse=True)

    @contextlib.contextmanager
    def newest(self) -> Iterator[Slot | None]:
        """The newest valid slot, which no other process changes meanwhile."""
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
        """Pickled, which for a batch of thousands of samples is ten times as fast as JSON. It stays in memory."""
        content = pickle.dumps(note)
        with contextlib.suppress(OSError, IndexError):
            os.pwrite(self.descriptors[2], _NOTE_HEADER.pack(len(content), zlib.crc32(content)) + content, 0)

    def batch_in_hand(self) -> dict[str, Any]:
        """Empty if it is being written: a torn pickle can ask for any amount of memory."""
        try:
            whole = os.pread(self.descriptors[2], os.fstat(self.descriptors[2]).st_size, 0)
            length, checksum = _NOTE_HEADER.unpack_from(whole)
        except (OSError, IndexError, struct.error):
            return {}
        content = whole[_NOTE_HEADER.size :][:length]
        return dict(pickle.loads(content)) if content and zlib.crc32(content) == checksum else {}
