"""Shared memory that outlives the trainer: two slots for snapshots, and notes of the batch and of signals.

They are anonymous files (memfd), so they do not count against /dev/shm, and vanish with the last process that has them.
"""

import contextlib
import ctypes
import enum
import errno
import fcntl
import json
import mmap
import os
import pickle
import struct
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from relight.util.descriptors import Descriptor
from relight.util.linux import memfd_create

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

    file: Descriptor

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

    def reserve(self, size: int) -> "ctypes.Array[ctypes.c_char]":
        """Take the memory now, so that a shortage is an OSError here and not a SIGBUS in the middle of a copy."""
        os.posix_fallocate(self.descriptor, 0, size)
        return _mapped(self.descriptor, size, mmap.MAP_POPULATE)

    def map(self) -> "ctypes.Array[ctypes.c_char]":
        return _mapped(self.descriptor, self.size, 0)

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
    """The two snapshot slots and the two notes, as descriptors that the processes of a rank share."""

    def __init__(self, descriptors: Sequence[int]) -> None:
        self._files = [Descriptor(number, _from_parent(number)) for number in descriptors]
        self.slots = [Slot(file) for file in self._files[:2]]

    @property
    def descriptors(self) -> list[int]:
        return [file.fileno() for file in self._files]

    @property
    def size(self) -> int:
        """The bytes that the slots take."""
        return sum(slot.size for slot in self.slots)

    @classmethod
    def create(cls) -> "SharedMemory":
        """Create empty shared memory. It has no slots where the system has no memfd."""
        try:
            return cls([memfd_create(f"relight-{name}") for name in ("slot", "slot", "batch", "signals")])
        except OSError:
            return cls([])

    def close(self) -> None:
        """Let go of the memory. It is freed once no other process has it."""
        while self._files:
            self._files.pop().close()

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
        for file in self._files[2:]:
            os.ftruncate(file.fileno(), 0)

    def _read(self, index: int, offset: int = 0) -> bytes:
        descriptor = self._files[index].fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size - offset, offset)


def _from_parent(number: int) -> Callable[[], int]:
    """Return a function that opens an inherited file again, through the parent's descriptor of the same number."""
    path, own = f"/proc/{os.getppid()}/fd/{number}", os.fstat(number)

    def reopen() -> int:
        if not (os.path.exists(path) and os.path.samestat(os.stat(path), own)):
            raise OSError(errno.EBADF, "the script has closed relight's shared memory")
        return os.open(path, os.O_RDWR)

    return reopen


def _mapped(descriptor: int, size: int, flags: int) -> "ctypes.Array[ctypes.c_char]":
    """Map a file. `mmap.mmap` keeps a descriptor, and closing that drops the lock or hits a file of the script's."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype, length = ctypes.c_ssize_t, ctypes.c_size_t(size)
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    address = libc.mmap(None, length, protection, mmap.MAP_SHARED | flags, descriptor, ctypes.c_long(0))
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = (ctypes.c_char * size).from_address(address)
    weakref.finalize(memory, libc.munmap, ctypes.c_void_p(address), length).atexit = False
    return memory
