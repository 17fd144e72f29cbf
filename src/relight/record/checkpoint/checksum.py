"""The CRC-32 of a checkpoint's files. zlib's alone takes longer than loading them, so zlib-ng computes it."""

import os
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

_READ_BYTES = 256 << 10  # It stays in the processor's cache.
_MIN_THREAD_BYTES = 32 << 20
_MAX_THREADS = 8


def crc32(content: bytes | memoryview, before: int = 0) -> int:
    return int(_library().crc32(content, before))


def checksum_of(path: Path) -> int:
    """Read a file and return its CRC-32. Raises OSError, where a mapping of a failing disk would end in SIGBUS."""
    combine: Callable[[int, int, int], int] | None = getattr(_library(), "crc32_combine", None)
    size, checksum = path.stat().st_size, 0
    threads = min(size // _MIN_THREAD_BYTES, os.cpu_count() or 1, _MAX_THREADS)
    if combine is None or threads < 2:
        return _checksum_of_range(path, 0, size)
    bounds = [size * share // threads for share in range(threads + 1)]
    with ThreadPoolExecutor(threads) as pool:
        shares = pool.map(_checksum_of_range, [path] * threads, bounds, bounds[1:])
        for share, start, end in zip(shares, bounds, bounds[1:], strict=False):
            checksum = combine(checksum, share, end - start)
    return checksum


def _checksum_of_range(path: Path, start: int, end: int) -> int:
    checksum, buffer = 0, memoryview(bytearray(_READ_BYTES))
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        while start < end and (length := file.readinto(buffer[: end - start])):
            checksum, start = crc32(buffer[:length], checksum), start + length
    return checksum


@cache
def _library() -> Any:
    """Return zlib-ng, or zlib in an environment that only borrows relight: zlib-ng's binary suits one Python alone."""
    try:
        from zlib_ng import zlib_ng
    except ImportError:
        return zlib
    return zlib_ng
