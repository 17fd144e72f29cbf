"""Telling whether a variable's value is plain data and has changed, and putting it into a form that can be saved."""

import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from relight.state.serialize.tensors import tensor_to_bytes
from relight.torch_utils import compat

SCALARS = (type(None), bool, int, float, str, bytes)
MAPPINGS = (dict, OrderedDict, defaultdict, Counter)
SEQUENCES = (list, tuple, deque, set)
_SAMPLED = 32
_MAX_DEPTH = 6
_MAX_ACTIVATION_BYTES = 4 << 20
_MAX_INLINE_BYTES = 16 << 10
_TENSOR = "_relight_tensor"
_BYTES_PER_ITEM = 256  # Writing one as JSON takes about as long as copying that many.


class NotData(Exception):
    """The value is, or holds, something other than numbers, text, tensors and arrays."""


class SavedElsewhere(NotData):
    """The value holds a tensor of a model or an optimizer."""


def is_tensor(value: object) -> bool:
    return type(value) in (Tensor, nn.Parameter)


def is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    is_numpy = numpy is not None and (type(value) is numpy.ndarray or issubclass(type(value), numpy.generic))
    return is_numpy and value.dtype.kind in "biuf"


def token(value: Any, depth: int = 0) -> Hashable:
    """Return what changes when the value does. Of a large one only a sample counts. Raises NotData."""
    kind = type(value)
    if kind in SCALARS:
        return kind.__name__, repr(value) if kind is float else hash(value) if kind in (str, bytes) else value
    if is_tensor(value):
        return id(value), compat.version(value), compat.storage_id(value)
    if is_array(value):
        return value.shape, value.flat[:: max(1, value.size // _SAMPLED**2)].tobytes()
    if depth < _MAX_DEPTH and kind in (*MAPPINGS, *SEQUENCES):
        if kind in (list, tuple):
            sample = [*value[:: max(1, len(value) // _SAMPLED)], *value[-1:]]
        else:
            sample = list(islice(value.items() if kind in MAPPINGS else value, _SAMPLED**2 if not depth else _SAMPLED))
        return len(value), *(token(item, depth + 1) for item in sample)
    raise NotData


class Packer:
    """Makes one value fit for `encode`. Raises NotData, also for one that is larger than `limit_bytes`.

    Small CPU tensors go into the manifest, since a slot is laid out anew whenever the shapes of its tensors change.
    """

    def __init__(self, limit_bytes: int, is_saved: Callable[[Tensor], bool]) -> None:
        self._left_bytes, self._is_saved = limit_bytes, is_saved

    def pack(self, value: Any, depth: int = 0) -> Any:
        kind = type(value)
        self._take(_BYTES_PER_ITEM + (len(value) if kind in (str, bytes) else 0))
        if kind in SCALARS or (is_array(value) and value.nbytes <= _BYTES_PER_ITEM):
            return value
        if is_array(value) and value.dtype.isnative and value.dtype.itemsize <= 8:
            self._take(value.nbytes)
            flat = torch.from_numpy(value.copy().reshape(-1).view("uint8"))
            return {_TENSOR: _stored(flat), "dtype": value.dtype.str, "shape": list(value.shape), "device": None}
        if is_tensor(value):
            return self._pack_tensor(value)
        if depth < _MAX_DEPTH and kind in MAPPINGS:
            return {self._key(key): self.pack(item, depth + 1) for key, item in list(value.items())}
        if depth < _MAX_DEPTH and kind in SEQUENCES:
            items = [self._key(item) if kind is set else self.pack(item, depth + 1) for item in list(value)]
            return deque(items, value.maxlen) if kind is deque else kind(items)
        raise NotData

    def _key(self, key: Any) -> Any:
        if not all(type(part) in SCALARS for part in (key if type(key) is tuple else [key])):
            raise NotData
        return key

    def _pack_tensor(self, tensor: Tensor) -> dict[str, Any]:
        is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta or tensor.is_quantized)
        if self._is_saved(tensor):
            raise SavedElsewhere
        is_activation = tensor.grad_fn is not None and is_dense and tensor.nbytes > _MAX_ACTIVATION_BYTES
        if not is_dense or is_activation or tensor.is_conj() or tensor.is_neg():
            raise NotData
        if tensor.untyped_storage().nbytes() < tensor.itemsize * bool(tensor.numel()):
            raise NotData
        self._take(tensor.nbytes)
        flat = tensor.detach().contiguous().reshape(-1)
        flat = (flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)
        facts = {"dtype": tensor.dtype, "shape": list(tensor.shape), "device": str(tensor.device)}
        return {_TENSOR: _stored(flat), **facts, "trained": tensor.requires_grad and tensor.is_leaf}

    def _take(self, size: int) -> None:
        self._left_bytes -= size
        if self._left_bytes < 0:
            raise NotData


def _stored(flat: Tensor) -> Tensor | bytes:
    if not flat.nbytes:
        return b""
    return tensor_to_bytes(flat) if flat.is_cpu and flat.nbytes <= _MAX_INLINE_BYTES else flat


def unpack(packed: Any) -> Any:
    """Return a new value from what `Packer.pack` has made."""
    kind = type(packed)
    if kind is dict and _TENSOR in packed:
        flat, dtype, shape = packed[_TENSOR], packed["dtype"], packed["shape"]
        flat = flat.clone() if is_tensor(flat) else torch.tensor(list(flat), dtype=torch.uint8, device="cpu")
        if packed["device"] is None:
            return flat.numpy().view(dtype).reshape(shape)
        tensor = flat.view(dtype).reshape(shape) if flat.numel() else torch.empty(shape, dtype=dtype)
        return tensor.to(packed["device"]).requires_grad_(packed["trained"])
    if kind is dict:
        return {key: unpack(item) for key, item in packed.items()}
    if kind in (list, tuple, deque):
        return deque(map(unpack, packed), packed.maxlen) if kind is deque else kind(map(unpack, packed))
    return packed.copy() if kind is set or is_array(packed) else packed


def refill(present: Any, new: Any) -> bool:
    """Give `present` the content of `new`, for all that refer to it, and return whether that could be done."""
    if (is_tensor(present) and is_tensor(new)) or (is_array(present) and is_array(new) and present.ndim):
        if fits := present.shape == new.shape and present.dtype == new.dtype:
            (present.data if is_tensor(present) else present)[...] = new
        return bool(fits)
    if type(present) in MAPPINGS and type(new) is dict:
        filled = {key: present[key] if _is_shared(present.get(key), item) else item for key, item in new.items()}
        present.clear()
        for key, item in filled.items():
            present[key] = item
        return True
    if type(present) is type(new) and type(new) in (list, tuple):
        pairs = zip(present, new, strict=False) if len(present) == len(new) else ()
        kept = {index: old for index, (old, item) in enumerate(pairs) if _is_shared(old, item)}
        if type(new) is list:
            present[:] = [kept.get(index, item) for index, item in enumerate(new)]
        return type(new) is list or len(kept) == len(new)
    if type(present) is type(new) and type(new) in (deque, set):
        present.clear()
        (present.update if type(new) is set else present.extend)(new)
        return True
    return False


def _is_shared(present: Any, new: Any) -> bool:
    """Refill a member that others may hold too, a trained tensor or a container, and say if it was one."""
    is_held = (is_tensor(present) and present.requires_grad and present.is_leaf) or type(present) in (
        *MAPPINGS,
        list,
        deque,
        set,
    )
    return is_held and refill(present, new)
