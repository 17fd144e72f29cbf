"""A checkpoint: a folder of safetensors files and a JSON manifest, which appears whole or not at all."""

import dataclasses
import itertools
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from relight.record.checkpoint.checksum import checksum_of
from relight.record.checkpoint.exports import defer_exports, write_exports
from relight.record.checkpoint.safetensors import StoredTensor, write_tensor_file
from relight.record.events.reader import run_state_if_readable
from relight.record.folder import RunFolder
from relight.util.errors import RecordError, reason
from relight.util.files import display_path, read_json, read_versioned_json, sync_directory, write_json
from relight.util.process import ProcessId
from relight.util.validate import from_json

FORMAT = 2  # the highest that is read. A checkpoint gets the lowest that can hold it.
FORMAT_WITH_PARTS = 2  # a model with quantized tensors
MAIN_MODEL = "model"
POSITION = "_position"  # the entry that a `Run` resumes from
LOOPS = "_loops"  # the entry that a script without a `Run` resumes from
TRAINING = "training"  # in POSITION, if relight has added the callback: which of the script's trainings it is
LOOSE_TENSORS = "tensors"  # the kind of the entry for trained tensors that no other entry has
OWNERS = "_owners"  # in that entry: each tensor's optimizer, and its place among the parameters
MANIFEST = "checkpoint.json"
UNFINISHED = ".unfinished-"

Origin = Literal["rescue", "snapshot", "last-good"]


@dataclass(frozen=True, kw_only=True)
class ManifestEntry:
    """Describes a saved object. `state` is its state dict as JSON, with references into its tensor file.

    The field names are those of the manifest.
    """

    kind: str
    type: str
    variable: str | None
    state: Any
    bytes: int
    crc32: int
    sharded: dict[str, list[int]] = field(default_factory=dict)  # the whole shapes of tensors that lie in shards/
    files: dict[str, list[int]] = field(default_factory=dict)  # the size and CRC-32 of each file of another rank
    plain: bool = False  # whether it was read without the script's own overrides
    format: int = 1  # what a reader has to know


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A whole checkpoint on disk, as its manifest describes it."""

    path: Path
    step: int
    exact: bool
    created: float
    process: ProcessId
    entries: dict[str, ManifestEntry]
    notes: list[str]
    origin: Origin
    ranks: int = 1
    lacks_weights: bool = False  # whether a trained tensor is missing; the notes name it

    @property
    def files(self) -> dict[str, list[int]]:
        """The size and CRC-32 of every shard and per-rank file, by its path in the checkpoint."""
        return {relative: facts for entry in self.entries.values() for relative, facts in entry.files.items()}

    @property
    def size(self) -> int:
        return sum(size for name in self.entries for size, _ in self._files_of(name).values())

    @property
    def resumable(self) -> bool:
        """Whether the checkpoint holds the position in the data, which a `Run` needs."""
        return POSITION in self.entries

    @property
    def has_position(self) -> bool:
        """Whether any kind of script can go on from the checkpoint."""
        return self.resumable or LOOPS in self.entries

    @property
    def resumes_on_request(self) -> bool:
        """Whether it has the position of a script with no code for resuming, which goes on only under `--resume`."""
        return is_of_unmodified({name: entry.state for name, entry in self.entries.items()})

    def file(self, name: str) -> Path:
        return _tensor_file(self.path, name)

    def verify(self, name: str, share: slice = slice(None)) -> None:
        """Read the files of one object, or a share of them, and raise RecordError unless they are as written."""
        for file, (_, crc32) in list(self._files_of(name).items())[share]:
            try:
                intact = checksum_of(file) == crc32
            except OSError as error:
                raise RecordError(f"cannot read {display_path(file)}: {reason(error)}") from error
            if not intact:
                raise RecordError(f"{display_path(file)} is damaged: its checksum does not match")

    def entry_of_rank(self, name: str, rank: int) -> ManifestEntry:
        """Return the entry of an object as one rank saved it. Raises RecordError."""
        entry, relative = self.entries[name], state_file(rank, name)
        if relative not in entry.files:
            return entry
        try:
            own = read_json(self.path / relative)
            return dataclasses.replace(entry, state=own["state"], sharded=own["sharded"])
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise RecordError(f"{display_path(self.path / relative)} is damaged: {reason(error)}") from error

    def _files_of(self, name: str) -> dict[Path, list[int]]:
        entry = self.entries[name]
        others = {self.path / relative: facts for relative, facts in entry.files.items()}
        return {self.file(name): [entry.bytes, entry.crc32], **others}


class CheckpointBuilder:
    """Writes a checkpoint that no reader sees until it is committed: call `add` for each object, `seal`, `commit`."""

    def __init__(self, path: Path, rank: int, ranks: int) -> None:
        self.path, self._rank, self._ranks = path, rank, ranks
        self.entries: dict[str, ManifestEntry] = {}
        self._step = 0

    def add(self, name: str, tensors: Mapping[str, StoredTensor], **description: Any) -> None:
        """Write the files of one object. If this raises, the draft is as it was.

        `description` has the other fields of a `ManifestEntry`, any `exports`, and the `offsets` of any shards.
        """
        offsets, exports = description.pop("offsets", {}), description.pop("exports", {})
        shards = {key: dataclasses.replace(tensors[key], offsets=tuple(offsets[key])) for key in offsets}
        file, relative, files = _tensor_file(self.path, name), shard_file(self._rank, name), {}
        try:
            crc32 = write_tensor_file(file, {key: tensors[key] for key in tensors if key not in shards})
            if shards:
                (self.path / relative).parent.mkdir(mode=0o700, parents=True)
                shards_crc32 = write_tensor_file(self.path / relative, shards)
                files[relative] = [(self.path / relative).stat().st_size, shards_crc32]
            if exports and not self._rank:
                if description.get("sharded"):
                    defer_exports(self.path, name, exports)
                else:
                    write_exports(self.path, exports, tensors)
        except BaseException:
            file.unlink(missing_ok=True)
            (self.path / relative).unlink(missing_ok=True)
            raise
        self.entries[name] = ManifestEntry(**description, bytes=file.stat().st_size, crc32=crc32, files=files)

    def seal(
        self,
        *,
        step: int,
        exact: bool,
        notes: list[str],
        origin: Origin,
        created: float,
        process: ProcessId,
        lacks_weights: bool = False,
    ) -> None:
        """Write the manifest. `created` and `process` are those of the state, whoever writes it and when."""
        needed = max((entry.format for entry in self.entries.values()), default=1)
        header = {"format": needed, "step": step, "exact": exact, "origin": origin, "created": created}
        objects = {name: vars(entry) for name, entry in self.entries.items()}
        content = {"process": vars(process), "ranks": self._ranks, "objects": objects, "notes": notes}
        manifest = header | content | {"lacks_weights": lacks_weights}
        write_json(self.path / MANIFEST, manifest | {"crc32": _checksum(manifest)})
        sync_directory(self.path)
        self._step = step

    def commit_weights(self) -> Checkpoint:
        """Commit a sealed draft's files, less the position, as a checkpoint of their own. The draft stays."""
        sealed = read_checkpoint(self.path)
        positions = {sealed.file(name).name for name in (POSITION, LOOPS)}
        with draft_checkpoint(RunFolder(self.path.parents[1])) as copy:
            shutil.copytree(
                self.path, copy.path, ignore=lambda *_: {MANIFEST, *positions}, copy_function=_link, dirs_exist_ok=True
            )
            copy.entries = {name: entry for name, entry in self.entries.items() if name not in (POSITION, LOOPS)}
            facts = ("step", "notes", "origin", "created", "process", "lacks_weights")
            copy.seal(exact=False, **{name: getattr(sealed, name) for name in facts})
            return copy.commit()

    def commit(self) -> Checkpoint:
        """Rename the sealed draft to its step."""
        final = free_path(self.path.parent, self._step)
        self.path.rename(final)
        sync_directory(final.parent)
        return read_checkpoint(final)


def free_path(checkpoints: Path, step: int) -> Path:
    return checkpoints / free_name(step, os.listdir(checkpoints))


def free_name(step: int, taken: Container[str]) -> str:
    """Return the name for a new checkpoint: its step, with a suffix if the same step has been saved before."""
    names = itertools.chain([str(step)], (f"{step}-{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken)


@contextmanager
def draft_checkpoint(folder: RunFolder, rank: int = 0, ranks: int = 1) -> Iterator[CheckpointBuilder]:
    """Yield a builder in a temporary folder, which is removed unless it has been committed or published."""
    folder.checkpoints.mkdir(mode=0o700, parents=True, exist_ok=True)
    path = Path(tempfile.mkdtemp(prefix=UNFINISHED, dir=folder.checkpoints))
    try:
        yield CheckpointBuilder(path, rank, ranks)
    finally:
        shutil.rmtree(path, ignore_errors=True)


def remove_unfinished(folder: RunFolder) -> None:
    """Remove what a killed writer has left. Call this only when no writer is alive, or all have handed over.

    It does nothing while one of those is still writing.
    """
    if any(handover.is_writing for handover in run_state_if_readable(folder).handovers):
        return
    for path in folder.checkpoints.glob(f"{UNFINISHED}*"):
        shutil.rmtree(path, ignore_errors=True)


def discard(checkpoint: Checkpoint) -> None:
    discard_folder(checkpoint.path)


def discard_folder(path: Path) -> None:
    """Delete a checkpoint. It is renamed first, so that a kill leaves no half checkpoint for a reader to find."""
    with suppress(OSError):
        if path.is_symlink():  # It lies in a temporary folder.
            link, path = path, path.resolve()
            link.unlink()
        shutil.rmtree(path.rename(path.with_name(UNFINISHED + path.name)))


def is_checkpoint(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def read_checkpoint(path: Path) -> Checkpoint:
    """Read the manifest and check the files' sizes; `Checkpoint.verify` checks their content. Raises RecordError."""
    manifest = read_versioned_json(path / MANIFEST, FORMAT)
    if "crc32" in manifest and manifest.pop("crc32") != _checksum(manifest):  # The first release wrote none.
        raise RecordError(f"{display_path(path / MANIFEST)} is damaged: its checksum does not match")
    try:
        checkpoint = Checkpoint(
            path=path,
            step=from_json(int, manifest["step"]),
            exact=bool(manifest["exact"]),
            created=from_json(float, manifest["created"]),
            process=from_json(ProcessId, manifest["process"]),
            entries=from_json(dict[str, ManifestEntry], manifest["objects"]),
            notes=from_json(list[str], manifest["notes"]),
            origin=manifest.get("origin", "rescue"),
            ranks=max(1, int(manifest.get("ranks", 1))),
            lacks_weights=bool(manifest.get("lacks_weights")),
        )
        sizes = {file: size for name in checkpoint.entries for file, (size, _) in checkpoint._files_of(name).items()}
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise RecordError(f"{display_path(path / MANIFEST)} is damaged: a field is missing or wrong") from error
    for file, size in sizes.items():
        if not file.is_relative_to(path) or ".." in file.relative_to(path).parts or _size(file) != size:
            raise RecordError(f"{display_path(file)} is damaged: it is missing or has the wrong size")
    return checkpoint


def list_checkpoints(folder: RunFolder) -> tuple[list[Checkpoint], list[str]]:
    """Return the whole checkpoints, newest first, and what is wrong with each of the others."""
    whole, problems = [], []
    for path in folder.checkpoints.glob("[0-9]*"):
        try:
            whole.append(read_checkpoint(path))
        except RecordError as error:
            problems.append(str(error))
    return sorted(whole, key=lambda checkpoint: checkpoint.created, reverse=True), problems


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # Not every file system has hard links.
        shutil.copy(source, target)
        with open(target, "rb") as file:
            os.fsync(file.fileno())


def _checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest).encode())


def _size(file: Path) -> int | None:
    with suppress(OSError, ValueError):
        return file.stat().st_size
    return None


def _tensor_file(checkpoint: Path, name: str) -> Path:
    return checkpoint / f"{name}.safetensors"


def overrides_file(rank: int, name: str) -> str:
    """Return the relative path of the tensors in which a rank differs from the first."""
    return f"ranks/{rank}/{name}.safetensors"


def state_file(rank: int, name: str) -> str:
    """Return the relative path of a rank's own state, which exists only if it differs from the first rank's."""
    return f"ranks/{rank}/{name}.json"


def shard_file(rank: int, name: str) -> str:
    return f"shards/{name}/rank-{rank}.safetensors"


@dataclass(frozen=True)
class SaveResult:
    """What an attempt to save has left on disk. It is empty if there was nothing to save."""

    checkpoint: Checkpoint | None = None
    problem: str | None = None  # why nothing could be written
    remarks: Sequence[str] = ()  # what the user should know about the checkpoint


def entries_of_snapshot(snapshot: Mapping[str, Any]) -> dict[str, ManifestEntry]:
    """Return the entries in a slot's manifest. They have no files yet."""
    entries = {}
    for name, fields in snapshot["objects"].items():
        own = {key: value for key, value in fields.items() if key not in ("tensors", "exports", "offsets")}
        entries[name] = ManifestEntry(**own, bytes=0, crc32=0)
    return entries


def is_of_unmodified(states: Mapping[str, Any]) -> bool:
    """Return whether the saved states, by entry, hold the position of a script that has no code for resuming."""
    return LOOPS in states or (isinstance(position := states.get(POSITION), dict) and TRAINING in position)


def resumable_step(folder: RunFolder) -> int:
    """Return the step of the newest checkpoint on disk from which a resume can start, or 0."""
    return next((each.step for each in list_checkpoints(folder)[0] if each.has_position), 0)
