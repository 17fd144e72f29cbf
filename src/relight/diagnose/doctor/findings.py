"""The checks: each looks at a set-up for one cause."""

from relight.diagnose.doctor.facts import Environment, Finding, Gpu, Torch
from relight.diagnose.doctor.hosts import with_advice_for_host
from relight.diagnose.doctor.libraries import extension_findings, torch_load_findings
from relight.diagnose.doctor.rocm import no_rocm_kernels
from relight.diagnose.doctor.symptoms import FABRIC_MANAGER_STOPPED
from relight.diagnose.wheels.drivers import last_branch, oldest_driver, toolkit_driver
from relight.diagnose.wheels.kernels import Support, capability_of, support
from relight.diagnose.wheels.tables import dotted, numbers
from relight.util.format import listed


def findings_of(environment: Environment) -> tuple[Finding, ...]:
    """Return all that is wrong, the root cause first."""
    of_driver = [_driver_mismatch(environment), _hardware_fault(environment)]
    found = [*of_driver, *torch_load_findings(environment), _cpu_only_build(environment), *_of_build(environment)]
    # Most of those also make torch say that it has no GPU.
    has_no_gpu = not (environment.is_pasted or environment.gpus or environment.amd_gpus or any(of_driver))
    if not any(found) or has_no_gpu:
        found.append(_no_gpu_visible(environment))
    found += extension_findings(environment)
    return tuple(with_advice_for_host(environment, finding) for finding in found if finding)


def supports_of(torch: Torch, gpu: Gpu) -> set[Support]:
    """Return what torch offers each chip that the GPU may be. Empty if either is unknown."""
    if not torch.architectures or torch.backend == "rocm":
        return set()
    return {support(torch.architectures, capability, torch.cuda) for capability in gpu.capabilities}


def _of_build(environment: Environment) -> list[Finding | None]:
    """Check a GPU build against the GPUs and the driver."""
    if finding := _build_for_other_maker(environment):
        return [finding]
    if environment.has_only_amd_gpus or (environment.torch and environment.torch.backend == "rocm"):
        return [no_rocm_kernels(environment)]
    found = [_driver_too_old(environment), _no_kernel_image(environment)]
    return found[::-1] if _kernels_come_first(environment) else found


def _build_for_other_maker(environment: Environment) -> Finding | None:
    torch = environment.torch or Torch()
    if environment.cuda_available or environment.kernels_ran:
        return None
    if torch.backend == "cuda" and environment.has_only_amd_gpus:
        line = f"{torch} is built for NVIDIA's GPUs, and the {environment.amd_gpus[0]} needs a ROCm build."
    elif torch.backend == "rocm" and environment.driver and not environment.amd_gpus:
        line = f"{torch} is built for AMD's GPUs, and this machine has NVIDIA's driver: it needs a CUDA build."
    else:
        return None
    return Finding("no-gpu-visible", (line,), install="other-build", title="torch is built for another maker's GPUs")


def _kernels_come_first(environment: Environment) -> bool:
    """Return whether missing kernels outrank an old driver as the root cause."""
    if {"no-kernel-image", "driver-too-old"} & environment.symptoms.keys():
        return "no-kernel-image" in environment.symptoms
    return not _can_get_needed_driver(environment)


def _needed_driver(environment: Environment) -> str | None:
    return oldest_driver(environment.torch.cuda, environment.driver_system) if environment.torch else None


def _can_get_needed_driver(environment: Environment) -> bool:
    last = last_branch(environment.capabilities)
    return last is None or numbers(_needed_driver(environment) or "")[:1] <= (last,)


def _driver_mismatch(environment: Environment) -> Finding | None:
    if not (symptom := environment.symptom("driver-mismatch")):
        return None
    if symptom == environment.symptom(FABRIC_MANAGER_STOPPED):
        guess = "On a machine with NVSwitch, nvidia-fabricmanager is probably stopped or not of the driver's version."
        step = "Have it started, in the driver's version: `systemctl status nvidia-fabricmanager` shows why it is not."
        return Finding("driver-mismatch", (*symptom, guess), certain=False, advice=(step,))
    advice = (
        "The driver was probably updated while it was loaded: have the machine rebooted. No torch build helps.",
        "In a container, take any cuda/compat folder off LD_LIBRARY_PATH, so that the host's libcuda is used.",
    )
    return Finding("driver-mismatch", symptom, advice=advice)


def _hardware_fault(environment: Environment) -> Finding | None:
    symptom = environment.symptom("hardware-fault")
    advice = ("Use another machine, and tell whoever looks after this one: `dmesg | grep Xid` has the details.",)
    return Finding("hardware-fault", symptom, advice=advice) if symptom else None


def _cpu_only_build(environment: Environment) -> Finding | None:
    torch, lines = environment.torch, environment.symptom("cpu-only-build")
    if torch and torch.backend == "cpu":
        lines = (f"{torch} is a CPU-only build: no driver or CUDA toolkit lets it use an NVIDIA GPU.",)
    if not lines:
        return None
    if torch and torch.backend in ("cuda", "rocm"):
        return _two_torches(environment, torch, lines)
    if environment.other_torch:
        lines += (f"pip lists torch {environment.other_torch}, which is hidden by this one or is in another Python.",)
    if environment.system == "macos":
        advice = ('There is no CUDA on macOS. On Apple silicon, use the device "mps".',)
        return Finding("cpu-only-build", lines, advice=advice)
    if environment.system == "windows":
        lines += ("On Windows, a plain `pip install torch` installs this kind.",)
    if environment.platform == "aarch64":
        lines += ("On aarch64, a plain `pip install torch` installed this kind before 2.11.",)
    has_gpu = environment.is_pasted or environment.gpus or environment.amd_gpus or environment.host == "jetson"
    return Finding("cpu-only-build", lines, install="other-build" if has_gpu else None)


def _two_torches(environment: Environment, torch: Torch, symptom: tuple[str, ...]) -> Finding:
    """Explain the error of a CPU build where the installed torch is a GPU build."""
    if not environment.is_pasted:
        line = f"But {torch} is a GPU build, so a CPU build's files have been installed over it."
        return Finding("library-mismatch", (*symptom, line), install="same-build")
    line = f"But {torch} is a GPU build, so the error comes from a second torch."
    step = "Print sys.executable and torch.__file__ in the script, and run it with the Python that has the GPU build."
    return Finding("cpu-only-build", (*symptom, line), advice=(step,))


def _driver_too_old(environment: Environment) -> Finding | None:
    torch, needed, has = environment.torch or Torch(), _needed_driver(environment), environment.driver
    lines = environment.symptom("driver-too-old")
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
    return Finding("driver-too-old", lines, advice=advice if can_keep else (), install="other-build")


def _is_forward_compatible(environment: Environment, torch: Torch) -> bool:
    """Return whether NVIDIA's compat package seems to put a newer CUDA library on an old driver."""
    library_needs = numbers(oldest_driver(environment.driver_cuda, environment.driver_system) or "")
    is_library_newer = library_needs > numbers(environment.driver or "")
    fits = environment.driver_cuda[:1] >= torch.cuda[:1] >= (11,)
    return is_library_newer and fits and environment.cuda_available is None


def _no_kernel_image(environment: Environment) -> Finding | None:
    torch, symptom = environment.torch or Torch(), environment.symptom("no-kernel-image")
    if environment.kernels_ran:
        return None
    supports = {gpu: supports_of(torch, gpu) for gpu in environment.gpus}
    lacking = [gpu for gpu, found in supports.items() if found and Support.NATIVE not in found]
    served = [gpu for gpu, found in supports.items() if found == {Support.NATIVE}]
    if not lacking:
        if symptom and served and len(served) == len(supports) and torch.origin != "guess" and environment.is_pasted:
            return _other_package_lacks_kernels(environment, torch, served[0])
        return Finding("no-kernel-image", symptom, install="other-build") if symptom else None
    lines = tuple(dict.fromkeys(_why_no_kernels(environment, torch, gpu) for gpu in lacking))
    if environment.cuda_available:
        lines += ("torch.cuda.is_available() is true all the same, because it only asks the driver.",)
    is_sure = torch.origin != "guess" and any(supports[gpu] == {Support.NONE} for gpu in lacking)
    certain = bool(symptom) or is_sure
    return Finding("no-kernel-image", lines, certain=certain, advice=_use_only(served), install="other-build")


def _why_no_kernels(environment: Environment, torch: Torch, gpu: Gpu) -> str:
    lacks = f"{str(torch).capitalize() if not torch.version else torch} has no kernels for the {gpu}"
    if Support.PTX in supports_of(torch, gpu):
        needed = toolkit_driver(torch.cuda, environment.driver_system)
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


def _other_package_lacks_kernels(environment: Environment, torch: Torch, gpu: Gpu) -> Finding:
    lines = [f"But {torch} has kernels for the {gpu}, so they are probably missing from another package."]
    advice = [f"Build that package again from source, with TORCH_CUDA_ARCH_LIST={dotted(gpu.capabilities[-1])}."]
    if environment.package_without_kernels:
        lines.append(f"The error comes from {environment.package_without_kernels}.")
    else:
        if environment.extensions:
            lines.append(f"The report lists {listed([extension.name for extension in environment.extensions])}.")
        advice.insert(0, "Run with CUDA_LAUNCH_BLOCKING=1: the traceback then ends in the package that lacks them.")
        advice.append("Check that the script runs in the same Python as this report came from.")
    return Finding("no-kernel-image", (*environment.symptom("no-kernel-image"), *lines), advice=tuple(advice))


def _no_gpu_visible(environment: Environment) -> Finding | None:
    backend, lines = (environment.torch or Torch()).backend, environment.symptom("no-gpu-visible")
    if environment.cuda_available is False:
        lines += ("torch.cuda.is_available() is false.",)
    if not lines or backend == "xpu":
        return None
    if backend == "rocm" or environment.has_only_amd_gpus:
        advice = [
            "Join the groups that may open /dev/kfd (sudo usermod -aG render,video $USER), and log in again.",
            "In Docker, pass --device /dev/kfd --device /dev/dri. Check HIP_VISIBLE_DEVICES and ROCR_VISIBLE_DEVICES.",
            "If `rocminfo` lists no GPU, have the amdgpu driver installed or loaded (that takes root).",
        ]
    elif environment.hidden_gpus and not environment.gpus:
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
            "If nvidia-smi fails on a machine that has a GPU, have the driver installed or loaded (that takes root).",
        ]
    return Finding("no-gpu-visible", lines, advice=tuple(advice))
