"""The batch that a run failed on, kept for `relight replay`."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from relight.record.checkpoint.safetensors import StoredTensor, write_tensor_file
from relight.record.folder import RunFolder
from relight.util.errors import RecordError
from relight.util.files import read_versioned_json, write_json
from relight.util.validate import from_json

FORMAT = 1
RANDOM_STATE = "random"  # the name of the CPU generator's state among the tensors


@dataclass(frozen=True, kw_only=True)
class FailedBatch:
    """Says how a replay can fetch the batch again."""

    step: int
    loop: str | None = None  # the line of the script that fetched it
    keys: Any = None  # what the sampler gave
    tensors: list[str] = field(default_factory=list)  # the paths in the batch of those that were kept


def write_failed_batch(folder: RunFolder, batch: FailedBatch, tensors: Mapping[str, StoredTensor]) -> None:
    """Write the batch whole or not at all. An OSError is ignored: without the batch, a replay only takes longer."""
    forget_failed_batch(folder)
    with contextlib.suppress(OSError):
        try:
            if tensors:
                write_tensor_file(folder.failed_tensors, tensors)
            write_json(folder.failed_batch, {"format": FORMAT, **vars(batch)})
        except BaseException:
            forget_failed_batch(folder)
            raise


def forget_failed_batch(folder: RunFolder) -> None:
    for path in (folder.failed_batch, folder.failed_tensors):
        with contextlib.suppress(OSError):
            path.unlink()


def read_failed_batch(folder: RunFolder) -> FailedBatch | None:
    try:
        return from_json(FailedBatch, read_versioned_json(folder.failed_batch, FORMAT))
    except (RecordError, TypeError):
        return None
