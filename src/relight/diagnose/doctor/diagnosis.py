"""Diagnosing a set-up: from its facts to a verdict and the next steps."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from relight.diagnose.doctor.command import Recommendation, recommend
from relight.diagnose.doctor.facts import Environment, Gpu, Torch
from relight.diagnose.doctor.findings import Finding, findings_of, mismatched_companions, supports_of
from relight.diagnose.doctor.install import with_tabled_architectures
from relight.diagnose.doctor.notes import notes_on
from relight.diagnose.doctor.select_build import BuildChoice, choose_build
from relight.diagnose.wheels.builds import tables_date
from relight.diagnose.wheels.companions import companion_for
from relight.diagnose.wheels.drivers import last_branch, oldest_driver
from relight.diagnose.wheels.kernels import Support
from relight.diagnose.wheels.tables import numbers
from relight.util.format import listed

_ADD_TO_REPORT = "Add the output of `python -m torch.utils.collect_env` and of `nvidia-smi` to the report."
_RUN_ON_MACHINE = "Run `relight doctor` on that machine: it reads the installed torch, and launches a kernel."


@dataclass(frozen=True)
class Diagnosis:
    """What is wrong with a set-up, and what to do about it."""

    environment: Environment
    findings: tuple[Finding, ...]  # the root cause first
    doubts: tuple[str, ...]  # why a set-up without findings is not called ok
    recommend: Recommendation | None
    advice: tuple[str, ...]
    notes: tuple[str, ...]

    @property
    def verdict(self) -> str:
        if self.findings:
            return self.findings[0].cause
        return "unknown" if self.doubts else "ok"


def diagnose(environment: Environment) -> Diagnosis:
    """Run the checks, and choose a build if the set-up needs another."""
    environment = with_tabled_architectures(_without_impossible_chips(environment))
    findings = findings_of(environment)
    doubts = () if findings else tuple(dict.fromkeys(_doubts(environment)))
    needs_other_build = any(finding.needs_other_build for finding in findings)
    choice = BuildChoice()
    if needs_other_build or (environment.torch is None and environment.gpus and not findings):
        choice = choose_build(environment)
    elif any(finding.cause == "library-mismatch" for finding in findings):
        choice = _matching_companions(environment)
    mending = [step for finding in findings for step in finding.advice]
    install, alternatives = choice.advice[:1], choice.advice[1:]
    # A broken driver has to be mended before any install helps.
    steps = (*install, *mending) if not findings or findings[0].needs_other_build else (*mending, *install)
    advice = (*_how_to_learn_more(environment, doubts), *steps)
    notes = (*alternatives, *notes_on(environment, needs_other_build))
    return Diagnosis(environment, findings, doubts, choice.recommend, advice, notes)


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
    if not (torch or environment.gpus or environment.driver):
        yield "The report names no GPU, driver or torch."
        return
    if torch is None:
        yield "The report shows no installed torch." if environment.is_pasted else "This Python has no torch."
    elif torch.backend in ("rocm", "xpu"):
        yield f"This torch is built for {'AMD' if torch.backend == 'rocm' else 'Intel'} GPUs, which the tables omit."
        return
    elif not torch.architectures:
        yield f"The tables ({tables_date()}) do not say which GPUs {torch} was compiled for."
    elif torch.backend is None:
        yield f"Nothing shows whether {torch} was built with CUDA."
    if not environment.gpus:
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
    is_compared = environment.driver and oldest_driver(torch.cuda, environment.system)
    return bool(environment.cuda_available or is_compared or environment.driver_cuda >= torch.cuda > ())


def _how_to_learn_more(environment: Environment, doubts: tuple[str, ...]) -> tuple[str, ...]:
    if environment.launch and doubts:
        return ('For the whole traceback, run in that Python: import torch; torch.ones(1, device="cuda") + 1',)
    if not environment.is_pasted:
        elsewhere = "If torch is in another environment, name its Python: relight doctor --python PATH"
        return (elsewhere,) if environment.torch is None else ()
    return (_ADD_TO_REPORT if environment.cuda_available is None else _RUN_ON_MACHINE,) if doubts else ()


def _matching_companions(environment: Environment) -> BuildChoice:
    """Choose the torchvision and torchaudio that were released with the installed torch."""
    torch = environment.torch or Torch()
    packages = list(mismatched_companions(environment) or environment.companions or ["torchvision"])
    variant = "cpu" if torch.backend == "cpu" else "cu" + "".join(map(str, torch.cuda))
    is_known = all(companion_for(package, torch.release) for package in packages)
    if not (is_known and environment.has_tables and (torch.cuda or torch.backend == "cpu")):
        return BuildChoice(advice=("Install torch, torchvision and torchaudio together, in one pip command.",))
    pinned = recommend(environment, torch.release, variant, packages)
    step = f"Keep {torch}, and install the {listed(packages)} released with it:\n  {pinned.command}"
    return BuildChoice(recommend=pinned, advice=(step,))
