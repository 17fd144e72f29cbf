"""The installs that keep the release of torch: that torch once more, or the companions that belong to it."""

from relight.diagnose.doctor.command import BuildChoice, recommend
from relight.diagnose.doctor.facts import Environment, Torch
from relight.diagnose.doctor.libraries import mismatched_companions
from relight.diagnose.wheels.builds import pypi_build
from relight.diagnose.wheels.companions import COMPANIONS, companion_for
from relight.diagnose.wheels.tables import numbers
from relight.util.format import listed


def same_build(environment: Environment) -> BuildChoice:
    """Choose the installed torch once more, which brings back its files and the libraries that it pins."""
    torch = environment.torch or Torch()
    variant = _official_variant(environment, torch)
    if torch.from_conda:
        return BuildChoice(advice=("Reinstall torch: conda install --force-reinstall pytorch",))
    if variant is None:
        return BuildChoice(advice=("Reinstall torch from where it came, with pip's --force-reinstall.",))
    pinned = recommend(environment, torch.release, variant, environment.companions, again=True)
    return BuildChoice(recommend=pinned, advice=(f"Reinstall {torch} with its libraries:\n  {pinned.command}",))


def matching_companions(environment: Environment) -> BuildChoice:
    """Choose the torchvision and torchaudio that were released with the installed torch."""
    torch = environment.torch or Torch()
    failed = {each.package: "" for each in environment.load_failures if each.package and each.package in COMPANIONS}
    packages = list(mismatched_companions(environment) | failed or environment.companions or ["torchvision"])
    wanted = {package: numbers(companion_for(package, torch.release) or "") for package in packages}
    variant = _official_variant(environment, torch)
    if variant is None or not all(wanted.values()):
        return BuildChoice(advice=("Install torch, torchvision and torchaudio together, in one pip command.",))
    # pip would keep a companion that has the right version and still does not load.
    again = any(numbers(environment.companions.get(package, "")) in ((), wanted[package]) for package in packages)
    pinned = recommend(environment, torch.release, variant, packages, again=again)
    step = f"Keep {torch}, and install the {listed(packages)} released with it:\n  {pinned.command}"
    return BuildChoice(recommend=pinned, advice=(step,))


def _official_variant(environment: Environment, torch: Torch) -> str | None:
    """Return the variant under which pip finds the installed torch, if that is an official release."""
    platform = environment.platform
    if platform is None or environment.host == "jetson" or not torch.is_prebuilt or "dev" in (torch.version or ""):
        return None
    default = pypi_build(torch.release, platform) if torch.backend is None else None
    return default.variant if default else torch.variant
