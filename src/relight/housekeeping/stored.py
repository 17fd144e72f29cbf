"""Telling relight's files in a checkpoint's folder from those that the user has put there."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from relight.record.checkpoint.exports import exported_files
from relight.record.checkpoint.manifest import FORMAT, MANIFEST, UNFINISHED
from relight.record.folder import RUNS, RunFolder
from relight.util.errors import RecordError
from relight.util.files import files_under, read_versioned_json

_EXPORT_MARGIN_S = 2.0  # A copied folder has its files' times in any order.


@dataclass(frozen=True)
class StoredCheckpoint:
    """A checkpoint, whole or damaged, or what a killed writer has left of one."""

    path: Path
    own_files: list[Path]  # the manifest last, since it names the others
    is_all_own: bool

    @property
    def is_unfinished(self) -> bool:
        return self.path.name.startswith(UNFINISHED)


def stored_checkpoints(folder: RunFolder) -> list[StoredCheckpoint]:
    """Return those of one training. A folder whose manifest cannot be read is not known to be relight's."""
    if folder.checkpoints.is_symlink():  # The user has made it, and what it leads to may serve other runs.
        return []
    drafts = [path for path in folder.checkpoints.glob(f"{UNFINISHED}*") if not path.is_symlink()]
    found = [StoredCheckpoint(path, files_under(path), True) for path in drafts]
    for path in folder.checkpoints.glob("[0-9]*"):
        # relight's own links lead to a temporary folder, which it has used when the disk was full.
        if not path.is_symlink() or path.resolve().parent.parent.name.startswith(f"{RUNS}-"):
            with suppress(RecordError, OSError, KeyError, TypeError, AttributeError):
                found.append(_stored(path))
    return found


def _stored(path: Path) -> StoredCheckpoint:
    manifest = path / MANIFEST
    objects = read_versioned_json(manifest, FORMAT)["objects"]
    names = [name for key, entry in objects.items() for name in (f"{key}.safetensors", *entry.get("files", ()))]
    own = {*(path / name for name in names), *exported_files(path, os.path.getmtime(manifest) + _EXPORT_MARGIN_S)}
    present = set(files_under(path)) - {manifest}
    return StoredCheckpoint(path, [*sorted(own & present), manifest], present <= own)
