"""The terminal view of a diagnosis: the verdict, the facts that it rests on, and what to do next."""

from collections import Counter
from collections.abc import Iterable

from relight.diagnose.doctor.diagnosis import Diagnosis
from relight.diagnose.doctor.facts import AmdGpu, Environment, Finding, Gpu, Torch
from relight.diagnose.wheels.tables import dotted
from relight.incidents.causes.catalogue import CAUSES
from relight.util.format import counted, format_bytes

_ORIGINS = {
    "binary": "read from its libraries",
    "report": "from the report",
    "range": "from the report",
    "table": "from the table of official builds",
    "guess": "a guess, from the nearest official build",
}
_BACKENDS = {"cpu": "for the CPU only", "rocm": "for ROCm", "xpu": "for Intel GPUs"}
_SYSTEMS = {"linux": "Linux", "windows": "Windows", "macos": "macOS"}
_HOSTS = {"wsl": "WSL 2", "wsl1": "WSL 1", "jetson": "Jetson"}


def diagnosis_text(diagnosis: Diagnosis) -> str:
    facts = [f"{label:<9}{value}" for label, value in _facts(diagnosis.environment) if value]
    paragraphs = [
        *map(_finding_text, diagnosis.findings),
        _block("relight: an import fails, for a reason that relight does not know", diagnosis.unexplained),
        "" if diagnosis.findings or diagnosis.unexplained else _without_findings(diagnosis),
        _block("Found:", facts),
        _next_steps(diagnosis.advice),
        _block("Also:", diagnosis.notes),
    ]
    return "\n\n".join(filter(None, paragraphs))


def warning_text(diagnosis: Diagnosis) -> str:
    """Return the short form, for the start of a run."""
    root = diagnosis.findings[0]
    lines = [*root.lines, "The run starts anyway, but torch cannot use the GPU."]
    steps = [*diagnosis.advice[:1], "For the whole check: relight doctor"]
    return f"{_block(f'relight: warning: {_title(root)}', lines)}\n{_next_steps(steps)}"


def _title(finding: Finding) -> str:
    return f"{'' if finding.certain else 'probably '}{finding.title or CAUSES[finding.cause].title}"


def _finding_text(finding: Finding) -> str:
    return _block(f"relight: {_title(finding)}", finding.lines)


def _without_findings(diagnosis: Diagnosis) -> str:
    environment = diagnosis.environment
    if diagnosis.doubts:
        return _block("relight: cannot tell whether torch can use the GPU", diagnosis.doubts)
    if environment.kernels_ran:
        return _block("relight: ok", ["torch ran real kernels on every visible GPU."])
    probably = "probably " if environment.torch and environment.torch.origin == "guess" else ""
    return _block(f"relight: {probably}ok", ["By this report, torch fits the GPU and the driver. No kernel was run."])


def _block(heading: str, items: Iterable[str]) -> str:
    lines = [line for item in items for line in item.split("\n")]
    return "\n  ".join([heading, *lines]) if lines else ""


def _next_steps(advice: Iterable[str]) -> str:
    return _block("Next:", [f"{number}. " + step.replace("\n", "\n   ") for number, step in enumerate(advice, 1)])


def _facts(environment: Environment) -> list[tuple[str, str]]:
    torch, launch, limits = environment.torch or Torch(), environment.launch, environment.limits
    python = "" if environment.is_pasted else environment.installer.python
    beside = {**environment.companions, **{each.name: each.version for each in environment.extensions}}
    return [
        *(("GPU", gpu) for gpu in _counted_gpus((*environment.gpus, *environment.amd_gpus))),
        *(("Hidden", f"{gpu}, by CUDA_VISIBLE_DEVICES") for gpu in _counted_gpus(environment.hidden_gpus)),
        ("Driver", _joined(environment.driver, _labelled("for CUDA up to", dotted(environment.driver_cuda)))),
        ("torch", _joined(torch.version, _labelled("built", _BACKENDS.get(torch.backend or "") or _with_cuda(torch)))),
        ("Kernels", _kernels(torch)),
        ("Beside", _joined(*(f"{package} {version}" for package, version in beside.items()))),
        ("Python", _joined(dotted(environment.python), python)),
        (
            "System",
            _joined(
                _SYSTEMS.get(environment.system or "", environment.system),
                _HOSTS.get(environment.host or ""),
                environment.machine,
                _labelled("glibc", dotted(environment.glibc)),
            ),
        ),
        (
            "Limits",
            _joined(
                counted(limits.cores, "core") if limits.cores else "",
                _labelled("memory", _size(limits.memory_bytes)),
                _labelled("/dev/shm", _size(limits.shm_bytes)),
            ),
        ),
        ("Launch", "" if launch is None else _labelled("failed:", launch.error) or "passed"),
    ]


def _counted_gpus(gpus: Iterable[Gpu | AmdGpu]) -> list[str]:
    return [gpu if count == 1 else f"{count} x {gpu}" for gpu, count in Counter(map(str, gpus)).items()]


def _with_cuda(torch: Torch) -> str:
    return _labelled("with CUDA", dotted(torch.cuda))


def _kernels(torch: Torch) -> str:
    if torch.origin is None:
        return ""
    names = torch.architectures
    listed = f"{names[0]} to {names[-1]}" if torch.origin == "range" else " ".join(names)
    return f"{listed} ({_ORIGINS[torch.origin]})"


def _size(size_bytes: int | None) -> str:
    return "" if size_bytes is None else format_bytes(size_bytes)


def _labelled(label: str, value: str | None) -> str:
    return f"{label} {value}" if value else ""


def _joined(*parts: str | None) -> str:
    return ", ".join(filter(None, parts))
