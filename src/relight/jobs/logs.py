"""Reads a log: its end, or all of it while it grows."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from relight.util.errors import explain_os_error
from relight.util.files import display_path, open_private, open_to_read, read_tail

_CHUNK_BYTES = 1 << 16
_POLL_S = 0.25


def tail(log: Path, max_bytes: int) -> str:
    """Return the end of a log that may have been rotated. Whole lines only: half a credential is not recognised."""
    data = (read_tail(_older(log), max_bytes + 1) + read_tail(log, max_bytes + 1))[-max_bytes - 1 :]
    if len(data) > max_bytes:
        data = b"".join(data.splitlines(keepends=True)[1:])
    return data.decode(errors="replace")


def read_log(log: Path, may_grow: Callable[[], bool]) -> Iterator[bytes]:
    """Yield a log from its start, through every rotation, until it grows no more."""
    with explain_os_error(f"cannot read {display_path(log)}"):
        yield from _chunks(log, may_grow)


class LogCopier:
    """Copies what is added to a file to standard output. It keeps to whole lines, since several may take turns."""

    def __init__(self, path: Path, *, from_end: bool = False) -> None:
        self.path, self._offset = path, path.stat().st_size if from_end and path.exists() else 0

    def open_to_append(self) -> BinaryIO:
        return open(self.path, "ab", opener=open_private)

    def copy(self, *, is_last: bool) -> None:
        with suppress(OSError), open_to_read(self.path) as file:  # Opening is what makes NFS show new data.
            file.seek(self._offset)
            for chunk in _rest(file):
                is_whole = is_last or len(chunk) == _CHUNK_BYTES
                end = len(chunk) if is_whole else max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
                self._offset += sys.stdout.buffer.write(chunk[:end])
                sys.stdout.buffer.flush()
                if not is_whole:
                    return


def _chunks(log: Path, may_grow: Callable[[], bool]) -> Iterator[bytes]:
    with suppress(FileNotFoundError), open_to_read(_older(log)) as older:
        yield from _rest(older)
    file: BinaryIO | None = None
    try:
        while True:
            is_last = not may_grow()
            with suppress(FileNotFoundError):
                current = open_to_read(log)  # Opening is what makes NFS show new data.
                if file and os.path.sameopenfile(file.fileno(), current.fileno()):
                    current.seek(file.tell())
                elif file:
                    with suppress(OSError):
                        yield from _rest(file)
                if file:
                    file.close()
                file = current
                yield from _rest(file)
            if is_last:
                return
            time.sleep(_POLL_S)
    finally:
        if file:
            file.close()


def _rest(file: BinaryIO) -> Iterator[bytes]:
    while chunk := file.read(_CHUNK_BYTES):
        yield chunk


def _older(log: Path) -> Path:
    return log.with_name(f"{log.name}.1")
