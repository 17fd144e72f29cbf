"""Copying tensors into a slot of shared memory, and checking the copies."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from relight.record.shm import DATA_START, Location, Slot
from relight.state.serialize.tensors import SAFETENSORS_DTYPES
from relight.torch_utils import cuda
from relight.util.cgroup import free_host_memory

_ALIGNMENT = 64
_MAX_GROWTH_BYTES = 16 << 20
_MIN_SPARE_BYTES, _MAX_SPARE_BYTES = 256 << 20, 1 << 30  # Under WSL2 the driver may lock only 0.5 to 1 GB in all.
_PIECE_BYTES = 2 << 20
_DTYPES = {name: dtype for dtype, name in SAFETENSORS_DTYPES.items()}


class SlotLayout:
    """Gives each tensor its location in a slot.

    Tensors of one dtype lie side by side in a region, so that one sum shows whether all of them are finite.
    """

    def __init__(self, tensors: Mapping[int, Tensor]) -> None:
        self.signature = signature_of(tensors)
        self.locations: dict[int, Location] = {}
        self.regions, end = [], DATA_START
        for dtype, indices in indices_by("dtype", tensors).items():
            start = end
            for index in indices:
                shape, length = tuple(tensors[index].shape), tensors[index].nbytes
                self.locations[index] = Location(SAFETENSORS_DTYPES[dtype], shape, dtype.itemsize, end, length)
                end += length + -length % _ALIGNMENT
            self.regions.append((dtype, start, end))
        self.size = end


def signature_of(tensors: Mapping[int, Tensor]) -> list[object]:
    """Return what has to stay the same for a layout to be used again."""
    return [(index, tensor.dtype, tensor.shape, tensor.device) for index, tensor in tensors.items()]


def indices_by(attribute: str, tensors: Mapping[int, Tensor]) -> dict[Any, list[int]]:
    """Group the indices of the tensors by the value of an attribute."""
    groups = defaultdict(list)
    for index, tensor in tensors.items():
        groups[getattr(tensor, attribute)].append(index)
    return groups


def view_of(memory: Tensor, at: Location) -> Tensor:
    """Return the tensor at a location in shared memory, without copying it."""
    return memory[at.offset : at.offset + at.total_bytes].view(_DTYPES[at.dtype]).view(at.shape)


class SlotWriter:
    """Maps one slot, page-locks it for a device, and copies tensors into it."""

    def __init__(self, slot: Slot) -> None:
        self.slot = slot
        self._layout = SlotLayout({})
        self._views: dict[int, Tensor] = {}
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._unlock_pages: Callable[[], object] | None = None
        self._reserved_bytes = 0

    @property
    def was_emptied(self) -> bool:
        """Whether the checkpoint writer has given the slot's memory back, because it was running short."""
        return self.slot.size < self._reserved_bytes

    @property
    def is_page_locked(self) -> bool:
        return self._unlock_pages is not None

    @torch.inference_mode(False)  # Views made in that mode could never be written outside it.
    def arrange(self, layout: SlotLayout) -> None:
        """Make the slot ready for tensors of this layout. Raises OSError if the memory cannot be had."""
        if layout is self._layout:
            return
        if self.slot.size > 2 * layout.size + _MAX_GROWTH_BYTES:  # Most of it has been frozen since.
            self.release()
        if layout.size > self._memory.numel():
            # A history of the script's grows a little each time, and must not have the pages locked anew each time.
            spare_bytes = min(layout.size // 64, _MAX_GROWTH_BYTES)
            size = layout.size + (spare_bytes if layout.size - self._memory.numel() < spare_bytes else 0)
            self.unmap()
            self._memory = torch.frombuffer(self.slot.reserve(size), dtype=torch.uint8)
            self._reserved_bytes = size
        self._layout = SlotLayout({})  # in case the rest fails halfway
        self._views = {index: view_of(self._memory, location) for index, location in layout.locations.items()}
        self._layout = layout

    def page_lock(self, device: torch.device) -> bool:
        """Lock the slot's pages if that leaves the script enough of its own to lock, and return whether they are."""
        if self._unlock_pages is None:
            spare_bytes = min(max(self._memory.nbytes, _MIN_SPARE_BYTES), _MAX_SPARE_BYTES, int(free_host_memory() / 4))
            self._unlock_pages = cuda.page_lock(self._memory, device, spare_bytes=spare_bytes)
        return self.is_page_locked

    def page_unlock(self) -> None:
        if self._unlock_pages:
            self._unlock_pages()
            self._unlock_pages = None

    def copy(self, indices: Sequence[int], tensors: Mapping[int, Tensor]) -> None:
        """Copy the tensors with these indices. From a device into locked pages, this only queues the copies."""
        for index in indices:
            for target, source in _in_pieces(self._views[index], tensors[index]):
                target.copy_(source, non_blocking=self.is_page_locked)

    def non_finite(self) -> dict[int, bool]:
        """Return the indices of the tensors that hold NaN or infinity, each with whether it holds NaN."""
        if all(_looks_finite(self._memory[start:end].view(dtype)) for dtype, start, end in self._layout.regions):
            return {}
        return {index: has_nan for index, view in self._views.items() if (has_nan := non_finite_in(view)) is not None}

    def release(self) -> None:
        """Give the slot's memory back to the system."""
        self.unmap()
        self.slot.release_memory()

    def unmap(self) -> None:
        """Give the address space back. The snapshot stays in the slot."""
        self.page_unlock()
        self._layout, self._views = SlotLayout({}), {}
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")


def _in_pieces(target: Tensor, source: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
    """Split a large copy that changes the order of the elements, for which the device makes a temporary."""
    if source.is_cpu or source.nbytes <= _PIECE_BYTES or source.is_contiguous():
        return [(target, source)]
    pieces = source.nbytes // _PIECE_BYTES + 1
    dimension = next(at for at, size in enumerate(source.shape) if size > 1)  # The target's pieces stay contiguous.
    return zip(target.chunk(pieces, dimension), source.chunk(pieces, dimension), strict=True)


def non_finite_in(tensor: Tensor) -> bool | None:
    """Return None if the tensor is finite, and otherwise whether it holds NaN."""
    return None if _looks_finite(tensor) or tensor.isfinite().all() else bool(tensor.isnan().any())


def _looks_finite(tensor: Tensor) -> bool:
    """Return whether a quick reduction is finite. False is no proof of a bad value, since a sum may overflow."""
    if not tensor.is_floating_point() or tensor.element_size() == 1 or not tensor.numel():
        return True
    if tensor.dtype == torch.float16:  # A sum in float16 overflows too often to be of use.
        return all(bool(extreme.isfinite()) for extreme in tensor.aminmax())
    return bool(tensor.sum().isfinite())
