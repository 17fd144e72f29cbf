"""The checks: each looks at a set-up for one cause."""

from dataclasses import dataclass

from relight.diagnose.doctor.facts import Environment, Gpu, Torch
from relight.diagnose.doctor.symptoms import NO_FABRIC_MANAGER
from relight.diagnose.wheels.companions import made_for_another_torch
from relight.diagnose.wheels.drivers import last_branch, oldest_driver, toolkit_driver
from relight.diagnose.wheels.kernels import Support, capability_of, support
from relight.diagnose.wheels.tables import cuda_of_tag, dotted, numbers


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a set-up, with the sentences that say why."""

    cause: str
    lines: tuple[str, ...]
    certain: bool = True
    advice: tuple[str, ...] = ()
    needs_other_build: bool = False


def findings_of(environment: Environment) -> tuple[Finding, ...]:
    """Return all that is wrong, the root cause first."""
    of_build = [_driver_too_old(environment), _no_kernel_image(environment)]
    if _kernels_come_first(environment):
        of_build.reverse()
    of_driver = [_driver_mismatch(environment), _hardware_fault(environment)]
    found = [*of_driver, _cpu_only_build(environment), *of_build]
    # Most of those also make torch say that it has no GPU.
    if not any(found) or not (environment.is_pasted or environment.gpus or any(of_driver)):
        found.append(_no_gpu_visible(environment))
    return tuple(filter(None, [*found, _library_mismatch(environment)]))


def supports_of(torch: Torch, gpu: Gpu) -> set[Support]:
    """Return what torch offers each chip that the GPU may be. Empty if either is unknown."""
    if not torch.architectures:
        return set()
    return {support(torch.architectures, capability, torch.cuda) for capability in gpu.capabilities}


def _kernels_come_first(environment: Environment) -> bool:
    """Return whether missing kernels outrank an old driver as the root cause."""
    if {"no-kernel-image", "driver-too-old"} & environment.symptoms.keys():
        return "no-kernel-image" in environment.symptoms
    return not _can_get_needed_driver(environment)


def _needed_driver(environment: Environment) -> str | None:
    return oldest_driver(environment.torch.cuda, environment.system) if environment.torch else None


def _can_get_needed_driver(environment: Environment) -> bool:
    last = last_branch(environment.capabilities)
    return last is None or numbers(_needed_driver(environment) or "")[:1] <= (last,)


def _symptom(environment: Environment, cause: str) -> tuple[str, ...]:
    """Return the sentence that shows this cause, if there is one."""
    return (environment.symptoms[cause],) if cause in environment.symptoms else ()


def _driver_mismatch(environment: Environment) -> Finding | None:
    if not (symptom := _symptom(environment, "driver-mismatch")):
        return None
    if NO_FABRIC_MANAGER in symptom[0]:
        guess = "On a machine with NVSwitch, nvidia-fabricmanager is probably stopped or not of the driver's version."
        step = "Have it started, in the driver's version: `systemctl status nvidia-fabricmanager` shows why it is not."
        return Finding("driver-mismatch", (*symptom, guess), certain=False, advice=(step,))
    advice = (
        "The driver was probably updated while it was loaded: have the machine rebooted. No torch build helps.",
        "In a container, take any cuda/compat folder off LD_LIBRARY_PATH, so that the host's libcuda is used.",
    )
    return Finding("driver-mismatch", symptom, advice=advice)


def _hardware_fault(environment: Environment) -> Finding | None:
    symptom = _symptom(environment, "hardware-fault")
    advice = ("Use another machine, and tell whoever looks after this one: `dmesg | grep Xid` has the details.",)
    return Finding("hardware-fault", symptom, advice=advice) if symptom else None


def _cpu_only_build(environment: Environment) -> Finding | None:
    torch, lines = environment.torch, _symptom(environment, "cpu-only-build")
    if torch and torch.backend == "cpu":
        lines = (f"{torch} is a CPU-only build: no driver or CUDA toolkit lets it use an NVIDIA GPU.",)
    if not lines:
        return None
    if environment.system == "macos":
        advice = ('There is no CUDA on macOS. On Apple silicon, use the device "mps".',)
        return Finding("cpu-only-build", lines, advice=advice)
    if environment.system == "windows":
        lines += ("On Windows, a plain `pip install torch` installs this kind.",)
    has_gpu = environment.is_pasted or bool(environment.gpus)
    return Finding("cpu-only-build", lines, needs_other_build=has_gpu)


def _driver_too_old(environment: Environment) -> Finding | None:
    torch, needed, has = environment.torch or Torch(), _needed_driver(environment), environment.driver
    lines = _symptom(environment, "driver-too-old")
    if environment.kernels_ran or (environment.cuda_available and not lines):
        return None
    if has and needed and numbers(has) < numbers(needed) and (lines or not _is_forward_compatible(environment, torch)):
        lines = (f"{torch} was built with CUDA {dotted(torch.cuda)}, which needs driver {needed}; this one is {has}.",)
    elif environment.driver_cuda and (lines or environment.driver_cuda[:1] < torch.cuda[:1]):
        built = f"CUDA {dotted(torch.cuda)}" if torch.cuda else "a newer one"
        lines += (f"The driver goes up to CUDA {dotted(environment.driver_cuda)}; {torch} was built with {built}.",)
    if not lines:
        return None
    wanted = f" to {needed} or newer" if needed and numbers(has or "") < numbers(needed) else ""
    advice = (f"To keep this torch, have the driver updated{wanted} (that takes root).",)
    can_keep = _can_get_needed_driver(environment) and not _no_kernel_image(environment)
    return Finding("driver-too-old", lines, advice=advice if can_keep else (), needs_other_build=True)


def _is_forward_compatible(environment: Environment, torch: Torch) -> bool:
    """Return whether NVIDIA's compat package seems to put a newer CUDA library on an old driver."""
    library_needs = numbers(oldest_driver(environment.driver_cuda, environment.system) or "")
    is_library_newer = library_needs > numbers(environment.driver or "")
    fits = environment.driver_cuda[:1] >= torch.cuda[:1] >= (11,)
    return is_library_newer and fits and environment.cuda_available is None


def _no_kernel_image(environment: Environment) -> Finding | None:
    torch, symptom = environment.torch or Torch(), _symptom(environment, "no-kernel-image")
    if environment.kernels_ran:
        return None
    supports = {gpu: supports_of(torch, gpu) for gpu in environment.gpus}
    lacking = [gpu for gpu, found in supports.items() if found and Support.NATIVE not in found]
    served = [gpu for gpu, found in supports.items() if found == {Support.NATIVE}]
    if not lacking:
        if symptom and served and len(served) == len(supports) and torch.origin != "guess" and environment.is_pasted:
            return _other_package_lacks_kernels(torch, served[0], symptom)
        return Finding("no-kernel-image", symptom, needs_other_build=True) if symptom else None
    lines = tuple(dict.fromkeys(_why_no_kernels(environment, torch, gpu) for gpu in lacking))
    if environment.cuda_available:
        lines += ("torch.cuda.is_available() is true all the same, because it only asks the driver.",)
    is_sure = torch.origin != "guess" and any(supports[gpu] == {Support.NONE} for gpu in lacking)
    certain = bool(symptom) or is_sure
    return Finding("no-kernel-image", lines, certain=certain, advice=_use_only(served), needs_other_build=True)


def _why_no_kernels(environment: Environment, torch: Torch, gpu: Gpu) -> str:
    lacks = f"{str(torch).capitalize() if not torch.version else torch} has no kernels for the {gpu}"
    if Support.PTX in supports_of(torch, gpu):
        needed = toolkit_driver(torch.cuda, environment.system)
        if needed and environment.driver and numbers(environment.driver) < numbers(needed):
            return f"{lacks}, only PTX, which takes driver {needed} to compile."
        return f"{lacks}, only PTX: that compiles for minutes, and its cuBLAS and cuDNN often fail even then."
    targets = sorted(map(capability_of, torch.architectures))
    if max(gpu.capabilities) < targets[0]:
        return f"{lacks}: its oldest are for {dotted(targets[0])}."
    if min(gpu.capabilities) > targets[-1]:
        return f"{lacks}: its newest are for {dotted(targets[-1])}."
    return f"{lacks}."


def _use_only(served: list[Gpu]) -> tuple[str, ...]:
    indices = ",".join(str(gpu.index) for gpu in served if gpu.index is not None)
    selection = f"CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES={indices}"
    return (f"To keep this torch, use only the GPUs that it has kernels for: {selection}",) if indices else ()


def _other_package_lacks_kernels(torch: Torch, gpu: Gpu, symptom: tuple[str, ...]) -> Finding:
    guess = f"But {torch} has kernels for the {gpu}, so they are probably missing from another package."
    advice = (
        "Run with CUDA_LAUNCH_BLOCKING=1: the traceback then ends in the package whose kernel is missing.",
        f"Build that package again from source, with TORCH_CUDA_ARCH_LIST={dotted(gpu.capabilities[-1])}.",
        "Check that the script runs in the same Python as this report came from.",
    )
    return Finding("no-kernel-image", (*symptom, guess), advice=advice)


def _no_gpu_visible(environment: Environment) -> Finding | None:
    backend, lines = (environment.torch or Torch()).backend, _symptom(environment, "no-gpu-visible")
    if environment.cuda_available is False:
        lines += ("torch.cuda.is_available() is false.",)
    if not lines or backend == "xpu" or (backend == "rocm" and not environment.is_pasted):
        return None
    if environment.hidden_gpus and not environment.gpus:
        advice = ["Unset CUDA_VISIBLE_DEVICES, or set it to the index of a GPU, counting from 0."]
    elif environment.gpus:
        lines += ("The driver lists a GPU, but torch cannot reach it.",)
        advice = [
            "Check that CUDA_VISIBLE_DEVICES is unset or names a GPU, and that LD_LIBRARY_PATH has no stubs folder.",
            '`python -c "import torch; torch.cuda.init()"` prints the reason. After a suspend or an update, reboot.',
        ]
    else:
        advice = [
            "On a cluster, ask for a GPU (srun --gpus=1); in Docker, pass --gpus all; in Colab, pick a GPU runtime.",
            f"If {'rocm-smi' if backend == 'rocm' else 'nvidia-smi'} fails on a machine that has a GPU, "
            "have the driver installed or loaded (that takes root).",
        ]
    return Finding("no-gpu-visible", lines, advice=tuple(advice))


def mismatched_companions(environment: Environment) -> dict[str, str]:
    """Return, for each of torchvision and torchaudio that does not fit torch, a sentence that says why."""
    torch, reasons = environment.torch, {}
    if not (torch and torch.is_prebuilt):
        return {}
    for package, version in environment.companions.items():
        series, cuda = made_for_another_torch(package, numbers(version), torch.release), cuda_of_tag(version)
        if series and "dev" not in f"{version}{torch.version}":
            reasons[package] = f"{package} {version} belongs to torch {dotted(series)}, not to {torch}."
        elif cuda and torch.cuda and cuda[0] != torch.cuda[0]:
            reasons[package] = f"{package} {version} was built with CUDA {cuda[0]}, and {torch} with {torch.cuda[0]}."
    return reasons


def _library_mismatch(environment: Environment) -> Finding | None:
    lines = (*mismatched_companions(environment).values(), *_symptom(environment, "library-mismatch"))
    return Finding("library-mismatch", lines) if lines else None
