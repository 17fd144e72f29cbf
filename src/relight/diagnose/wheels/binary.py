"""Reading libraries without loading them: the architectures that are compiled into torch, and what a library needs."""

import mmap
import re
import struct
from pathlib import Path
from typing import BinaryIO

from elftools.common.exceptions import ELFError
from elftools.elf.dynamic import DynamicSection
from elftools.elf.elffile import ELFFile

from relight.diagnose.wheels.kernels import architectures_in

# Where torch's own kernels are, by release. Some of these are stubs in other releases, so each is tried.
LIBRARIES = (
    "libtorch_cuda_cpp.so",
    "libtorch_cuda_cu.so",
    "libtorch_cuda.so",
    "libcaffe2_gpu.so",
    "libtorch.so",
    "torch_cuda_cpp.dll",
    "torch_cuda.dll",
)

_UNREADABLE = (OSError, ValueError, OverflowError, ELFError, struct.error)
_MAX_FLAGS_BYTES = 16384
_FATBIN_MAGIC = struct.pack("<I", 0xBA55ED50)
_CONTAINER = struct.Struct("<6xHQ")  # header size, payload size
_ENTRY = struct.Struct("<H2xIQ12xI8xQ")  # kind, header size, payload size, architecture, flags
_KINDS = {1: "compute", 2: "sm"}
_SUFFIX_FLAGS = {0x100000: "a", 0x200000: "f"}


def read_architectures(lib: Path) -> tuple[str, ...]:
    """Return the architectures of the torch whose libraries are in `lib`. Empty if they cannot be read."""
    for read in (_from_compiler_flags, _from_first_fatbin):
        for name in LIBRARIES:
            try:
                with open(lib / name, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                    found = read(file, data)
            except _UNREADABLE:
                continue
            if found:
                return found
    return ()


def needed_libraries(library: Path) -> list[str]:
    """Return the names of the libraries that an ELF file is linked to. Empty if it cannot be read."""
    try:
        with open(library, "rb") as file:
            dynamic = (each for each in ELFFile(file).iter_sections() if isinstance(each, DynamicSection))
            return [getattr(tag, "needed", "") for section in dynamic for tag in section.iter_tags("DT_NEEDED")]
    except _UNREADABLE:
        return []


def _from_compiler_flags(file: BinaryIO, data: mmap.mmap) -> tuple[str, ...]:
    """Read the nvcc flags, which torch keeps in one string for `torch.__config__.show()`."""
    start, end = _section(file, ".rodata") if data[:4] == b"\x7fELF" else (0, len(data))
    at = data.find(b"arch=compute_", start, end)
    if at < 0:
        return ()
    flags = data[at : at + _MAX_FLAGS_BYTES].partition(b"\0")[0].decode("latin-1")
    return architectures_in(" ".join(re.findall(r"code=(\[[^\]]*\]|\w+)", flags)))


def _from_first_fatbin(file: BinaryIO, data: mmap.mmap) -> tuple[str, ...]:
    """Read the first container only: cuDNN and cuBLAS, linked in after it, cover other GPUs."""
    container = data.find(_FATBIN_MAGIC, *_section(file, ".nv_fatbin"))
    if container < 0:
        return ()
    header_size, payload_size = _CONTAINER.unpack_from(data, container)
    at = container + header_size
    end, names = at + payload_size, []
    while at < end:
        kind, header_size, payload_size, digits, flags = _ENTRY.unpack_from(data, at)
        if kind in _KINDS:
            names.append(f"{_KINDS[kind]}_{digits}" + "".join(s for bit, s in _SUFFIX_FLAGS.items() if flags & bit))
        if header_size < _ENTRY.size:
            break
        at += header_size + payload_size
    return architectures_in(" ".join(names))


def _section(file: BinaryIO, name: str) -> tuple[int, int]:
    """Return the offsets at which an ELF section starts and ends."""
    section = ELFFile(file).get_section_by_name(name)
    return (section["sh_offset"], section["sh_offset"] + section["sh_size"]) if section else (0, 0)
