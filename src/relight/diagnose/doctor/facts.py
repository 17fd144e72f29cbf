"""What is known of one set-up. A field that is empty or None is unknown."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from relight.diagnose.wheels.tables import Numbers, dotted, numbers

TorchBackend = Literal["cuda", "cpu", "rocm", "xpu"]
ArchitectureSource = Literal["binary", "report", "range", "table", "guess"]

# Common advice on the web, but read only by a compiler.
BUILD_TIME_VARIABLES = ("TORCH_CUDA_ARCH_LIST", "TORCH_USE_CUDA_DSA", "FORCE_CUDA")


class UnreadableInput(Exception):
    """The interpreter or the report cannot be read. The message names the cause and is meant for the user."""


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """One GPU, as the driver or a report names it."""

    name: str
    capabilities: tuple[Numbers, ...]  # several where the name was sold with different chips
    index: int | None = None

    def __str__(self) -> str:
        capability = " or ".join(map(dotted, self.capabilities)) or "unknown"
        return f"{self.name} (compute capability {capability})"


@dataclass(frozen=True, kw_only=True)
class Torch:
    """An installed torch: its version, and what it was built for."""

    version: str | None = None
    backend: TorchBackend | None = None
    cuda: Numbers = ()
    architectures: tuple[str, ...] = ()
    origin: ArchitectureSource | None = None  # of the architectures
    from_conda: bool = False

    @property
    def release(self) -> Numbers:
        found = numbers(self.version or "")
        return (*found, 0, 0)[:3] if found else ()

    @property
    def is_prebuilt(self) -> bool:
        """Whether the version is a release's or a nightly's. A build from source has one like 2.1.0a0+git7bcf7da."""
        return bool(re.fullmatch(r"[\d.]+(\.post\d+|\.dev\d+)?(\+(cu\d+|cpu|rocm|xpu).*)?", self.version or ""))

    def __str__(self) -> str:
        return f"torch {self.version}" if self.version else "this torch"


@dataclass(frozen=True, kw_only=True)
class Installer:
    """How packages get into an environment without root."""

    python: str = "python"
    way: Literal["pip", "user", "new-venv", "unknown"] = "unknown"
    has_pip: bool = True


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The memory and the cores that the process may use, and the DataLoader workers that it asked for."""

    shm_bytes: int | None = None
    memory_bytes: int | None = None
    cores: int | None = None  # allotted
    machine_cores: int | None = None
    workers: int | None = None


@dataclass(frozen=True, kw_only=True)
class KernelTest:
    """The outcome of running real kernels on every visible GPU."""

    error: str | None  # None if all ran


@dataclass(frozen=True, kw_only=True)
class Environment:
    """Every fact about a set-up, from this machine or from a pasted report."""

    is_pasted: bool
    gpus: tuple[Gpu, ...] = ()  # those that torch may use
    hidden_gpus: tuple[Gpu, ...] = ()  # those that CUDA_VISIBLE_DEVICES leaves out
    driver: str | None = None
    driver_cuda: Numbers = ()
    system: str | None = None  # "linux", "windows" or "macos"
    machine: str | None = None  # "x86_64", "aarch64", ...
    python: Numbers = ()
    glibc: Numbers = ()
    is_musl: bool = False
    torch: Torch | None = None
    companions: Mapping[str, str] = field(default_factory=dict)
    toolkit: Numbers = ()  # the system's own CUDA toolkit, nvcc
    cuda_available: bool | None = None
    symptoms: Mapping[str, str] = field(default_factory=dict)  # a cause's name -> the sentence that shows it
    variables: Mapping[str, str] = field(default_factory=dict)
    limits: Limits = field(default_factory=Limits)
    installer: Installer = field(default_factory=Installer)
    launch: KernelTest | None = None

    @property
    def capabilities(self) -> tuple[Numbers, ...]:
        return tuple(sorted({capability for gpu in self.gpus for capability in gpu.capabilities}))

    @property
    def kernels_ran(self) -> bool:
        return self.launch is not None and self.launch.error is None

    @property
    def has_tables(self) -> bool:
        """Whether the tables of builds cover this platform."""
        return self.system != "macos" and self.machine in (None, "x86_64") and not self.is_musl

    @property
    def may_number_gpus_otherwise(self) -> bool:
        """CUDA counts the fastest GPU first and nvidia-smi counts by slot, so an index may mean either."""
        selection = self.variables.get("CUDA_VISIBLE_DEVICES", "")
        models = {gpu.name for gpu in (*self.gpus, *self.hidden_gpus)}
        by_slot = self.variables.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        return bool(self.hidden_gpus) and selection[:1].isdigit() and len(models) > 1 and not by_slot
