"""Holding the tensors that training does not change once, beside the slots, and noticing when one changes after all."""

import ctypes
import errno
import functools
import os
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from relight.record.shm import Location, SharedMemory
from relight.state.serialize.tensors import SAFETENSORS_DTYPES, identities_of, memory_at
from relight.state.snapshot.slot_writer import non_finite_in
from relight.state.snapshot.tensor_index import TensorIndex
from relight.torch_utils import compat
from relight.util.cgroup import free_host_memory

_MIN_BYTES = 64 << 10  # A smaller tensor is copied sooner than it is checked.
_MAX_CHANGES_IN_A_ROW = 2
_SAMPLED_WORDS = 32
_MAX_SAMPLES_KEPT = 1 << 14
_MAX_WHOLLY_COMPARED_BYTES = 16 << 20
_COMPARED_BYTES = 1 << 20  # of a larger model, in each snapshot
_WORD_BYTES = 8


@dataclass
class _Held:
    """A tensor's copy. No reference to the tensor is kept, since the script may want its memory back."""

    location: Location
    fingerprint: object = None
    non_finite: bool | None = None
    changes_in_a_row: int = 0


class FrozenTensors:
    """Keeps one copy of each frozen tensor in the frozen area, to which the snapshots of both slots refer.

    A copy is never overwritten. A tensor that has changed gets a new one, and the old one is freed once no valid slot
    refers to it. One that keeps changing, as an average of the weights does, goes into the slots.
    """

    def __init__(self, memory: SharedMemory) -> None:
        self._memory = memory
        self._held: dict[str, _Held] = {}
        self._changing: set[str] = set()
        self._to_compare: deque[tuple[str, int]] = deque()  # names, and the byte at which to go on
        self._written_to = 0
        self._may_have_unused = True  # An earlier trainer may have left some.

    @property
    def is_empty(self) -> bool:
        return not self._held

    @property
    def was_emptied(self) -> bool:
        """Whether the checkpoint writer has given the memory back, because it was running short."""
        return bool(self._held) and self._memory.frozen.end < self._written_to

    def select(self, index: TensorIndex) -> dict[str, int]:
        """Return the names and indices of the tensors that are to be held here."""
        steady = (at for at in index.untrained if index.names[at] not in self._changing)
        return {index.names[at]: at for at in steady if _is_worth_holding(index.tensors[at])}

    def update(self, tensors: Mapping[str, Tensor], *, thorough: bool) -> None:
        """Bring the copies up to date. The caller has locked and invalidated a slot. Raises OSError.

        With `thorough` every byte on the host is compared, and otherwise only a part of a large model.
        """
        self._free_unused(tensors)
        fingerprints = _fingerprints(tensors)
        known = {name: held for name, held in self._held.items() if held.fingerprint == fingerprints[name]}
        on_host = {name: tensors[name] for name in known if tensors[name].is_cpu}
        for name in self._written_unseen(on_host, thorough=thorough):
            del known[name]
        new = [name for name in tensors if name not in self._held]
        self._may_have_unused |= len(known) < len(tensors)
        offsets = dict(zip(new, self._memory.frozen.extend(tensors[name].nbytes for name in new), strict=True))
        for name, tensor in tensors.items():
            if name in known:
                known[name].changes_in_a_row = 0
            else:
                self._hold(name, tensor, fingerprints[name], offsets.get(name))
        self._written_to = self._memory.frozen.end if self._held else 0

    def locations(self) -> dict[str, Location]:
        return {name: held.location for name, held in self._held.items()}

    def non_finite(self) -> dict[str, bool]:
        """Return the names of the tensors that hold NaN or infinity, each with whether it holds NaN."""
        return {name: held.non_finite for name, held in self._held.items() if held.non_finite is not None}

    def release(self) -> None:
        """Give the memory back to the system. No slot may be valid."""
        self._held = {}
        self._memory.frozen.release_memory()

    def _free_unused(self, wanted: Mapping[str, Tensor]) -> None:
        """Free the copies that nothing needs. After a restart, take over those of the earlier trainer."""
        if not self._may_have_unused and self._held.keys() <= wanted.keys():
            return
        slots = [slot.frozen_locations() for slot in self._memory.newest_first() if slot.sequence]
        held = self._held or {name: _Held(location) for locations in slots[:1] for name, location in locations.items()}
        self._held = {name: each for name, each in held.items() if name in wanted}
        own, of_slots = set(self.locations().values()), {each for locations in slots for each in locations.values()}
        self._memory.frozen.keep_only(own | of_slots)
        self._may_have_unused = not of_slots <= own

    def _hold(self, name: str, tensor: Tensor, fingerprint: object, offset: int | None) -> None:
        """Copy a tensor, unless its copy has the same bytes, as after a move or after loading the same weights."""
        area, before, host = self._memory.frozen, self._held.get(name), tensor.cpu().contiguous()
        form = SAFETENSORS_DTYPES[host.dtype], tuple(host.shape), host.itemsize
        if before and before.location[:3] == form and area.has(before.location.offset, memory_at(host)):
            self._held[name] = _Held(before.location, fingerprint, non_finite_in(host))
            return
        if offset is None:
            if free_host_memory() < 2 * host.nbytes:  # No room has been set aside for a second copy.
                raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
            (offset,) = area.extend([host.nbytes])
        area.write(offset, memory_at(host))
        location = Location(*form, offset, host.nbytes, is_frozen=True)
        changes = before.changes_in_a_row + 1 if before else 0
        self._held[name] = _Held(location, fingerprint, non_finite_in(host), changes)
        if changes >= _MAX_CHANGES_IN_A_ROW:
            self._changing.add(name)

    def _written_unseen(self, tensors: Mapping[str, Tensor], *, thorough: bool) -> set[str]:
        """Compare tensors with their copies, from where the last call has stopped, and return those that differ."""
        total = sum(tensor.nbytes for tensor in tensors.values())
        budget = total if thorough or total <= _MAX_WHOLLY_COMPARED_BYTES else _COMPARED_BYTES
        differing = set()
        if budget == total or not self._to_compare:
            self._to_compare = deque((name, 0) for name in tensors)
        while budget > 0 and self._to_compare:
            name, start = self._to_compare.popleft()
            if name not in tensors:
                continue
            rows = tensors[name].view(-1) if tensors[name].is_contiguous() else tensors[name]
            row_bytes = rows.nbytes // len(rows)
            start -= start % row_bytes  # It may have been replaced since.
            piece = rows[start // row_bytes :][: budget // row_bytes or 1].contiguous()
            budget -= piece.nbytes
            if not self._memory.frozen.has(self._held[name].location.offset + start, memory_at(piece)):
                differing.add(name)
            elif start + piece.nbytes < rows.nbytes:
                self._to_compare.appendleft((name, start + piece.nbytes))
        return differing


def _is_worth_holding(tensor: Tensor) -> bool:
    return tensor.nbytes >= _MIN_BYTES and not (tensor.is_conj() or tensor.is_neg())  # Their memory has other values.


def _fingerprints(tensors: Mapping[str, Tensor]) -> dict[str, object]:
    """Return for each tensor a value that changes when it is replaced or written to.

    torch counts the writes, but not those through `.data` or by a kernel of the script's. So a device sums all of the
    tensor's words, which costs one sync. The host would take nearly as long for that as for a copy, and takes a sample.
    """
    contents: dict[str, object] = {}
    sums: dict[torch.device, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if tensor.is_cpu:
            contents[name] = _sampled_words(tensor.data_ptr(), _span_of(tensor) * tensor.itemsize).tobytes()
        else:
            sums[tensor.device][name] = _sum_of(tensor)
    for by_name in sums.values():
        contents.update(zip(by_name, torch.stack(list(by_name.values())).tolist(), strict=True))
    values = tensors.values()
    prints = zip(identities_of(values), map(compat.version, values), map(contents.get, tensors), strict=True)
    return dict(zip(tensors, prints, strict=True))


@functools.lru_cache(_MAX_SAMPLES_KEPT)
def _sampled_words(address: int, length: int) -> memoryview:
    """Return a view of a few words of this memory. Read it only while a tensor lies there."""
    words = memoryview((ctypes.c_char * (length - length % _WORD_BYTES)).from_address(address)).cast("B").cast("Q")
    return words[:: -(len(words) // _SAMPLED_WORDS + 1 | 1)]  # The odd step moves the sample across the columns too.


def _sum_of(tensor: Tensor) -> Tensor:
    """Sum a tensor's memory as integers, which no rounding or NaN can blur."""
    content = tensor.as_strided((_span_of(tensor),), (1,)).view(torch.uint8)
    start = -content.storage_offset() % _WORD_BYTES
    end = start + max(len(content) - start, 0) // _WORD_BYTES * _WORD_BYTES
    words = [content[start:end].view(torch.int64)] if end > start else []
    first, *others = (part.sum() for part in (*words, content[:start], content[end:]) if part.numel())
    return sum(others, first)


def _span_of(tensor: Tensor) -> int:
    """Return the number of elements in memory from a tensor's first to its last."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
