"""A hint for the next start: into how many micro-batches `run.backward` has to split a batch from the outset."""

import contextlib
import json

from relight.record.folder import RunFolder
from relight.util.errors import RecordError
from relight.util.files import read_versioned_json, replace_file

FORMAT = 1
_MAX_MICROBATCHES = 1 << 16


def write_microbatch_hint(folder: RunFolder, rank: int, count: int) -> None:
    """Write a rank's number of micro-batches. Raises OSError."""
    replace_file(folder.microbatch_hint(rank), json.dumps({"format": FORMAT, "pieces": count}))


def read_microbatch_hint(folder: RunFolder, rank: int) -> int:
    """Return a rank's number of micro-batches, or 1 if no hint can be read."""
    with contextlib.suppress(RecordError):
        count = read_versioned_json(folder.microbatch_hint(rank), FORMAT).get("pieces")
        return count if type(count) is int and 1 <= count <= _MAX_MICROBATCHES else 1
    return 1
