"""Shared memory that outlives the trainer: two slots for snapshots, their frozen tensors, and two kinds of note.

They are anonymous files (memfd), so they do not count against /dev/shm, and vanish with the last process that has them.
"""

import contextlib
import enum
import errno
import fcntl
import itertools
import json
import mmap
import os
import pickle
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from relight.util.descriptors import Descriptor
from relight.util.linux import memfd_create, punch_hole
from relight.util.mapping import MappedBytes, allocate, mapped

DATA_START = mmap.PAGESIZE
_HEADER = struct.Struct("<QQQQ")  # sequence number (0: not valid), offset and length of the manifest, `PersistState`
_NOTE_HEADER = struct.Struct("<II")  # length and checksum
_BLOCK_BYTES = 512  # the unit of `st_blocks`
_COMPARE_BYTES = 256 << 10  # It stays in the processor's cache.
_FILES = ("slot", "slot", "batch", "signals", "slots-frozen")


class PersistState(enum.IntEnum):
    """Whether a slot is to be written to disk. Ranks need this, since all must write the same snapshot."""

    NOT_ASKED = 0
    WANTED = 1
    WRITTEN = 2


class Location(NamedTuple):
    """Where a snapshot has a tensor: in its slot, or in the frozen area."""

    dtype: str  # safetensors' name for it
    shape: tuple[int, ...]
    item_bytes: int
    offset: int
    total_bytes: int
    is_frozen: bool = False

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "Location":
        return cls(fields[0], tuple(fields[1]), *fields[2:])


@dataclass(frozen=True)
class FrozenArea:
    """Holds the tensors that both slots share. What a valid slot refers to stays as it is, and so needs no lock."""

    file: Descriptor

    @property
    def descriptor(self) -> int:
        return self.file.fileno()

    @property
    def end(self) -> int:
        return self.file.size()

    @property
    def size(self) -> int:
        """The memory that it takes. The file has holes where tensors have been freed."""
        return os.fstat(self.descriptor).st_blocks * _BLOCK_BYTES

    def extend(self, lengths: Iterable[int]) -> list[int]:
        """Make room for tensors, each on pages of its own, and return their offsets. Raises OSError."""
        *offsets, end = itertools.accumulate(map(_whole_pages, lengths), initial=_whole_pages(self.end))
        if offsets:
            allocate(self.descriptor, offsets[0], end)
        return offsets

    def write(self, offset: int, content: memoryview) -> None:
        written = 0
        while written < len(content):
            written += os.pwrite(self.descriptor, content[written:], offset + written)

    def has(self, offset: int, content: memoryview) -> bool:
        """Return whether these bytes lie at this offset."""
        descriptor = self.descriptor
        pieces = ((at, content[at : at + _COMPARE_BYTES]) for at in range(0, len(content), _COMPARE_BYTES))
        # `==` would compare a memoryview item by item.
        return all(os.pread(descriptor, len(piece), offset + at).startswith(piece) for at, piece in pieces)

    def keep_only(self, kept: Iterable[Location]) -> None:
        """Give the memory of all other tensors back to the system."""
        start = 0
        for offset, length in [*sorted((each.offset, each.total_bytes) for each in kept), (_whole_pages(self.end), 0)]:
            if offset > start:
                punch_hole(self.descriptor, start, offset - start)
            start = _whole_pages(offset + length)

    def map(self) -> MappedBytes:
        return mapped(self.descriptor, self.end)

    def release_memory(self) -> None:
        os.ftruncate(self.descriptor, 0)


@dataclass(frozen=True)
class Slot:
    """Holds one snapshot: a header, the tensors' bytes and a JSON manifest.

    The header is written last, in one call, so a slot is whole or not valid whenever its writer is killed.
    """

    file: Descriptor
    frozen: FrozenArea

    @property
    def descriptor(self) -> int:
        return self.file.fileno()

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
        return self.file.size()

    @property
    def snapshot_bytes(self) -> int:
        """About what its snapshot takes on disk."""
        return (size := self.size) and size + self.frozen.size

    def frozen_locations(self) -> dict[str, Location]:
        """Return where the snapshot's frozen tensors lie, by their object's name and their key."""
        objects = self.manifest()["objects"].items()
        found = ((f"{name}.{key}", each) for name, fields in objects for key, each in fields["tensors"].items())
        return {name: location for name, fields in found if (location := Location.from_json(fields)).is_frozen}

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

    def reserve(self, size: int) -> MappedBytes:
        """Take the memory now, so that a shortage is an OSError here and not a SIGBUS in the middle of a copy."""
        allocate(self.descriptor, 0, size)
        return mapped(self.descriptor, size, mmap.MAP_POPULATE)

    def map(self) -> MappedBytes:
        return mapped(self.descriptor, self.size)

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
    """The two slots, their frozen area and the two notes, as descriptors that the processes of a rank share."""

    def __init__(self, descriptors: Sequence[int]) -> None:
        self._files = [Descriptor(number, _from_parent(number)) for number in descriptors]
        self.slots = [Slot(file, self.frozen) for file in self._files[:2]]

    @property
    def frozen(self) -> FrozenArea:
        """The frozen area. There is none without slots."""
        return FrozenArea(self._files[4])

    @property
    def descriptors(self) -> list[int]:
        return [file.fileno() for file in self._files]

    @property
    def size(self) -> int:
        """The bytes that the slots take, with their frozen tensors."""
        return sum(slot.size for slot in self.slots) + self.frozen.size if self.slots else 0

    @classmethod
    def create(cls) -> "SharedMemory":
        """Create empty shared memory. It has no slots where the system has no memfd."""
        try:
            return cls([memfd_create(f"relight-{name}") for name in _FILES])
        except OSError:
            return cls([])

    @classmethod
    def of_process(cls, pid: int, descriptors: Sequence[int]) -> "SharedMemory":
        """Open the memory that another process has under these descriptors. Raises OSError."""
        paths = [f"/proc/{pid}/fd/{number}" for number in descriptors]
        if list(map(os.readlink, paths)) != [f"/memfd:relight-{name} (deleted)" for name in _FILES]:
            raise OSError(errno.EBADF, "these are not the descriptors of relight's shared memory")
        with contextlib.ExitStack() as on_error:
            numbers = []
            for path in paths:
                numbers.append(os.open(path, os.O_RDWR))
                on_error.callback(os.close, numbers[-1])
            on_error.pop_all()
        return cls(numbers)

    def close(self) -> None:
        """Let go of the memory. It is freed once no other process has it."""
        while self._files:
            self._files.pop().close()

    def set_inheritable(self, inheritable: bool) -> None:
        for descriptor in self.descriptors:
            os.set_inheritable(descriptor, inheritable)

    def newest_first(self) -> list[Slot]:
        return sorted(self.slots, key=lambda slot: slot.sequence, reverse=True)

    def newest_unlocked(self) -> Slot | None:
        """Return the newest valid slot, for reading while no trainer fills one. A writer may be at work on it."""
        return next((slot for slot in self.newest_first() if slot.sequence), None)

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
            os.pwrite(self._files[2].fileno(), _NOTE_HEADER.pack(len(content), zlib.crc32(content)) + content, 0)

    def current_batch(self) -> dict[str, Any]:
        """Return the batch note. A torn note reads as empty, since its pickle could ask for any amount of memory."""
        try:
            whole = self._read(2)
            length, checksum = _NOTE_HEADER.unpack_from(whole)
        except (OSError, IndexError, struct.error):
            return {}
        content = whole[_NOTE_HEADER.size :][:length]
        return dict(pickle.loads(content)) if content and zlib.crc32(content) == checksum else {}

    def signal_log(self) -> int | None:
        """Return a descriptor to which one byte is appended for each signal, as `signal.set_wakeup_fd` does."""
        with contextlib.suppress(OSError, IndexError):
            fcntl.fcntl(descriptor := self._files[3].fileno(), fcntl.F_SETFL, os.O_APPEND | os.O_NONBLOCK)
            return descriptor
        return None

    def note_signal(self, number: int) -> None:
        with contextlib.suppress(OSError):
            if descriptor := self.signal_log():
                os.write(descriptor, bytes([number]))

    def signal_count(self) -> int:
        try:
            return self._files[3].size()
        except (OSError, IndexError):
            return 0

    def signals(self, after: int = 0) -> set[int]:
        """Return the signals that the trainer has been sent, but for the first `after`."""
        with contextlib.suppress(OSError, IndexError):
            return set(self._read(3, after))
        return set()

    def clear_notes(self) -> None:
        for file in self._files[2:4]:
            os.ftruncate(file.fileno(), 0)

    def _read(self, index: int, offset: int = 0) -> bytes:
        descriptor = self._files[index].fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size - offset, offset)


def _whole_pages(length: int) -> int:
    return length + -length % mmap.PAGESIZE


def _from_parent(number: int) -> Callable[[], int]:
    """Return a function that opens an inherited file again, through the parent's descriptor of the same number."""
    path, own = f"/proc/{os.getppid()}/fd/{number}", os.fstat(number)

    def reopen() -> int:
        if not (os.path.exists(path) and os.path.samestat(os.stat(path), own)):
            raise OSError(errno.EBADF, "the script has closed relight's shared memory")
        return os.open(path, os.O_RDWR)

    return reopen
