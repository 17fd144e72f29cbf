"""Tensors as the bytes that a safetensors file holds."""

import ctypes
from collections.abc import Callable, Collection, Iterator
from operator import attrgetter
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from relight.record.checkpoint.safetensors import StoredTensor
from relight.torch_utils.compat import is_fake, is_wrapper_subclass

SAFETENSORS_DTYPES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}
Identity = tuple[int, object, object]  # It begins with the address.
_form_of = attrgetter("dtype", "shape", "device")


def is_ordinary(tensor: Tensor) -> bool:
    """Return whether a tensor of torch's own class is dense, and safetensors can hold it as it is."""
    is_dense = tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested)
    return is_dense and tensor.dtype in SAFETENSORS_DTYPES


def identities_of(tensors: Collection[Tensor]) -> Iterator[Identity]:
    """Yield for each tensor what is the same in all that show the same memory in the same way, as tied weights do."""
    return zip(map(Tensor.data_ptr, tensors), map(Tensor.stride, tensors), map(_form_of, tensors), strict=True)


def why_unstorable(tensor: Tensor) -> str | None:
    """Return why safetensors cannot hold this tensor, or None if it can."""
    if tensor.is_meta or is_fake(tensor):
        return "it has no values yet"
    if (type(tensor) is not Tensor and is_wrapper_subclass(tensor)) or tensor.is_nested:
        return f"a {type(tensor).__name__}"
    return None if tensor.dtype in SAFETENSORS_DTYPES else f"safetensors has no {tensor.dtype}"


def stored(tensor: Tensor, inspect: Callable[[Tensor], None] = lambda _: None) -> StoredTensor:
    """Prepare a tensor for writing. It is copied to the host only when it is read, and `inspect` sees that copy."""

    def read() -> Iterator[memoryview]:
        host = tensor.cpu().resolve_conj().resolve_neg().contiguous()
        inspect(host)
        yield memory_at(host)

    dtype, shape = SAFETENSORS_DTYPES[tensor.dtype], tuple(tensor.shape)
    return StoredTensor(dtype=dtype, shape=shape, item_bytes=tensor.itemsize, total_bytes=tensor.nbytes, read=read)


def memory_at(host: Tensor, length: int | None = None) -> memoryview:
    """Return the bytes of a contiguous tensor on the host, without a copy. The caller keeps the tensor alive."""
    length = host.nbytes if length is None else length
    return memoryview((ctypes.c_char * length).from_address(host.data_ptr()) if length else b"").cast("B")


def load_file(path: Path) -> dict[str, Tensor]:
    """Map a file's tensors. `safetensors.torch` is not used: the script may be in the middle of importing it."""
    with safe_open(path, framework="pt", device="cpu") as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)


def tensor_to_bytes(tensor: Tensor) -> bytes:
    host = tensor.cpu().contiguous()
    return ctypes.string_at(host.data_ptr(), host.nbytes)


def bytes_to_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
