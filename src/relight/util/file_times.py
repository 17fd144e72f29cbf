"""When a file was written, by this machine's clock. On NFS the server's clock stamps it, and may be minutes off."""

import functools
import os
import tempfile
import time
from pathlib import Path

_MEASURE_EVERY_S = 60
_RESOLUTION_S = 2.0  # Some file systems keep whole seconds only.


def modified_at(path: Path, near: Path | None = None) -> float:
    """Return a file's time of modification, fit to be compared with `time.time()`. Raises OSError.

    The clock is read in the file's folder, or in the folder `near`, so that one reading serves many folders.
    """
    return path.stat().st_mtime - _clock_offset_s(near or path.parent, time.monotonic() // _MEASURE_EVERY_S)


@functools.lru_cache(maxsize=16)
def _clock_offset_s(folder: Path, _period: float) -> float:
    """Return how far the file system's clock is ahead, from a new file. 0 for a folder that cannot be written."""
    try:
        before = time.time()
        with tempfile.TemporaryFile(dir=folder, prefix=".clock-") as file:
            stamped, after = os.fstat(file.fileno()).st_mtime, time.time()
    except OSError:
        return 0.0
    offset_s = stamped - min(max(stamped, before), after)
    return offset_s if abs(offset_s) > _RESOLUTION_S else 0.0
