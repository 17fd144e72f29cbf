"""Reports and installs made up for the tests."""

import struct
from pathlib import Path

from relight.diagnose.doctor.diagnosis import Diagnosis, diagnose
from relight.diagnose.doctor.pasted.report import read_report

LINUX = "Rocky Linux 9.3 (Blue Onyx) (x86_64)"
WINDOWS = "Microsoft Windows 11 Home"


def diagnosed(report: str) -> Diagnosis:
    return diagnose(read_report(report))


def collect_env(
    *gpus, torch="2.6.0+cu124", cuda="12.4", driver="550.90.07", python="3.11", os=LINUX, glibc="2.34", **more
) -> str:
    available = more.pop("available", None)
    lines = [
        f"PyTorch version: {torch}",
        f"CUDA used to build PyTorch: {cuda}",
        f"OS: {os}",
        f"Libc version: glibc-{glibc}" if glibc and os != WINDOWS else "Libc version: N/A",
        f"Python version: {python}.2 (main, Mar  3 2024, 10:00:00) (64-bit runtime)",
        "" if available is None else f"Is CUDA available: {available}",
        "GPU models and configuration: " + "\n".join(f"GPU {index}: {gpu}" for index, gpu in enumerate(gpus)),
        f"Nvidia driver version: {driver}",
        "cuDNN version: Could not collect",
        *(f"[pip3] {package}=={version}" for package, version in more.items()),
    ]
    return "\n".join(lines) + "\n"


def smi(name: str, driver="535.104.05", cuda="12.2", mode="Off") -> str:
    return f"""+-----------------------------------------------------------------------------+
| NVIDIA-SMI {driver}    Driver Version: {driver}    CUDA Version: {cuda}     |
| GPU  Name        Persistence-M| Bus-Id        Disp.A | Volatile Uncorr. ECC |
|===============================+======================+======================|
|   0  {name:<20}{mode:>5} | 00000000:3B:00.0 Off |                    0 |
| N/A   31C    P0    25W / 250W |      4MiB / 16280MiB |      0%      Default |
+-------------------------------+----------------------+----------------------+
|    0   N/A  N/A      1201      G   /usr/lib/xorg/Xorg                  4MiB |
"""


def incompatible_warning(name: str, digits: int, architectures: str) -> str:
    return (
        f"{name} with CUDA capability sm_{digits} is not compatible with the current PyTorch installation.\n"
        f"The current PyTorch install supports CUDA capabilities {architectures}.\n"
    )


def elf(sections: dict[str, bytes]) -> bytes:
    """The least ELF file that holds these sections."""
    names = b"\0" + b"".join(name.encode() + b"\0" for name in [*sections, ".shstrtab"])
    headers, body = bytes(64), b""
    for name, data in {**sections, ".shstrtab": names}.items():
        kind = 3 if name == ".shstrtab" else 1
        headers += struct.pack("<IIQQQQ8xQ8x", names.index(name.encode()), kind, 0, 0, 64 + len(body), len(data), 1)
        body += data
    count = len(sections) + 2
    layout = struct.pack("<HHIQQQIHHHHHH", 3, 62, 1, 0, 0, 64 + len(body), 0, 64, 0, 0, 64, count, count - 1)
    return b"\x7fELF\x02\x01\x01".ljust(16, b"\0") + layout + body + headers


def fatbin(*entries: tuple[int, int, int]) -> bytes:
    """One container of (kind, architecture, flags) entries. Kind 1 is PTX, and 2 machine code."""
    payload = b"".join(struct.pack("<H2xIQ12xI8xQ16x8x", kind, 64, 8, digits, flags) for kind, digits, flags in entries)
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(payload)) + payload


def compiler_flags(architectures: str) -> bytes:
    flags = (f"-gencode;arch=compute_{name.partition('_')[2]},code={name}" for name in architectures.split())
    return b"other\0" + ";".join(flags).encode() + b"\0code=sm_20\0"


# Just enough of torch for the launch to pass.
WORKING_TORCH = """
from unittest.mock import MagicMock
cuda, ones, nn = MagicMock(), MagicMock(), MagicMock()
cuda.device_count.return_value = 1
nn.functional.conv2d.return_value.item.return_value = 512.0
"""


def install(site: Path, version="2.6.0+cu124", cuda="12.4", architectures="sm_50 sm_80 sm_90", code=WORKING_TORCH):
    folder = site / "torch"
    (folder / "lib").mkdir(parents=True)
    (folder / "__init__.py").write_text(code)
    (folder / "version.py").write_text(f"__version__ = {version!r}\ncuda: 'str | None' = {cuda!r}\nhip = None\n")
    (folder / "lib" / "libtorch_cuda.so").write_bytes(elf({".rodata": compiler_flags(architectures)}))
    return folder
