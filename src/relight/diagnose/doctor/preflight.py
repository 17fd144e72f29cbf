"""The quick part of the check, for the start of a run: no child process, and on most machines no call to the driver."""

import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from relight.diagnose.doctor.describe import describe, package_folder
from relight.diagnose.doctor.facts import Environment, Gpu
from relight.diagnose.doctor.findings import findings_of, supports_of
from relight.diagnose.doctor.install import read_torch, with_tabled_architectures
from relight.diagnose.wheels.gpus import capabilities_of

if TYPE_CHECKING:
    from relight.diagnose.doctor.diagnosis import Diagnosis

# Waking a sleeping GPU takes NVML seconds. That is worth waiting for only when something already looks wrong.
_WAIT_S = 0.2
_WAIT_IF_SUSPECT_S = 10


def preflight(proc: Path = Path("/proc")) -> "Diagnosis | None":
    """Return the diagnosis of this interpreter, if the machine has GPUs and its torch can use none of them.

    NVML's library must be loaded already: its version is read from this process's memory map.
    """
    torch_folder = package_folder("torch")
    if torch_folder is None:
        return None
    from_proc = _read_proc(proc, Path(torch_folder))
    if from_proc is not None and _is_sound(from_proc):
        return None
    # Imported only now, so that a healthy start does not pay for them.
    from relight.diagnose.doctor.diagnosis import diagnose
    from relight.diagnose.doctor.machine import read_machine
    from relight.util.nvml import read_nvml

    nvml = read_nvml(_WAIT_S if from_proc is None else _WAIT_IF_SUSPECT_S)
    if not nvml.devices and nvml.failure != "mismatch":
        return None
    diagnosis = diagnose(read_machine(sys.executable, describe(), nvml))
    return diagnosis if _has_no_usable_gpu(diagnosis) else None


def _read_proc(proc: Path, torch_folder: Path) -> Environment | None:
    """Return the set-up as the kernel module's own files tell it, or None if they leave something out."""
    try:
        module = re.search(r"\s(\d{3,}\.[\d.]+)\s", (proc / "driver/nvidia/version").read_text())
        library = re.search(r"libnvidia-ml\.so\.(\d{3,}\.[\d.]+)", (proc / "self/maps").read_text(errors="replace"))
        cards = "".join(path.read_text() for path in proc.glob("driver/nvidia/gpus/*/information"))
    except OSError:
        return None
    gpus = tuple(Gpu(name=name, capabilities=capabilities_of(name)) for name in re.findall(r"Model:\s*(.*)", cards))
    if not (module and gpus and all(gpu.capabilities for gpu in gpus)):
        return None
    symptoms = {"driver-mismatch": ""} if library and library[1] != module[1] else {}
    found = Environment(is_pasted=False, gpus=gpus, driver=module[1], torch=read_torch(torch_folder), symptoms=symptoms)
    found = with_tabled_architectures(found)
    return found if found.torch and (found.torch.architectures or found.torch.backend == "cpu") else None


def _is_sound(environment: Environment) -> bool:
    causes = {finding.cause for finding in findings_of(environment)}
    return not causes or (causes == {"no-kernel-image"} and _serves_a_gpu(environment))


def _has_no_usable_gpu(diagnosis: "Diagnosis") -> bool:
    environment = diagnosis.environment
    if diagnosis.verdict == "no-kernel-image":
        return diagnosis.findings[0].certain and not _serves_a_gpu(environment)
    if diagnosis.verdict == "driver-mismatch":
        return bool(environment.torch and environment.torch.backend == "cuda")
    # With every GPU hidden, the run is meant for the CPU.
    return diagnosis.verdict in ("driver-too-old", "cpu-only-build") and bool(environment.gpus)


def _serves_a_gpu(environment: Environment) -> bool:
    """Return whether torch has code for any GPU. An old card that only drives the display does no harm."""
    gpus = (*environment.gpus, *(environment.hidden_gpus if environment.may_number_gpus_otherwise else ()))
    return any(any(supports_of(environment.torch, gpu)) for gpu in gpus if environment.torch)
