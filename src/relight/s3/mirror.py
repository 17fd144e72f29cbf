"""Keeps a run's newest checkpoints under a prefix, laid out as a run folder so that `relight stage` can fetch it too.

`mirror.json` is written last and names the checkpoints that are whole. The run folder has a copy of it, which tells
whether the two belong together.
"""

import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from relight.record.checkpoint.manifest import (
    MANIFEST,
    Checkpoint,
    free_name,
    free_path,
    list_checkpoints,
    read_checkpoint,
)
from relight.record.events.reader import read_run_state
from relight.record.folder import RunFolder
from relight.s3.bucket import Bucket
from relight.s3.location import Location, S3Object
from relight.s3.stage import Transfer
from relight.util.errors import CommandError, RecordError, explain_os_error, reason
from relight.util.files import display_path, read_versioned_json, replace_file
from relight.util.progress import Progress
from relight.util.validate import from_json

FORMAT = 1
_INDEX = "mirror.json"
_KEPT_CHECKPOINTS = 2


@dataclass
class MirroredCheckpoint:
    """A whole checkpoint in the mirror. The field names are written to mirror.json."""

    name: str
    step: int
    created: float


@dataclass(kw_only=True)
class MirrorIndex:
    """The content of mirror.json, under these field names."""

    run: str
    writer: str  # the last to have joined; two at once would delete each other's uploads
    finished: bool
    checkpoints: list[MirroredCheckpoint]  # the newest first

    def text(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)}) + "\n"


class Mirror:
    """Copies checkpoints between a run folder and a prefix. Its methods raise CommandError."""

    def __init__(self, location: Location) -> None:
        self._location, self._bucket = location, Bucket(location)
        self._writer = uuid.uuid4().hex

    def check(self, folder: RunFolder | None) -> MirrorIndex | None:
        """Return the index, or None for an empty prefix. Refuses a mirror that cannot serve the run in `folder`."""
        index = self._read_index()
        if index is None and any(obj.size for obj in self._bucket.list(self._location.prefix)):
            raise CommandError(f"{self._location} holds other objects than a mirror's. Name a prefix of its own.")
        if index and index.run != (folder and _run_id(folder)):
            if index.finished:
                raise CommandError(f"{self._location} holds a finished run. Name another prefix.")
            if folder and index.checkpoints and list_checkpoints(folder)[0]:
                path = display_path(folder.path)
                raise CommandError(f"{self._location} mirrors another run than {path}. Name another prefix.")
        return index

    def join(self, folder: RunFolder) -> None:
        """Tie the mirror to the folder, and take it over from any earlier writer, whose open uploads are dropped."""
        empty = MirrorIndex(run=_run_id(folder) or self._writer, writer="", finished=False, checkpoints=[])
        index = self.check(folder) or empty
        index.writer = self._writer
        self._write(_INDEX, index.text().encode())
        with suppress(CommandError):  # That takes rights of its own, which the mirror can do without.
            self._bucket.abort_uploads(self._location.key("checkpoints"))
        with explain_os_error(f"cannot write to {display_path(folder.path)}"):
            replace_file(folder.path / _INDEX, index.text())

    def fetch_newer(self, folder: RunFolder, progress: Progress) -> Checkpoint | None:
        """Fetch the mirror's newest whole checkpoint, unless the folder has one as new."""
        index = self._read_index()
        newest_here = max((checkpoint.created for checkpoint in list_checkpoints(folder)[0]), default=0)
        problems = []
        for name in (entry.name for entry in (index.checkpoints if index else ()) if entry.created > newest_here):
            arriving = folder.path / f".arriving-{name}"
            Transfer(self._bucket, arriving, progress).run(self._objects(f"checkpoints/{name}"))
            try:
                with explain_os_error(f"cannot write to {display_path(folder.path)}"):
                    return _adopt(read_checkpoint(arriving), folder)
            except RecordError as problem:
                problems.append(str(problem).replace(display_path(arriving), f"checkpoints/{name}"))
                shutil.rmtree(arriving, ignore_errors=True)
        if problems:
            raise CommandError(f"{self._location} has no whole checkpoint: {'; '.join(problems)}")
        return None

    def send(self, folder: RunFolder) -> int | None:
        """Upload the folder's newest checkpoint and its events. Returns the step of the mirror's newest checkpoint."""
        index = self._own_index()
        newest = next(iter(list_checkpoints(folder)[0]), None)
        try:
            if newest and read_run_state(folder).divergence:
                self._drop_ruined(index, newest)
            if newest and all(entry.created < newest.created for entry in index.checkpoints):
                self._send_checkpoint(newest, index, folder)
                self._own_index()  # Another job may have taken over during the upload.
            self._send_record(folder)
        except (OSError, RecordError) as error:
            raise CommandError(f"cannot read {display_path(folder.path)}: {reason(error)}") from error
        index.finished = read_run_state(folder).outcome == "finished"
        self._write(_INDEX, index.text().encode())
        self._remove_others(index)
        return index.checkpoints[0].step if index.checkpoints else None

    def _drop_ruined(self, index: MirrorIndex, newest: Checkpoint) -> None:
        """Forget the checkpoints that the run has discarded after a divergence, or a resume would fetch them back."""
        index.checkpoints = [entry for entry in index.checkpoints if entry.created <= newest.created]
        self._write(_INDEX, index.text().encode())

    def _send_checkpoint(self, checkpoint: Checkpoint, index: MirrorIndex, folder: RunFolder) -> None:
        name = free_name(checkpoint.step, {entry.name for entry in index.checkpoints})
        self._remove_others(index)  # What an interrupted upload has left.
        with _hard_linked(checkpoint, folder) as files:
            for relative in sorted(files, key=lambda file: file == MANIFEST):
                self._write(f"checkpoints/{name}/{relative}", files[relative])
        entry = MirroredCheckpoint(name, checkpoint.step, checkpoint.created)
        index.checkpoints = [entry, *index.checkpoints][:_KEPT_CHECKPOINTS]

    def _send_record(self, folder: RunFolder) -> None:
        was_live, events = read_run_state(folder).live, folder.events.read_bytes()
        if was_live:  # Another machine could never see these processes end.
            end = {"event": "end", "time": time.time(), "outcome": "interrupted", "exit_code": None}
            events = events.rstrip(b"\n") + f"\n{json.dumps(end)}\n".encode()
        self._write(folder.events.name, events)
        for file in (folder.header, folder.progress):
            if file.exists():
                self._write(file.name, file.read_bytes())

    def _remove_others(self, index: MirrorIndex) -> None:
        kept = {entry.name for entry in index.checkpoints}
        others = [obj.key for name, obj in self._objects("checkpoints").items() if name.split("/")[0] not in kept]
        self._bucket.delete(sorted(others, key=lambda key: not key.endswith(MANIFEST)))

    def _objects(self, under: str) -> dict[str, S3Object]:
        prefix = self._location.key(under)
        return {obj.key.removeprefix(f"{prefix}/"): obj for obj in self._bucket.list(prefix)}

    def _own_index(self) -> MirrorIndex:
        index = self._read_index()
        if index is None or index.writer != self._writer:
            raise CommandError("another job has taken it over" if index else "it has been deleted")
        return index

    def _read_index(self) -> MirrorIndex | None:
        # A listing first: the answer to a HEAD request has no body, and so no reason for a refusal.
        self._bucket.list(self._location.key("checkpoints"))
        if (found := self._bucket.find(self._location.key(_INDEX))) is None:
            return None
        try:
            fields = json.loads(b"".join(self._bucket.read(found, 0, found.size)))
            if fields["format"] > FORMAT:
                raise CommandError(f"{self._location} was written by a later relight: upgrade relight")
            index = from_json(MirrorIndex, fields)
        except (ValueError, KeyError, TypeError) as error:
            raise CommandError(f"{self._location}/{_INDEX} is damaged, or was not written by relight") from error
        index.checkpoints = [entry for entry in index.checkpoints if re.fullmatch(r"[0-9-]+", entry.name)]
        return index

    def _write(self, name: str, content: bytes | Path) -> None:
        self._bucket.write(self._location.key(name), content)


def _run_id(folder: RunFolder) -> str | None:
    with suppress(RecordError):
        return read_versioned_json(folder.path / _INDEX, FORMAT).get("run")
    return None


def _adopt(arrived: Checkpoint, folder: RunFolder) -> Checkpoint:
    """Verify a fetched checkpoint, and move it among the folder's own."""
    for name in arrived.entries:
        arrived.verify(name)
    for path in (arrived.path, *arrived.path.rglob("*")):
        path.chmod(0o700 if path.is_dir() else 0o600)
    folder.checkpoints.mkdir(mode=0o700, exist_ok=True)
    return read_checkpoint(arrived.path.rename(free_path(folder.checkpoints, arrived.step)))


@contextmanager
def _hard_linked(checkpoint: Checkpoint, folder: RunFolder) -> Iterator[dict[str, Path]]:
    """Yield hard links to the checkpoint's files, which keep them if it is pruned before a slow upload ends."""
    links = folder.path / ".mirroring"
    shutil.rmtree(links, ignore_errors=True)
    files = {str(path.relative_to(checkpoint.path)): path for path in checkpoint.path.rglob("*") if path.is_file()}
    with suppress(OSError):  # Not every file system has hard links.
        links.mkdir(mode=0o700)
        for number, (relative, path) in enumerate(files.items()):
            os.link(path, links / str(number))
            files[relative] = links / str(number)
    try:
        read_checkpoint(checkpoint.path)  # It was not pruned while its files were being listed.
        yield files
    finally:
        shutil.rmtree(links, ignore_errors=True)
