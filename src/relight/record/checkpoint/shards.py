"""A checkpoint of several ranks. Each leaves its part, and whichever finds them all there joins them into one.

The shards have the layout of torch.distributed.checkpoint, but are written here: that library's writer needs torch and
live ranks, and relight has to write after a rank's death.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from relight.record.checkpoint import manifest
from relight.record.checkpoint.checksum import checksum_of
from relight.record.checkpoint.exports import write_deferred_exports
from relight.record.checkpoint.manifest import (
    MANIFEST,
    UNFINISHED,
    Checkpoint,
    CheckpointBuilder,
    ManifestEntry,
    shard_file,
)
from relight.record.checkpoint.safetensors import StoredTensor, open_tensor_file, write_tensor_file
from relight.record.folder import RunFolder
from relight.util.console import say_once
from relight.util.files import sync_directory, write_json

_PARTS = f"{UNFINISHED}parts-"
_MAX_WAITING = 4


@dataclass(frozen=True, kw_only=True)
class RankPart:
    """Identifies one rank's share of a checkpoint."""

    name: str  # the same for the parts that belong together
    rank: int
    size: int
    first_has_weights: bool = False  # Rank 0's part is then worth keeping, though the others may never come.


def publish(draft: CheckpointBuilder, part: RankPart | None) -> Checkpoint | None:
    """Commit a sealed draft, or hand it in as a rank's part and join the parts if it is the last.

    While other parts are still to come, it returns None or rank 0's weights alone. Raises OSError or RecordError.
    """
    if part is None:
        return draft.commit()
    checkpoints = draft.path.parent
    weights = draft.commit_weights() if part.first_has_weights and not part.rank else None
    gathered = checkpoints / (_PARTS + part.name)
    gathered.mkdir(mode=0o700, exist_ok=True)
    draft.path.rename(gathered / str(part.rank))
    claimed = checkpoints / f"{UNFINISHED}{part.name}"
    try:
        if len(os.listdir(gathered)) < part.size:
            _drop_the_oldest(checkpoints, part)
            return weights
        gathered.rename(claimed)
    except FileNotFoundError:  # Another rank saw them complete a moment sooner.
        return weights
    try:
        joined = _join([manifest.read_checkpoint(claimed / str(rank)) for rank in range(part.size)], checkpoints)
    finally:
        shutil.rmtree(claimed, ignore_errors=True)
    return _in_place_of_weights(joined) if part.first_has_weights else joined


def is_waiting(folder: RunFolder, part: RankPart) -> bool:
    """Return whether the part has been handed in, and others are still to come."""
    return (folder.checkpoints / (_PARTS + part.name) / str(part.rank)).exists()


def _in_place_of_weights(joined: Checkpoint) -> Checkpoint:
    """Give the joined checkpoint the name of rank 0's weights, which a message may have named already."""
    for saved in manifest.list_checkpoints(RunFolder(joined.path.parents[1]))[0]:
        if saved.created == joined.created and saved.ranks == 1:
            manifest.discard(saved)
            with contextlib.suppress(OSError):
                return dataclasses.replace(joined, path=joined.path.rename(saved.path))
    return joined


def _drop_the_oldest(checkpoints: Path, part: RankPart) -> None:
    """Remove old parts that the other ranks never completed, as when another rank's disk is full."""
    with contextlib.suppress(OSError):
        own = sorted(checkpoints.glob(f"{_PARTS}*/{part.rank}"), key=lambda path: path.stat().st_mtime)
        for path in own[:-_MAX_WAITING]:
            shutil.rmtree(path.parent)
            say_once(f"relight: rank {part.rank} writes its part of each checkpoint, but some other rank does not.")


def _join(parts: Sequence[Checkpoint], checkpoints: Path) -> Checkpoint:
    first, names = parts[0], dict.fromkeys(name for part in parts for name in part.entries)
    with manifest.draft_checkpoint(RunFolder(checkpoints.parent), ranks=len(parts)) as draft:
        for name in names:  # An object may exist on one rank only, as an average of the weights often does.
            holders = {rank: part for rank, part in enumerate(parts) if name in part.entries}
            if len(holders) == len(parts) or not any(part.entries[name].sharded for part in holders.values()):
                draft.entries[name] = _join_object(name, holders, draft.path)
            is_whole = name in draft.entries and not draft.entries[name].sharded
            write_deferred_exports(first.path, name, draft.path / first.file(name).name if is_whole else None)
        for export in first.path.iterdir():
            if export.name not in (MANIFEST, "shards") and export not in map(first.file, first.entries):
                export.rename(draft.path / export.name)
        for folder, _, _ in os.walk(draft.path):
            sync_directory(Path(folder))
        exact = all(part.exact for part in parts) and len(draft.entries) == len(names)
        notes = list(dict.fromkeys(note for part in parts for note in part.notes))
        draft.seal(
            step=first.step,
            exact=exact,
            notes=notes,
            origin=first.origin,
            created=first.created,
            process=first.process,
            lacks_weights=any(part.lacks_weights for part in parts),
        )
        return draft.commit()


def _join_object(name: str, holders: dict[int, Checkpoint], target: Path) -> ManifestEntry:
    """Move one object's files into `target`: the first rank's in full, and of the others only what differs.

    A sharded model is put together, so that one process can load it. Any other object stays in shards.
    """
    parts = list(holders.values())
    entry, files = parts[0].entries[name], {}
    common = open_tensor_file(parts[0].file(name))

    def new_path(relative: str) -> Path:
        (target / relative).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        return target / relative

    def list_file(relative: str, crc32: int) -> None:
        files[relative] = [(target / relative).stat().st_size, crc32]

    for rank, part in list(holders.items())[1:]:
        own = open_tensor_file(part.file(name))
        if differing := {key: own[key] for key in own if not (key in common and _same(own[key], common[key]))}:
            relative = manifest.overrides_file(rank, name)
            list_file(relative, write_tensor_file(new_path(relative), differing))
        if part.entries[name].state != entry.state or part.entries[name].sharded != entry.sharded:
            relative = manifest.state_file(rank, name)
            write_json(new_path(relative), {"state": part.entries[name].state, "sharded": part.entries[name].sharded})
            list_file(relative, checksum_of(target / relative))
    shards = [(part, relative) for rank, part in holders.items() if (relative := shard_file(rank, name)) in part.files]
    file = target / parts[0].file(name).name
    if entry.kind == "model" and entry.sharded and all(part.entries[name].state == entry.state for part in parts):
        opened = [open_tensor_file(part.path / relative) for part, relative in shards]
        whole = {key: _whole_tensor(key, shape, opened) for key, shape in entry.sharded.items()}
        crc32 = write_tensor_file(file, common | whole)
        return dataclasses.replace(entry, bytes=file.stat().st_size, crc32=crc32, sharded={}, files=files)
    for part, relative in shards:
        (part.path / relative).rename(new_path(relative))
        files[relative] = part.files[relative]
    parts[0].file(name).rename(file)
    return dataclasses.replace(entry, files=files)


def _same(first: StoredTensor, second: StoredTensor) -> bool:
    alike = (first.dtype, first.shape) == (second.dtype, second.shape)
    return alike and all(one == other for one, other in zip(first.read(), second.read(), strict=True))


def _whole_tensor(key: str, shape: list[int], shard_files: list[dict[str, StoredTensor]]) -> StoredTensor:
    shards = [tensors[key] for tensors in shard_files if key in tensors]
    cut_from = shape if len(shards[0].shape) == len(shape) else [math.prod(shape)]  # ZeRO 3 flattens it first.
    read, total_bytes = functools.partial(_assemble, cut_from, shards), math.prod(shape) * shards[0].item_bytes
    return dataclasses.replace(shards[0], shape=tuple(shape), total_bytes=total_bytes, read=read, offsets=None)


def _assemble(shape: list[int], shards: list[StoredTensor]) -> Iterator[memoryview]:
    """Yield the bytes of a whole tensor, copied together from shards that may be cut along any axes."""
    strides = [math.prod(shape[axis + 1 :]) * shards[0].item_bytes for axis in range(len(shape))]
    whole = bytearray(math.prod(shape) * shards[0].item_bytes)
    for shard in shards:
        offsets, content = shard.offsets or (), memoryview(b"".join(shard.read()))
        # From the last axis that is cut, a shard's bytes are contiguous in the whole tensor too.
        cut = max((axis for axis, length in enumerate(shard.shape) if length != shape[axis]), default=0)
        run = math.prod(shard.shape[cut:]) * shard.item_bytes
        corner = sum(offset * stride for offset, stride in zip(offsets, strides, strict=True))
        for number, index in enumerate(itertools.product(*map(range, shard.shape[:cut])) if run else ()):
            start = corner + sum(step * stride for step, stride in zip(index, strides, strict=False))
            whole[start : start + run] = content[number * run : (number + 1) * run]
    yield memoryview(whole)
