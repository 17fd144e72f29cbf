"""Reading the tensors of a snapshot that is still in shared memory."""

from typing import Any

import torch
from torch import Tensor

from relight.record.shm import Location, Slot
from relight.state.serialize.sharding import Shard
from relight.state.snapshot.slot_writer import view_of
from relight.util.mapping import MappedBytes, keep_from_forks


class SlotReader:
    """Maps a slot, which can then be read even after its descriptors are closed. Raises OSError."""

    def __init__(self, slot: Slot) -> None:
        self.manifest = slot.manifest()
        self._memory = _as_tensor(slot.map())
        self._frozen = _as_tensor(slot.frozen.map()) if slot.frozen.end else self._memory

    def whole_tensors(self, name: str) -> dict[str, Tensor]:
        """Return those of an object's tensors that are no shards. They are views of the slot."""
        fields = self.manifest["objects"].get(name, {})
        offsets = fields.get("offsets", {})
        return {key: self._view(at) for key, at in fields.get("tensors", {}).items() if key not in offsets}

    def shards(self, name: str) -> dict[str, Shard]:
        fields = self.manifest["objects"][name]
        return {key: Shard(self._view(fields["tensors"][key]), at) for key, at in fields["offsets"].items()}

    def _view(self, fields: list[Any]) -> Tensor:
        at = Location.from_json(fields)
        return view_of(self._frozen if at.is_frozen else self._memory, at)


def _as_tensor(memory: MappedBytes) -> Tensor:
    keep_from_forks(memory)  # A loader's worker would hold an earlier attempt's slots for as long as it lives.
    return torch.frombuffer(memory, dtype=torch.uint8)
