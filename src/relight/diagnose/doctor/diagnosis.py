"""Diagnosing a set-up: from its facts to a verdict and the next steps."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from relight.diagnose.doctor.command import BuildChoice, Recommendation
from relight.diagnose.doctor.extensions import how_to_refit
from relight.diagnose.doctor.facts import Environment, Finding, Gpu, Torch
from relight.diagnose.doctor.findings import findings_of, supports_of
from relight.diagnose.doctor.install import with_tabled_architectures
from relight.diagnose.doctor.libraries import what_failed
from relight.diagnose.doctor.notes import notes_on
from relight.diagnose.doctor.reinstall import matching_companions, same_build
from relight.diagnose.doctor.rocm import rocm_doubts
from relight.diagnose.doctor.select_build import choose_build
from relight.diagnose.wheels.builds import tables_date
from relight.diagnose.wheels.drivers import last_branch, oldest_driver
from relight.diagnose.wheels.kernels import Support
from relight.diagnose.wheels.tables import numbers

_ADD_TO_REPORT = "Add the output of `python -m torch.utils.collect_env` and of `nvidia-smi` to the report."
_RUN_ON_MACHINE = "Run `relight doctor` on that machine: it reads the installed torch, and launches a kernel."


@dataclass(frozen=True)
class Diagnosis:
    """What is wrong with a set-up, and what to do about it."""

    environment: Environment
    findings: tuple[Finding, ...]  # the root cause first
    unexplained: tuple[str, ...]  # the imports that fail in an unknown way
    doubts: tuple[str, ...]  # why a set-up without findings is not called ok
    recommend: Recommendation | None
    advice: tuple[str, ...]
    notes: tuple[str, ...]

    @property
    def verdict(self) -> str:
        if self.findings:
            return self.findings[0].cause
        return "unknown" if self.unexplained or self.doubts else "ok"


def diagnose(environment: Environment) -> Diagnosis:
    """Run the checks, and choose a build if the set-up needs another."""
    environment = with_tabled_architectures(_without_impossible_chips(environment))
    findings = findings_of(environment)
    unexplained = tuple(what_failed(failure) for failure in environment.load_failures if failure.kind is None)
    doubts = () if findings or unexplained else tuple(dict.fromkeys(_doubts(environment)))
    installs = {finding.install for finding in findings}
    has_gpu = environment.gpus or environment.amd_gpus
    choice = BuildChoice()
    if "other-build" in installs or (environment.torch is None and has_gpu and not (findings or unexplained)):
        choice = choose_build(environment)
    elif "same-build" in installs:
        choice = same_build(environment)
    elif "companions" in installs:
        choice = matching_companions(environment)
    steps = (*_how_to_learn_more(environment, doubts), *_in_order(findings, choice, environment.torch or Torch()))
    notes = (*choice.advice[1:], *notes_on(environment, "other-build" in installs))
    return Diagnosis(environment, findings, unexplained, doubts, choice.recommend, tuple(dict.fromkeys(steps)), notes)


def _in_order(findings: tuple[Finding, ...], choice: BuildChoice, torch: Torch) -> Iterator[str]:
    """Yield the steps in the order of the findings, so that a broken driver is mended before anything is installed."""
    install, chosen = choice.advice[:1], choice.recommend
    release, variant = (numbers(chosen.torch), chosen.variant) if chosen else (torch.release, torch.variant)
    for finding in findings:
        if finding.install == "other-build":  # Its own advice is the second best: how to keep this torch.
            yield from install
        yield from finding.advice
        if finding.install == "extension":
            yield how_to_refit(finding.extension, release, variant)
        elif finding.install:
            yield from install
    yield from install


def _without_impossible_chips(environment: Environment) -> Environment:
    """Narrow each GPU whose name was sold with several chips to those that the driver serves."""
    branch = numbers(environment.driver or "")[:1]

    def narrowed(gpu: Gpu) -> Gpu:
        served = tuple(chip for chip in gpu.capabilities if (last := last_branch((chip,))) is None or branch <= (last,))
        return replace(gpu, capabilities=served or gpu.capabilities)

    return replace(environment, gpus=tuple(map(narrowed, environment.gpus)))


def _doubts(environment: Environment) -> Iterator[str]:
    """Yield the reasons why a set-up without findings cannot be called ok."""
    torch = environment.torch
    if environment.launch:
        if environment.launch.error:
            yield "Its files show nothing wrong, but a real kernel failed, with an error that relight does not know."
        return
    if not (torch or environment.gpus or environment.amd_gpus or environment.driver):
        yield "The report names no GPU, driver or torch."
        return
    if torch is None:
        yield "The report shows no installed torch." if environment.is_pasted else "This Python has no torch."
    elif torch.backend == "rocm":
        yield from rocm_doubts(environment, torch)
        return
    elif torch.backend == "xpu":
        yield "This torch is built for Intel's GPUs, which the tables omit."
        return
    elif environment.has_only_amd_gpus:
        yield f"Nothing shows that {torch} is a ROCm build, which AMD's GPUs need."
        return
    elif not torch.architectures:
        yield f"The tables ({tables_date()}) do not say which GPUs {torch} was compiled for."
    elif torch.backend is None:
        yield f"Nothing shows whether {torch} was built with CUDA."
    if not (environment.gpus or environment.amd_gpus):
        yield "The report names no GPU."
    for gpu in environment.gpus:
        if not gpu.capabilities and gpu.name.endswith("..."):
            yield f'The name "{gpu.name}" is cut too short to tell the GPU; `nvidia-smi -L` prints it whole.'
        elif not gpu.capabilities:
            yield f'The GPU "{gpu.name}" is not in the tables ({tables_date()}); it may be newer than they are.'
        elif torch and supports_of(torch, gpu) - {Support.NATIVE}:
            yield f"The {gpu} was sold with several chips, and {torch} has kernels for only some."
    if torch and torch.architectures and not _is_driver_known_to_fit(environment, torch):
        yield "Nothing shows that the driver is new enough."


def _is_driver_known_to_fit(environment: Environment, torch: Torch) -> bool:
    is_compared = environment.driver and oldest_driver(torch.cuda, environment.driver_system)
    return bool(environment.cuda_available or is_compared or environment.driver_cuda >= torch.cuda > ())


def _how_to_learn_more(environment: Environment, doubts: tuple[str, ...]) -> tuple[str, ...]:
    if unknown := [failure for failure in environment.load_failures if failure.kind is None]:
        module = (unknown[0].package or "PACKAGE").replace("-", "_")
        return (
            f'For the whole error, import it alone in that Python: python -X faulthandler -c "import {module}"',
            "`python -m pip check` lists the packages that are missing or do not fit each other.",
        )
    if environment.launch and doubts:
        return ('For the whole traceback, run in that Python: import torch; torch.ones(1, device="cuda") + 1',)
    if not environment.is_pasted:
        elsewhere = "If torch is in another environment, name its Python: relight doctor --python PATH"
        return (elsewhere,) if environment.torch is None else ()
    return (_ADD_TO_REPORT if environment.cuda_available is None else _RUN_ON_MACHINE,) if doubts else ()
