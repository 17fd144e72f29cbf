"""Reading this machine: its GPUs and driver, one of its Python environments, and its limits."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from relight.diagnose.doctor.facts import BUILD_TIME_VARIABLES, Environment, Gpu, Installer, Limits
from relight.diagnose.doctor.install import package_version, read_torch, with_compiled_architectures
from relight.diagnose.doctor.interpreter import launch_kernels
from relight.diagnose.doctor.symptoms import symptoms_in
from relight.diagnose.wheels.companions import COMPANIONS
from relight.diagnose.wheels.gpus import capabilities_of
from relight.diagnose.wheels.tables import numbers
from relight.util import cgroup
from relight.util.nvml import Device, NvmlInfo

_VARIABLES = ("CUDA_DEVICE_ORDER", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", *BUILD_TIME_VARIABLES)

_NVML_FAILURES = {
    "no-library": ("no-gpu-visible", "No NVIDIA driver was found: its management library (NVML) does not load."),
    "not-loaded": ("no-gpu-visible", "The NVIDIA driver is installed, but its kernel module is not loaded."),
    "no-permission": ("no-gpu-visible", "The NVIDIA driver refuses this process: {error}."),
    "mismatch": ("driver-mismatch", "The driver's libraries are of another version than its loaded kernel module."),
    "gpu-lost": ("hardware-fault", "The driver has lost contact with a GPU: {error}."),
    "no-answer": ("no-gpu-visible", "The NVIDIA driver hangs: {error}."),
    "other": ("no-gpu-visible", "The NVIDIA driver fails: {error}."),
}


def read_machine(python: str, description: Mapping[str, Any], nvml: NvmlInfo) -> Environment:
    """Return the set-up of the interpreter `python`, from its description of itself and NVML's answer."""
    folders = {name: Path(folder) for name, folder in description["folders"].items() if folder}
    variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    visible = visible_devices(nvml.devices, variables.get("CUDA_VISIBLE_DEVICES"))
    system = {"win32": "windows", "darwin": "macos"}.get(description["platform"], description["platform"])
    glibc = numbers((description["libc"] or "").removeprefix("glibc "))
    torch = folders.get("torch")
    versions = {name: package_version(folders[name]) for name in COMPANIONS if name in folders}
    return Environment(
        is_pasted=False,
        gpus=tuple(map(_gpu, visible)),
        hidden_gpus=tuple(_gpu(device) for device in nvml.devices if device not in visible),
        driver=nvml.driver if numbers(nvml.driver or "") else None,
        driver_cuda=nvml.cuda or (),
        system=system,
        machine={"amd64": "x86_64"}.get(description["machine"], description["machine"]),
        python=tuple(description["python"]),
        glibc=glibc,
        is_musl=system == "linux" and not glibc,
        torch=with_compiled_architectures(read_torch(torch), torch) if torch else None,
        companions={name: version for name, version in versions.items() if version},
        symptoms=_symptoms(nvml, visible),
        variables=variables,
        limits=_limits(),
        installer=_installer(python, description),
    )


def can_launch(environment: Environment) -> bool:
    """Return whether torch is a GPU build, and there is a GPU that it might use."""
    backend = environment.torch.backend if environment.torch else None
    # NVML sees neither AMD's GPUs nor those of older Jetsons.
    has_gpu_unseen = os.path.exists("/dev/kfd" if backend == "rocm" else "/etc/nv_tegra_release")
    return backend in ("cuda", "rocm") and (has_gpu_unseen or (backend == "cuda" and bool(environment.gpus)))


def with_launch(environment: Environment) -> Environment:
    """Return the environment with the outcome of running real kernels in it."""
    launch = launch_kernels(environment.installer.python)
    symptoms = {**environment.symptoms, **symptoms_in(launch.error)} if launch.error else {}
    return replace(environment, launch=launch, symptoms=symptoms)


def visible_devices(devices: tuple[Device, ...], selection: str | None) -> tuple[Device, ...]:
    """Return the devices that CUDA_VISIBLE_DEVICES selects. CUDA stops at the first entry that names none."""
    if selection is None or selection.startswith("MIG-"):
        return devices
    visible: list[Device] = []
    for entry in map(str.strip, selection.split(",")):
        named = [
            device
            for position, device in enumerate(devices)
            if numbers(entry) == (position,) or (entry.startswith("GPU-") and (device.uuid or "").startswith(entry))
        ]
        if len(named) != 1:
            break
        visible += named
    return tuple(dict.fromkeys(visible))


def _gpu(device: Device) -> Gpu:
    name = device.name or f"GPU {device.index}"
    capabilities = (device.capability,) if device.capability else capabilities_of(name)
    return Gpu(name=name, capabilities=capabilities, index=device.index)


def _symptoms(nvml: NvmlInfo, visible: tuple[Device, ...]) -> dict[str, str]:
    if nvml.failure and not (visible and nvml.failure == "other"):
        cause, sentence = _NVML_FAILURES[nvml.failure]
        return {cause: sentence.format(error=nvml.error)}
    if not nvml.devices:
        return {"no-gpu-visible": "The NVIDIA driver works, but gives this process no GPU."}
    if not visible:
        selection = os.environ["CUDA_VISIBLE_DEVICES"]
        return {"no-gpu-visible": f"CUDA_VISIBLE_DEVICES={selection!r} selects none of this machine's GPUs."}
    return {}


def _limits() -> Limits:
    return Limits(
        shm_bytes=(shutil.disk_usage("/dev/shm").total or None) if os.path.isdir("/dev/shm") else None,
        memory_bytes=cgroup.memory().limit_bytes,
        cores=cgroup.allotted_cores(),
        machine_cores=os.cpu_count(),
    )


def _installer(python: str, description: Mapping[str, Any]) -> Installer:
    installer = Installer(python=python, way="pip", has_pip=bool(description["folders"]["pip"]))
    if description["is_writable"] and (description["is_venv"] or not description["is_managed"]):
        return installer
    return replace(installer, way="new-venv" if description["is_venv"] or description["is_managed"] else "user")
