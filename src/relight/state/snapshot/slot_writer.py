"""Copying tensors into a slot of shared memory, and reading them back."""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from relight.record.shm import DATA_START, Slot
from relight.state.serialize.tensors import SAFETENSORS_DTYPES
from relight.torch_utils import cuda

_ALIGNMENT = 64
_DTYPES = {name: dtype for dtype, name in SAFETENSORS_DTYPES.items()}

TensorLocation = tuple[str, tuple[int, ...], int, int, int]  # dtype, shape, bytes of an element, offset, bytes


class SlotLayout:
    """Gives each tensor its location in a slot.

    Tensors of one dtype lie side by side in a region, so that one sum shows whether all of them are finite.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.signature = signature_of(tensors)
        self.locations: dict[int, TensorLocation] = {}
        self.regions, end = [], DATA_START
        for dtype, indices in indices_by("dtype", tensors).items():
            start = end
            for index in indices:
                shape, length = tuple(tensors[index].shape), tensors[index].nbytes
                self.locations[index] = SAFETENSORS_DTYPES[dtype], shape, dtype.itemsize, end, length
                end += length + -length % _ALIGNMENT
            self.regions.append((dtype, start, end))
        self.size = end


def signature_of(tensors: Sequence[Tensor]) -> list[object]:
    """Return what has to stay the same for a layout to be used again."""
    return [(tensor.dtype, tensor.shape, tensor.device) for tensor in tensors]


def indices_by(attribute: str, tensors: Sequence[Tensor]) -> dict[Any, list[int]]:
    """Group the indices of the tensors by the value of an attribute."""
    groups = defaultdict(list)
    for index, tensor in enumerate(tensors):
        groups[getattr(tensor, attribute)].append(index)
    return groups


def view_of(memory: Tensor, location: Sequence[Any]) -> Tensor:
    """Return the tensor at a location in a slot's bytes, without copying it."""
    dtype, shape, _, offset, length = location
    return memory[offset : offset + length].view(_DTYPES[dtype]).view(tuple(shape))


class SlotWriter:
    """Maps one slot, page-locks it for a device, and copies tensors into it."""

    def __init__(self, slot: Slot) -> None:
        self.slot = slot
        self._layout = SlotLayout([])
        self._views: dict[int, Tensor] = {}
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._unlock_pages: Callable[[], object] | None = None
        self._staging: dict[int, Tensor] = {}
        self._reserved_bytes = 0

    @property
    def was_emptied(self) -> bool:
        """Whether the checkpoint writer has given the slot's memory back, because it was running short."""
        return self.slot.size < self._reserved_bytes

    @property
    def is_page_locked(self) -> bool:
        return self._unlock_pages is not None

    @torch.inference_mode(False)  # Views made in that mode could never be written outside it.
    def arrange(self, layout: SlotLayout, tensors: Sequence[Tensor]) -> None:
        """Make the slot ready for tensors of this layout. Raises OSError if the memory cannot be had."""
        if layout is self._layout:
            return
        if layout.size > self._memory.numel():
            self.unmap()
            self._memory = torch.frombuffer(self.slot.reserve(layout.size), dtype=torch.uint8)
            self._reserved_bytes = layout.size
        self._layout = SlotLayout([])  # in case the rest fails halfway
        self._views = {index: view_of(self._memory, location) for index, location in layout.locations.items()}
        on_device = {index: tensor for index, tensor in enumerate(tensors) if not tensor.is_cpu}
        if on_device and self._unlock_pages is None:
            self._unlock_pages = cuda.page_lock(self._memory, next(iter(on_device.values())).device.type)
        self._stage({} if self._unlock_pages else on_device)
        self._layout = layout

    def copy(self, indices: Sequence[int], tensors: Sequence[Tensor]) -> None:
        """Copy the tensors with these indices. From a device, this only queues the copies on the current stream."""
        for index in indices:
            self._staging.get(index, self._views[index]).copy_(tensors[index], non_blocking=True)

    def finish_copy(self) -> None:
        """Move the staged tensors into the slot, once the device has finished its copies."""
        for index, staged in self._staging.items():
            self._views[index].copy_(staged)

    def non_finite(self) -> dict[int, bool]:
        """Return the indices of the tensors that hold NaN or infinity, each with whether it holds NaN."""
        if all(_looks_finite(self._memory[start:end].view(dtype)) for dtype, start, end in self._layout.regions):
            return {}
        suspects = [(index, view) for index, view in self._views.items() if not _looks_finite(view)]
        return {index: bool(view.isnan().any()) for index, view in suspects if not view.isfinite().all()}

    def release(self) -> None:
        """Give the slot's memory back to the system."""
        self.unmap()
        self.slot.release_memory()

    def unmap(self) -> None:
        """Give the address space back. The snapshot stays in the slot."""
        if self._unlock_pages:
            self._unlock_pages()
        self._unlock_pages, self._layout, self._views = None, SlotLayout([]), {}
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")

    def _stage(self, tensors: dict[int, Tensor]) -> None:
        """Give these tensors buffers in torch's own pinned memory, for a slot that cannot be page-locked."""
        for old in self._staging.values():
            ctypes.pythonapi.Py_DecRef(ctypes.py_object(old))
        self._staging = {}
        for index, tensor in tensors.items():
            self._staging[index] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
            # The buffer is kept past the interpreter's end: freeing it after a device fault would abort the process.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._staging[index]))


def _looks_finite(tensor: Tensor) -> bool:
    """Return whether a quick reduction is finite. False is no proof of a bad value, since a sum may overflow."""
    if not tensor.is_floating_point() or tensor.element_size() == 1 or not tensor.numel():
        return True
    if tensor.dtype == torch.float16:  # A sum in float16 overflows too often to be of use.
        return all(bool(extreme.isfinite()) for extreme in tensor.aminmax())
    return bool(tensor.sum().isfinite())
