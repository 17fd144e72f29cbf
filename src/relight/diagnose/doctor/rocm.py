"""The checks and the choice of a build for AMD's GPUs."""

from collections.abc import Iterator

from relight.diagnose.doctor.command import BuildChoice, pip_install, recommend
from relight.diagnose.doctor.facts import AmdGpu, Environment, Finding, Torch
from relight.diagnose.wheels.amd import is_in_amd_index, relative_of, target_of, version_of
from relight.diagnose.wheels.builds import Build, builds, tables_date
from relight.diagnose.wheels.tables import dotted, numbers
from relight.util.format import listed

OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"

_AMD_INDEX = "https://stable.repo.amd.com/rocm/whl-next/"
_NAME_THE_GPU = "To have a build chosen, add the output of: rocminfo | grep gfx"


def no_rocm_kernels(environment: Environment) -> Finding | None:
    """Check a ROCm build against the GPUs. One that is served is enough: the other is mostly a CPU's own."""
    torch, symptom = environment.torch or Torch(), environment.symptom("no-kernel-image")
    lacking = [gpu for gpu in environment.amd_gpus if _runs_as(environment, gpu) not in torch.architectures]
    if symptom and not lacking and torch.origin == "guess":  # The error outweighs the guess.
        lacking = list(environment.amd_gpus)
    serves_one = len(lacking) < len(environment.amd_gpus)
    if environment.kernels_ran or not (symptom or (torch.architectures and lacking and not serves_one)):
        return None
    lacks = (f"{torch} has no kernels for the {gpu}." for gpu in lacking if torch.architectures)
    lines, advice = (*lacks, *symptom), tuple(_ways_to_keep_torch(environment, torch, lacking, serves_one))
    certain = bool(symptom) or torch.origin != "guess"
    return Finding("no-kernel-image", lines, certain, advice, install=None if serves_one else "other-build")


def rocm_doubts(environment: Environment, torch: Torch) -> Iterator[str]:
    if not torch.architectures:
        yield f"The tables ({tables_date()}) do not say which of AMD's GPUs {torch} was compiled for."
    if not environment.amd_gpus:
        yield "Nothing shows which AMD GPU there is, if any."
    elif not environment.cuda_available:
        yield "Nothing shows that torch reaches the GPU."


def choose_rocm_build(environment: Environment) -> BuildChoice:
    """Choose the newest official build for one of the GPUs, or else point to AMD's own."""
    targets = list(dict.fromkeys(gpu.target for gpu in environment.amd_gpus))
    if not targets:
        return BuildChoice(advice=(_NAME_THE_GPU,))
    listed_builds = builds("rocm") if environment.platform == "linux" else ()
    having = [build for build in listed_builds if set(targets).intersection(build.architectures)]
    installed = (environment.torch.release, environment.torch.variant) if environment.torch else None
    fitting = [build for build in having if _fits(environment, build)]
    if not fitting or (fitting[-1].release, fitting[-1].variant) == installed:
        return BuildChoice(advice=(_without_official_build(environment, targets, None if fitting else having),))
    build = fitting[-1]
    pinned = recommend(environment, build.release, build.variant, ["torchvision", *environment.companions])
    step = f"Install {build}, the newest official ROCm build in the tables that fits:\n  {pinned.command}"
    newest = f"relight's tables ({tables_date()}) know ROCm builds up to {listed_builds[-1]}."
    return BuildChoice(recommend=pinned, advice=(step, newest))


def _runs_as(environment: Environment, gpu: AmdGpu) -> str:
    override = numbers(environment.variables.get(OVERRIDE, ""))
    return target_of(*override) if len(override) == 3 else gpu.target


def _ways_to_keep_torch(
    environment: Environment, torch: Torch, lacking: list[AmdGpu], serves_one: bool
) -> Iterator[str]:
    if OVERRIDE in environment.variables:
        yield f"Try without {OVERRIDE}: it makes ROCm load the code of another chip, on every GPU."
    if serves_one and lacking:
        yield f"Hide the {listed(lacking)} with HIP_VISIBLE_DEVICES; `rocminfo` lists the GPUs in their order."
    elif serves_one:
        yield "torch has kernels for this GPU, so another package probably lacks them: build that one from source."
        yield "If the CPU has a GPU of its own, hide that one with HIP_VISIBLE_DEVICES."
    elif relative := next(filter(None, (relative_of(gpu.target) for gpu in lacking)), None):
        yield (
            f"To keep {torch}, pass the GPU off as a {relative}: export {OVERRIDE}={version_of(relative)}\n"
            "AMD does not support this, and some GPUs hang with it."
        )


def _fits(environment: Environment, build: Build) -> bool:
    python, glibc = environment.python or build.python_min, environment.glibc or build.glibc_min
    return build.python_min <= python <= build.python_max and glibc >= build.glibc_min


def _without_official_build(environment: Environment, targets: list[str], unfitting: list[Build] | None) -> str:
    lines = [f"relight's tables have no other official ROCm build for {listed(targets)} on this system."]
    if unfitting:
        build = unfitting[-1]
        pythons = f"Python {dotted(build.python_min)} to {dotted(build.python_max)}"
        lines.append(f"With {pythons} and glibc {dotted(build.glibc_min)}, {build} would fit.")
    if extras := ",".join(f"device-{target}" for target in targets if is_in_amd_index(target)):
        arguments = [f"torch[{extras}]", f"torchvision[{extras}]", "--index-url", _AMD_INDEX, "--force-reinstall"]
        lines.append(f"AMD publishes its own, not all of them tested:\n  {pip_install(environment, arguments)}")
    return "\n".join([*lines, f"A torch built from source needs PYTORCH_ROCM_ARCH={targets[0]}."])
