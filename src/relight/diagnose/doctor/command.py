"""Writing the pip command that installs a build without root."""

import shlex
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass

from relight.diagnose.doctor.facts import Environment
from relight.diagnose.wheels.builds import pypi_build
from relight.diagnose.wheels.companions import companion_for
from relight.diagnose.wheels.tables import Numbers, cuda_of_tag, dotted, numbers

_INDEX = "https://download.pytorch.org/whl"
_NEW_VENV = "torch-env"

# From which torch release a wheel's version names its variant (+cu102).
_TAGGED_FROM = {"torch": (1, 2), "torchvision": (1, 2), "torchaudio": (1, 10)}
_DEFAULT_TAGGED_FROM = (1, 8, 1)


@dataclass(frozen=True, kw_only=True)
class Recommendation:
    """A build of torch and the command that installs it. The fields are those of `relight doctor --json`."""

    torch: str
    variant: str
    command: str


@dataclass(frozen=True, kw_only=True)
class BuildChoice:
    """The build to install, if there is one. `advice` has the step to take, and then the alternatives."""

    recommend: Recommendation | None = None
    advice: tuple[str, ...] = ()


def recommend(
    environment: Environment, release: Numbers, variant: str, companions: Iterable[str], *, again: bool = False
) -> Recommendation:
    """Return how to install this torch, with the matching release of each of `companions`; `again` if it is there."""
    default = pypi_build(release, "aarch64" if environment.platform == "aarch64" else "linux")
    is_default = default is not None and default.variant == variant
    # Where the system is not known it may be Windows, whose wheels on PyPI have no CUDA.
    from_pypi = is_default and environment.system == "linux"
    may_tag = not from_pypi and (not is_default or release >= _DEFAULT_TAGGED_FROM)
    versions = {"torch": dotted(release), **{package: companion_for(package, release) for package in companions}}
    pins = {
        package: f"{version}+{variant}" if may_tag and release >= _TAGGED_FROM[package] else version
        for package, version in versions.items()
        if version
    }
    arguments = [f"{package}=={version}" for package, version in pins.items()]
    if not from_pypi:
        arguments += _index_options(release, variant, is_tagged="+" in pins["torch"])
    if again or _pip_would_keep_another_variant(environment, pins, variant):
        arguments.append("--force-reinstall")
    return Recommendation(torch=dotted(release), variant=variant, command=pip_install(environment, arguments))


def _index_options(release: Numbers, variant: str, is_tagged: bool) -> list[str]:
    if release >= (1, 11):
        return ["--index-url" if release >= (2, 0) else "--extra-index-url", f"{_INDEX}/{variant}"]
    return ["-f", f"{_INDEX}/torch_stable.html" if is_tagged else f"{_INDEX}/{variant}/torch_stable.html"]


def _pip_would_keep_another_variant(environment: Environment, pins: dict[str, str], variant: str) -> bool:
    """Return whether pip would see nothing to do: to pip, 2.6.0+cpu satisfies torch==2.6.0."""
    torch, cuda = environment.torch, cuda_of_tag(variant)
    if torch and torch.version and dotted(torch.release) == pins["torch"] and torch.variant != variant:
        return True
    return any(
        dotted(numbers(version)) == pins.get(package) and "+" in version and cuda_of_tag(version) != cuda
        for package, version in environment.companions.items()
    )


def pip_install(environment: Environment, arguments: list[str]) -> str:
    """Return the command that runs `pip install` with these arguments where it may write."""
    installer, is_windows = environment.installer, environment.system == "windows"
    python, steps = installer.python, []
    if installer.way == "new-venv":
        steps.append([python, "-m", "venv", _NEW_VENV])
        python = f"{_NEW_VENV}\\Scripts\\python" if is_windows else f"{_NEW_VENV}/bin/python"
    user = ["--user"] if installer.way == "user" else []
    if not (installer.has_pip or steps):
        steps.append([python, "-m", "ensurepip", *user])
    steps.append([python, "-m", "pip", "install", *user, *arguments])
    return " && ".join(subprocess.list2cmdline(step) if is_windows else shlex.join(step) for step in steps)
