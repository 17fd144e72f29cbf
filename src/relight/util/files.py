"""Files that are private to their owner, and versioned JSON."""

import errno
import json
import os
import re
import stat
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from relight.util.errors import RecordError, reason

LARGEST_JSON_BYTES = 256 << 20


def open_private(path: str | Path, flags: int) -> int:
    """Open a file, creating it so that only its owner can read it. Serves as an `opener` for `open`."""
    return os.open(path, flags | os.O_CREAT, 0o600)


def create_private(path: Path) -> BinaryIO:
    """Open a new file for writing. Raises FileExistsError rather than overwrite."""
    return open(path, "xb", opener=open_private)


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Write a new file through to the disk, or leave none."""
    encoded = json.dumps(content, allow_nan=False).encode() + b"\n"
    file = create_private(path)
    try:
        with file:
            file.write(encoded)
            file.flush()
            os.fsync(file.fileno())
    except OSError:
        path.unlink()
        raise


def replace_file(path: Path, content: str | bytes) -> None:
    """Replace a file in one step, so that a reader sees the old content or the new, also if two processes write.

    It is not synced to the disk, and so serves only for what is soon out of date.
    """
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}")
    try:
        with open(unfinished, "wb", opener=open_private) as file:
            file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
        os.replace(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)


def read_tail(path: Path, max_bytes: int, start: int = 0) -> bytes:
    """Return the last `max_bytes` of a log, but nothing before the offset `start`. Empty if it cannot be read."""
    with suppress(OSError), open_to_read(path) as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(start if start <= size else 0, size - max_bytes))  # A rotated log starts again at 0.
        return file.read(min(max_bytes, size))
    return b""


def open_to_read(path: Path, largest_bytes: int = sys.maxsize) -> BinaryIO:
    """Open a plain file. Raises OSError at once for a pipe, a device or a file that is too long."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "it is not a plain file")
    if status.st_size > largest_bytes:
        raise OSError(errno.EFBIG, f"it is over {largest_bytes >> 20} MiB, the most that relight reads")
    return path.open("rb")


def read_json(path: Path) -> Any:
    """Read a JSON file. Raises OSError, ValueError or RecursionError."""
    with open_to_read(path, LARGEST_JSON_BYTES) as file:
        return json.load(file)


def read_versioned_json(path: Path, newest_format: int) -> dict[str, Any]:
    """Read a JSON object with a format number. Raises RecordError if it is damaged or of a newer format."""
    try:
        content = read_json(path)
    except OSError as error:
        raise RecordError(f"cannot read {path}: {reason(error)}") from error
    except (ValueError, RecursionError) as error:
        raise RecordError(f"{path} is damaged: it is not valid JSON") from error
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise RecordError(f"{path} was not written by relight: it has no format number")
    if content["format"] > newest_format:
        found = content["format"]
        raise RecordError(f"{path} has format {found}, and this relight reads up to {newest_format}: upgrade relight")
    return content


def files_under(path: Path) -> list[Path]:
    """Return every file and link in a folder and its subfolders. No link is followed."""
    found: list[Path] = []
    for folder, folders, files in os.walk(path):
        found += [Path(folder, name) for name in files]
        found += filter(os.path.islink, (Path(folder, name) for name in folders))
    return found


def paths_matching(folder: Path, pattern: str) -> list[Path]:
    """Return the files and links whose path in the folder matches a regular expression."""
    return [path for path in files_under(folder) if re.fullmatch(pattern, path.relative_to(folder).as_posix())]


def bytes_of(files: Iterable[Path]) -> int:
    """Return the size of the files that exist. One with several names counts once."""
    sizes = {}
    for file in files:
        with suppress(OSError):
            status = file.lstat()
            sizes[status.st_dev, status.st_ino] = status.st_size
    return sum(sizes.values())


def sync_directory(path: Path) -> None:
    """Write a folder's entries through to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    with suppress(OSError):  # Some network file systems refuse this, and commit a rename without it.
        os.fsync(descriptor)
    os.close(descriptor)


def display_path(path: str | Path) -> str:
    """Return a path as the user would type it: relative if it lies under the working directory."""
    try:
        return str(Path(path).absolute().relative_to(Path.cwd()))
    except (ValueError, OSError):
        return str(path)
