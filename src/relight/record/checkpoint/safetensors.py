"""Writing and copying safetensors files one tensor at a time.

The safetensors library, which reads these files, needs every tensor in host memory at once to write one, and refuses
tied weights. A rescue may run on a host that is out of memory, so it holds a single tensor at a time.
"""

import functools
import json
import os
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from relight.record.checkpoint.checksum import crc32
from relight.util.files import create_private

_CHUNK_BYTES = 1 << 22
_SHARDING = "DCP_SHARDING_INFO"  # where torch.distributed.checkpoint looks for the offsets of a shard


@dataclass(frozen=True, kw_only=True)
class StoredTensor:
    """Describes a tensor, and reads its bytes only when asked."""

    dtype: str  # safetensors' name for it, such as "BF16"
    shape: tuple[int, ...]
    item_bytes: int
    total_bytes: int
    read: Callable[[], Iterator[bytes | memoryview]]  # each chunk is used before the next is asked for
    offsets: tuple[int, ...] | None = None  # where it lies in the whole, if it is a shard


def write_tensor_file(path: Path, tensors: Mapping[str, StoredTensor]) -> int:
    """Write a new safetensors file through to the disk, and return its CRC-32."""
    return write_chunks(path, _encode(tensors))


def write_chunks(path: Path, chunks: Iterable[bytes | memoryview]) -> int:
    """Write a new file through to the disk, and return its CRC-32."""
    checksum = 0
    with create_private(path) as file:
        for chunk in chunks:
            file.write(chunk)
            checksum = crc32(chunk, checksum)
        file.flush()
        os.fsync(file.fileno())
    return checksum


def open_tensor_file(path: Path) -> dict[str, StoredTensor]:
    """Return the tensors of a file that relight has just written, without reading their bytes or importing torch."""
    with path.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(length))
    sharding = json.loads(header.pop("__metadata__").get(_SHARDING, "{}"))
    tensors = {}
    for name, fields in header.items():
        start, end = fields["data_offsets"]
        bits = re.search("[0-9]+", fields["dtype"])
        tensors[name] = StoredTensor(
            dtype=fields["dtype"],
            shape=tuple(fields["shape"]),
            item_bytes=int(bits[0]) // 8 if bits else 1,
            total_bytes=end - start,
            read=functools.partial(_read_range, path, 8 + length + start, end - start),
            offsets=tuple(sharding[name]["saved_offsets"]) if name in sharding else None,
        )
    return tensors


def _read_range(path: Path, offset: int, length: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from chunks_of(file.fileno(), offset, length)


def chunks_of(descriptor: int, offset: int, length: int) -> Iterator[bytes]:
    for start in range(0, length, _CHUNK_BYTES):
        yield os.pread(descriptor, min(_CHUNK_BYTES, length - start), offset + start)


def _encode(tensors: Mapping[str, StoredTensor]) -> Iterator[bytes | memoryview]:
    # The format allows no gaps, so only widest-first keeps every tensor aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].item_bytes)
    sharding = {name: {"saved_offsets": tensor.offsets} for name, tensor in ordered if tensor.offsets is not None}
    metadata = {"format": "pt"} | ({_SHARDING: json.dumps(sharding)} if sharding else {})
    header: dict[str, object] = {"__metadata__": metadata}
    offset = 0
    for name, tensor in ordered:
        end = offset + tensor.total_bytes
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": (offset, end)}
        offset = end
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    yield struct.pack("<Q", len(encoded)) + encoded
    for _, tensor in ordered:
        yield from tensor.read()
