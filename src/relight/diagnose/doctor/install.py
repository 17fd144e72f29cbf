"""Reading an installed torch from its files, and filling in from the tables what the files or a report leave out."""

import re
from dataclasses import replace
from pathlib import Path

from relight.diagnose.doctor.facts import ArchitectureSource, Environment, Torch, TorchBackend
from relight.diagnose.wheels.builds import find_build, nearest_build, pypi_build
from relight.diagnose.wheels.tables import numbers

_FIELD = re.compile(r"""^(\w+) *(?::[^=\n]*)?= *(?:['"]([^'"\n]*)['"]|None)""", re.MULTILINE)


def read_torch(folder: Path) -> Torch:
    """Return torch's version and kind of build, from its version.py. The libraries are not opened."""
    fields = _version_fields(folder)
    backends: dict[str, TorchBackend] = {"cuda": "cuda", "hip": "rocm", "xpu": "xpu"}
    backend = next((backend for name, backend in backends.items() if fields.get(name)), None)
    return Torch(
        version=package_version(folder),
        backend=backend or ("cpu" if "cuda" in fields else None),
        cuda=numbers(fields.get("cuda", ""))[:2],
    )


def with_compiled_architectures(torch: Torch, folder: Path) -> Torch:
    """Return `torch` with the architectures that its libraries hold, if they can be read."""
    if torch.backend != "cuda":
        return torch
    try:
        from relight.diagnose.wheels.binary import read_architectures  # pyelftools is slow to import
    except ModuleNotFoundError:  # relight runs from a checkout, as on a machine that is offline. The tables serve.
        return torch
    architectures = read_architectures(folder / "lib")
    return replace(torch, architectures=architectures, origin="binary") if architectures else torch


def package_version(folder: Path) -> str | None:
    """Return a package's version. version.py comes first, because a PyPI wheel's metadata lacks the +cu126."""
    version = _version_fields(folder).get("__version__")
    metadata = (path.stem.partition("-")[2] for path in folder.parent.glob(f"{folder.name}-*.dist-info"))
    return version or next(metadata, None)


def with_tabled_architectures(environment: Environment) -> Environment:
    """Return the environment with torch's architectures looked up, if they were not read."""
    torch, platform = environment.torch, environment.platform
    if not (torch and platform and torch.is_prebuilt) or torch.architectures or torch.backend in ("cpu", "xpu"):
        return environment
    if environment.host == "jetson" and "+" not in (torch.version or ""):  # NVIDIA's own wheels have no tag
        return environment
    if torch.backend == "rocm":
        if platform != "linux":
            return environment
        platform = "rocm"
    default = pypi_build(torch.release, platform)
    variant = torch.variant or (default.variant if default else "")
    listed = find_build(torch.release, variant, platform)
    build = listed or nearest_build(torch.release, variant, platform)
    if build is None:
        return environment
    is_that_wheel = torch.variant and not torch.from_conda and "dev" not in (torch.version or "")
    origin: ArchitectureSource = "table" if listed and listed.may_recommend and is_that_wheel else "guess"
    return replace(environment, torch=replace(torch, architectures=build.architectures, origin=origin))


def _version_fields(folder: Path) -> dict[str, str]:
    try:
        return dict(_FIELD.findall((folder / "version.py").read_text(encoding="utf-8", errors="replace")))
    except OSError:
        return {}
