"""Reading saved state, on disk or still in a slot, into the script's own objects."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.optim import Optimizer

from relight.record.checkpoint.manifest import (
    FORMAT_WITH_PARTS,
    LOOPS,
    LOOSE_TENSORS,
    OWNERS,
    POSITION,
    Checkpoint,
    ManifestEntry,
    entries_of_snapshot,
    overrides_file,
    shard_file,
)
from relight.record.shm import Slot
from relight.state.serialize import zero
from relight.state.serialize.encoding import Encoded, decode, encode
from relight.state.serialize.objects import keys_it_may_keep, kind_of, load_state, state_of, type_of
from relight.state.serialize.sharding import Templates, join_shards, read_shards
from relight.state.serialize.tensors import load_file
from relight.state.snapshot.slot_reader import SlotReader
from relight.torch_utils.compat import storage_id
from relight.torch_utils.deepspeed_compat import whole_shape
from relight.torch_utils.distributed import own_rank, world_size
from relight.torch_utils.modules import is_writable, parameters_of, unwrap_scheduler
from relight.util.errors import RecordError
from relight.util.files import display_path
from relight.util.format import age, listed


@dataclass(frozen=True, kw_only=True)
class CheckpointReader:
    """Matches the entries of one checkpoint or snapshot to the script's objects, and loads them."""

    where: str
    step: int
    created: float
    entries: Mapping[str, ManifestEntry]
    tensors: Callable[[str], dict[str, Tensor]]  # by entry; cheap, since they map the file or the slot
    shards: Callable[[str, Templates], dict[str, Tensor]] = lambda *_: {}
    ranks: int = 1
    exact: bool
    notes: Sequence[str]

    @property
    def origin(self) -> str:
        """Where the state comes from and how old it is, for a message."""
        return f"{self.where}, saved {age(time.time() - self.created)} ago"

    @classmethod
    def of_checkpoint(cls, checkpoint: Checkpoint) -> "CheckpointReader":
        """Read what this rank saved. With more ranks now than then, the saved ranks' states are handed out in turn."""
        rank = own_rank() % checkpoint.ranks
        entries = {name: checkpoint.entry_of_rank(name, rank) for name in checkpoint.entries}
        joined = zero.joined_entries(checkpoint) if checkpoint.ranks != world_size() else {}
        entries |= joined

        def tensors(name: str) -> dict[str, Tensor]:
            overrides = [overrides_file(each, name) for each in (range(checkpoint.ranks) if name in joined else [rank])]
            files = [checkpoint.file(name), *(checkpoint.path / each for each in overrides if each in checkpoint.files)]
            with _reading(files[0]):
                return {key: tensor for file in files for key, tensor in load_file(file).items()}

        def shards(name: str, templates: Templates) -> dict[str, Tensor]:
            own = checkpoint.path / shard_file(rank, name)
            with _reading(own.parent):
                return read_shards(own.parent, own, entries[name].sharded, templates) if entries[name].sharded else {}

        facts = {name: getattr(checkpoint, name) for name in ("step", "created", "exact", "notes", "ranks")}
        return cls(where=display_path(checkpoint.path), entries=entries, tensors=tensors, shards=shards, **facts)

    @classmethod
    def of_slot(cls, slot: Slot) -> "CheckpointReader":
        """Read a single process's snapshot that is still in shared memory."""
        return cls.of_slots([slot], 0)

    @classmethod
    def of_slots(cls, slots: Sequence[Slot], rank: int) -> "CheckpointReader":
        """Read a snapshot as one rank would read its checkpoint. Each rank's part is in a slot. Raises OSError."""
        parts = [SlotReader(slot) for slot in slots]
        first, own = parts[0].manifest, parts[rank]
        entries: dict[str, ManifestEntry] = {}
        for part in (*reversed(parts), own):  # An object may exist on one rank only.
            entries |= entries_of_snapshot(part.manifest)

        def tensors(name: str) -> dict[str, Tensor]:
            holder = next(part for part in parts if name in part.manifest["objects"])  # It has the replicas.
            return holder.whole_tensors(name) | ({} if own is holder else own.whole_tensors(name))

        def shards(name: str, templates: Templates) -> dict[str, Tensor]:
            shapes = entries[name].sharded
            return join_shards([part.shards(name) for part in parts], shapes, templates) if shapes else {}

        return cls(
            where="the snapshot in memory",
            step=first["step"],
            created=first["created"],
            entries={name: entries[name] for name in (*first["objects"], *entries)},
            tensors=tensors,
            shards=shards,
            ranks=len(parts),
            exact=all(part.manifest["exact"] for part in parts),
            notes=list(dict.fromkeys(note for part in parts for note in part.manifest["notes"])),
        )

    def state(self, name: str, obj: Any = None, *, only: str | None = None) -> Any:
        """Return the saved state of this name, or `only` one key's, for loading into `obj`.

        The DTensors of `obj`, and an optimizer's tensors, are filled here and serve as the result.
        """
        present = None if obj is None else state_of(obj, plain=self.entries[name].plain)
        encoded = encode(present)
        templates = Templates(obj, encoded.distributed, encoded.partitioned)
        tensors, shards = self.tensors(name), self.shards(name, templates)
        ready = shards | (_refill(obj, encoded, tensors) if isinstance(obj, Optimizer) else {})
        kept = keys_it_may_keep(obj)

        def tensor(key: str) -> Tensor:
            if key in ready:
                return ready[key]
            saved = tensors[key]
            if (spread := templates.spread(key, saved)) is not None:
                return spread
            return saved.clone() if key.startswith(kept) else saved  # The next snapshot overwrites a slot.

        tree = self.entries[name].state
        return decode(tree[only], tensor, present and present[only]) if only else decode(tree, tensor, present)

    def load(self, objects: Mapping[str, Any], names: Mapping[str, str]) -> None:
        """Load each object from the entry that `match` has named for it, and each optimizer's loose tensors."""
        # Models first: loading one resets DeepSpeed's master weights, which its optimizer has more exactly.
        for name, saved in sorted(names.items(), key=lambda item: not isinstance(objects[item[0]], nn.Module)):
            load_state(objects[name], self.state(saved, objects[name]), plain=self.entries[saved].plain)
        for entry, key, parameter in self._loose_tensors(objects, names):
            with torch.no_grad():
                parameter.copy_(self.state(entry, {key: parameter}, only=key))

    def entries_to_read(self, objects: Mapping[str, Any], names: Mapping[str, str]) -> set[str]:
        return {*names.values(), *(entry for entry, _, _ in self._loose_tensors(objects, names))}

    def left_behind(self, objects: Mapping[str, Any], names: Mapping[str, str]) -> list[str]:
        """Return what `load` leaves out of the schedulers, scalers, other objects and loose tensors."""
        taken = {POSITION, LOOPS, *names.values()}
        others = [name for name, entry in self.entries.items() if entry.kind == "object" and name not in taken]
        loaded = {key for _, key, _ in self._loose_tensors(objects, names)}
        return [*others, *(key for _, key, _ in self._owners() if key not in loaded)]

    def _owners(self) -> Iterator[tuple[str, str, Any]]:
        """Yield each loose tensor's entry, its key, and its optimizer's entry with its place there, if it had one."""
        for name, entry in self.entries.items():
            if entry.kind == LOOSE_TENSORS:
                yield from ((name, key, owner) for key, owner in self.state(name, only=OWNERS).items())

    def _loose_tensors(self, objects: Mapping[str, Any], names: Mapping[str, str]) -> Iterator[tuple[str, str, Tensor]]:
        """Yield the entry and the key of each loose tensor that one of the optimizers has, with its parameter."""
        by_entry = {saved: objects[name] for name, saved in names.items()}
        for entry, key, owner in self._owners():
            if owner and owner[0] in by_entry:
                yield entry, key, parameters_of(by_entry[owner[0]])[owner[1]]

    def match(self, objects: Mapping[str, Any]) -> dict[str, str]:
        """Return, for each object, the name of its entry. Raises RecordError unless exactly one entry fits."""
        names: dict[str, str] = {}
        for name, obj in objects.items():
            taken = (POSITION, LOOPS, *names.values())
            free = [saved for saved, entry in self.entries.items() if entry.kind == kind_of(obj) and saved not in taken]
            same_variable = [saved for saved in free if self.entries[saved].variable == name]
            candidates = same_variable or ([name] if name in free else list(free))
            if candidates and isinstance(obj, nn.Module) and all(self._misfit(saved, obj) for saved in candidates):
                candidates += [saved for saved in free if self._contains(saved, candidates[0])]  # a wrapper
            misfits = {saved: self._misfit(saved, obj) for saved in candidates}
            fitting = [saved for saved, misfit in misfits.items() if misfit is None]
            if len(fitting) > 1:
                raise RecordError(f"{name} could be {listed(fitting)}: pass it under one of those names")
            if not fitting:
                why = next(iter(misfits.values()), "nothing of its kind was saved")
                raise RecordError(f"{name} does not fit: {why}")
            names[name] = fitting[0]
        for entry, key, parameter in self._loose_tensors(objects, names):
            if (saved_tensor := self.tensors(entry).get(key)) is not None and saved_tensor.shape != parameter.shape:
                raise RecordError(
                    f"{key} has shape {tuple(parameter.shape)}, and the saved one {tuple(saved_tensor.shape)}"
                )
        return names

    def fits(self, name: str, obj: Any) -> bool:
        return self.entries[name].kind == kind_of(obj) and self._misfit(name, obj) is None

    def check_fit(self, objects: Mapping[str, Any]) -> None:
        """Raise RecordError unless each object fits the entry of its name."""
        for name, obj in objects.items():
            if not self.fits(name, obj):
                why = self._misfit(name, obj) if self.entries[name].kind == kind_of(obj) else None
                raise RecordError(f"{name} does not fit: {why or f'it is now of type {type_of(obj)}'}")

    def _contains(self, outer: str, inner: str) -> bool:
        """Return whether one saved model has all the keys of another under some prefix."""
        keys, wanted = self.entries[outer].state, list(self.entries[inner].state)
        prefixes = (key.removesuffix(wanted[0]) for key in keys if wanted and key.endswith(f".{wanted[0]}"))
        return any(all(prefix + key in keys for key in wanted) for prefix in prefixes)

    def _misfit(self, saved: str, obj: Any) -> str | None:
        """Return why the entry cannot be loaded into `obj`, or None if it can."""
        entry = self.entries[saved]
        if isinstance(obj, nn.Module):
            return self._model_misfit(saved, obj)
        if isinstance(obj, Optimizer) and (why := zero.layout_misfit(obj, entry.state)):
            return why
        if entry.type not in (type_of(obj), type_of(unwrap_scheduler(obj))):
            return f"it is of type {type_of(obj)}, and the saved one of type {entry.type}"
        if isinstance(obj, Optimizer):
            have = [len(group["params"]) for group in obj.param_groups]
            had = [len(group["params"]) for group in entry.state.get("param_groups", obj.param_groups)]
            return None if have == had else f"its groups have {have} parameters, and the saved ones {had}"
        return None

    def _model_misfit(self, saved: str, model: nn.Module) -> str | None:
        state, saved_keys = state_of(model, plain=self.entries[saved].plain), self.entries[saved].state
        if missing := [key for key in state if key not in saved_keys]:
            return f"the checkpoint lacks {listed(missing)}"
        if surplus := [key for key in saved_keys if key not in state]:
            return f"the model lacks {listed(surplus)}"
        tensors = self.tensors(saved)
        shapes = {key: tensor.shape for key, tensor in tensors.items()} | self.entries[saved].sharded
        for key, value, shape in ((key, value, tuple(shapes[key])) for key, value in state.items() if key in shapes):
            if isinstance(value, Tensor) and not nn.parameter.is_lazy(value) and whole_shape(value) != shape:
                return f"{key} has shape {whole_shape(value)}, and the saved one {shape}"
        return _parts_misfit(state, tensors) if self.entries[saved].format >= FORMAT_WITH_PARTS else None


def _parts_misfit(state: Mapping[str, Any], saved: Mapping[str, Tensor]) -> str | None:
    """Return why the saved parts do not make up the model's quantized tensors, or None if they do."""
    encoded = encode(state, in_parts=True)
    parts = {key: tensor for key, tensor in encoded.tensors.items() if key not in state}
    for key in (*parts, *(key for key in saved if key not in state)):
        if key not in parts or key not in saved or parts[key].dtype != saved[key].dtype:
            return f"it is quantized in another way than the saved one, at {key}"
        if parts[key].shape != saved[key].shape:
            return f"{key} has shape {tuple(parts[key].shape)}, and the saved one {tuple(saved[key].shape)}"
    return None


def _refill(optimizer: Optimizer, present: Encoded, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Fill the tensors of the optimizer's state that share their memory with no other, and return them by their keys.

    New ones may not fit beside them and take longer to fill, and a CUDA graph has their addresses built in.
    """
    storages = {key: storage_id(tensor) for key, tensor in present.tensors.items()}
    holders = Counter([*storages.values(), *map(storage_id, parameters_of(optimizer))])
    own = (key for key in saved if key.startswith("state.") and holders[storages.get(key, -1)] == 1)
    targets = {key: present.tensors[key] for key in own if key not in present.distributed}
    targets = {
        key: target
        for key, target in targets.items()
        if is_writable(target) and (target.shape, target.dtype) == (saved[key].shape, saved[key].dtype)
    }
    for key, target in targets.items():  # Other work in between would find the processor's caches empty each time.
        target.copy_(saved[key])
    return targets


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turn a failure to read `path` into a RecordError that names it."""
    try:
        yield
    except (SafetensorError, OSError) as error:
        raise RecordError(f"{display_path(path)} is damaged: {error}") from error
