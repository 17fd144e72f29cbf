"""Writes an object to a file in pieces, which are fetched in parallel and survive an interruption."""

import hashlib
import os
import threading
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from relight.s3.location import S3Object

PIECE_BYTES = 16 << 20


class Download:
    """A partial file in the staging folder. `missing` holds the offsets of the pieces that it lacks."""

    def __init__(self, wanted: S3Object, target: Path, staging: Path) -> None:
        self.wanted, self.target = wanted, target
        # Named after the version, so that the pieces of two versions never meet.
        self.partial = staging / hashlib.sha256(repr(wanted).encode()).hexdigest()[:32]
        self._notes = self.partial.with_suffix(".pieces")  # A line for each piece that has arrived.
        self.missing = set(range(0, wanted.size or 1, PIECE_BYTES))
        if len(self.missing) > 1:
            self.missing -= self._pieces_on_disk()
        self._lock = threading.Lock()

    @property
    def missing_bytes(self) -> int:
        return sum(self.end_of(start) - start for start in self.missing)

    def end_of(self, start: int) -> int:
        return min(start + PIECE_BYTES, self.wanted.size)

    def write(self, start: int, chunks: Iterable[memoryview]) -> bool:
        """Write a piece, and return whether it was the last."""
        with open(os.open(self.partial, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(start)
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())  # After a power cut, a note or a stamp must not vouch for data that was lost.
        with self._lock:
            self.missing.discard(start)
            # The last piece is never noted, so that there is always one whose arrival finishes the file.
            if self.missing:
                with self._notes.open("a") as notes:
                    notes.write(f"{start}\n")
            return not self.missing

    def finish(self) -> None:
        stamp(self.partial, self.wanted)
        self.target.parent.mkdir(parents=True, exist_ok=True)
        self.partial.replace(self.target)

    def discard(self) -> None:
        self._notes.unlink(missing_ok=True)
        self.partial.unlink(missing_ok=True)

    def _pieces_on_disk(self) -> set[int]:
        with suppress(OSError, ValueError):
            starts = set(map(int, self._notes.read_text().split("\n")[:-1]))
            if starts < self.missing and self.partial.exists():
                return starts
        self.discard()
        return set()


def stamp(file: Path, wanted: S3Object) -> None:
    """Record the object's version in the file's time of modification, so that the user's folder needs no index."""
    os.utime(file, ns=(file.stat().st_atime_ns, _stamp_ns(wanted)))


def is_stamped(file: Path, wanted: S3Object) -> bool:
    try:
        found = file.stat()
    except OSError:
        return False
    # Some file systems keep whole seconds only.
    return found.st_size == wanted.size and found.st_mtime_ns in (_stamp_ns(wanted), wanted.modified * 10**9)


def _stamp_ns(wanted: S3Object) -> int:
    """Return the object's own second, plus microseconds that follow from its ETag."""
    return wanted.modified * 10**9 + zlib.crc32(wanted.etag.encode()) % 10**6 * 1000
