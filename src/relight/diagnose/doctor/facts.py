"""What is known of one set-up, and what is found wrong with it. A field that is empty or None is unknown."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from relight.diagnose.wheels.builds import Platform
from relight.diagnose.wheels.tables import Numbers, dotted, numbers, tag_of_cuda

TorchBackend = Literal["cuda", "cpu", "rocm", "xpu"]
ArchitectureSource = Literal["binary", "report", "range", "table", "guess"]
Host = Literal["wsl", "wsl1", "jetson"]  # a Linux whose GPU driver is not installed as on the others
Install = Literal["other-build", "same-build", "companions", "extension"]  # what pip has to install to cure a finding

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
class AmdGpu:
    """One of AMD's GPUs, which have a target ("gfx1100") where NVIDIA's have a capability."""

    name: str = "AMD GPU"
    target: str

    def __str__(self) -> str:
        return f"{self.name} ({self.target})"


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

    @property
    def variant(self) -> str | None:
        """The build's name on PyTorch's index, such as "cu126", "rocm6.4" or "cpu"."""
        if self.backend == "rocm":
            return next(iter(re.findall(r"\+(rocm[\d.]+)$", self.version or "")), None)
        return tag_of_cuda(self.cuda) if self.cuda else "cpu" if self.backend == "cpu" else None

    def __str__(self) -> str:
        return f"torch {self.version}" if self.version else "this torch"


@dataclass(frozen=True, kw_only=True)
class Extension:
    """A package with compiled code that is linked to torch, or that brings GPU kernels of its own."""

    name: str
    version: str
    built_for: Numbers = ()  # the series of torch that its version or its metadata names


@dataclass(frozen=True, kw_only=True)
class LoadError:
    """A kind of error on loading torch or an extension. A space in `pattern` stands for any white space."""

    name: str
    pattern: str
    meaning: str
    advice: tuple[str, ...] = ()
    of: Literal["torch", "extension"] | None = None  # whose error it has to be
    owner: str | None = None  # whose error it is, wherever it was raised
    is_common: bool = False  # any program may print it, so it is torch's only if a path says so
    title: str | None = None  # for an error that is not a failure to load
    cause: str = "library-mismatch"
    install: Install | None = None


@dataclass(frozen=True, kw_only=True)
class LoadFailure:
    """An import that failed, or a library that did not load."""

    package: str | None
    error: str
    kind: LoadError | None = None
    cured_by_unsetting: str | None = None  # a variable without which the import was seen to work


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
    amd_gpus: tuple[AmdGpu, ...] = ()
    driver: str | None = None
    driver_cuda: Numbers = ()
    system: str | None = None  # "linux", "windows" or "macos"
    machine: str | None = None  # "x86_64", "aarch64", ...
    host: Host | None = None
    python: Numbers = ()
    glibc: Numbers = ()
    is_musl: bool = False
    torch: Torch | None = None
    companions: Mapping[str, str] = field(default_factory=dict)
    other_torch: str | None = None  # the version of a second torch, which a report lists beside the imported one
    extensions: tuple[Extension, ...] = ()
    load_failures: tuple[LoadFailure, ...] = ()
    package_without_kernels: str | None = None  # the extension from which a report's "no kernel image" comes
    toolkit: Numbers = ()  # the system's own CUDA toolkit, nvcc
    cuda_available: bool | None = None
    symptoms: Mapping[str, str] = field(default_factory=dict)  # a cause's name -> the sentence that shows it
    variables: Mapping[str, str] = field(default_factory=dict)
    limits: Limits = field(default_factory=Limits)
    installer: Installer = field(default_factory=Installer)
    launch: KernelTest | None = None

    def symptom(self, cause: str) -> tuple[str, ...]:
        """Return the sentence that shows this cause, if there is one."""
        return (self.symptoms[cause],) if cause in self.symptoms else ()

    @property
    def capabilities(self) -> tuple[Numbers, ...]:
        return tuple(sorted({capability for gpu in self.gpus for capability in gpu.capabilities}))

    @property
    def kernels_ran(self) -> bool:
        return self.launch is not None and self.launch.error is None

    @property
    def platform(self) -> Platform | None:
        """The table of CUDA builds that covers this system, if one does."""
        if self.system == "macos" or self.is_musl:
            return None
        if self.machine in (None, "x86_64"):
            return "windows" if self.system == "windows" else "linux"
        return "aarch64" if self.machine in ("aarch64", "arm64") and self.system != "windows" else None

    @property
    def driver_system(self) -> str | None:
        """The system by whose numbers the driver goes. WSL uses the driver of Windows."""
        return "windows" if self.host in ("wsl", "wsl1") else self.system

    @property
    def has_only_amd_gpus(self) -> bool:
        return bool(self.amd_gpus) and not (self.gpus or self.hidden_gpus or self.driver)

    @property
    def may_number_gpus_otherwise(self) -> bool:
        """CUDA counts the fastest GPU first and nvidia-smi counts by slot, so an index may mean either."""
        selection = self.variables.get("CUDA_VISIBLE_DEVICES", "")
        models = {gpu.name for gpu in (*self.gpus, *self.hidden_gpus)}
        by_slot = self.variables.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        return bool(self.hidden_gpus) and selection[:1].isdigit() and len(models) > 1 and not by_slot


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a set-up, with the sentences that say why."""

    cause: str
    lines: tuple[str, ...]
    certain: bool = True
    advice: tuple[str, ...] = ()
    install: Install | None = None
    extension: str | None = None  # the one to install
    title: str | None = None  # where the cause's own is too wide
