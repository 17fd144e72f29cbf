"""Reading this machine: its GPUs and driver, one of its Python environments, and its limits."""

import os
import platform
import re
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from relight.diagnose.doctor.facts import BUILD_TIME_VARIABLES, AmdGpu, Environment, Gpu, Installer, Limits
from relight.diagnose.doctor.hosts import host_in
from relight.diagnose.doctor.install import package_version, read_torch, with_compiled_architectures
from relight.diagnose.doctor.rocm import OVERRIDE
from relight.diagnose.wheels.amd import target_of
from relight.diagnose.wheels.companions import COMPANIONS
from relight.diagnose.wheels.gpus import capabilities_of
from relight.diagnose.wheels.tables import numbers
from relight.util import cgroup
from relight.util.nvml import Device, NvmlInfo

_VARIABLES = ("CUDA_DEVICE_ORDER", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", OVERRIDE, *BUILD_TIME_VARIABLES)
_KFD = Path("/dev/kfd")
_KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")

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
    folder = folders.get("torch")
    torch = with_compiled_architectures(read_torch(folder), folder) if folder else None
    is_rocm = torch is not None and torch.backend == "rocm"
    versions = {name: package_version(folders[name]) for name in COMPANIONS if name in folders}
    return Environment(
        is_pasted=False,
        gpus=tuple(map(_gpu, visible)),
        hidden_gpus=tuple(_gpu(device) for device in nvml.devices if device not in visible),
        # Beside an NVIDIA driver, AMD's GPU is most often the CPU's own, which is not meant to be used.
        amd_gpus=_amd_gpus() if is_rocm or nvml.failure == "no-library" else (),
        driver=nvml.driver if numbers(nvml.driver or "") else None,
        driver_cuda=nvml.cuda or (),
        system=system,
        machine={"amd64": "x86_64"}.get(description["machine"], description["machine"]),
        host="jetson" if os.path.exists("/etc/nv_tegra_release") else host_in(platform.release()),
        python=tuple(description["python"]),
        glibc=glibc,
        is_musl=system == "linux" and not glibc,
        torch=torch,
        companions={name: version for name, version in versions.items() if version},
        symptoms=_amd_symptoms() if is_rocm else _symptoms(nvml, visible),
        variables=variables,
        limits=_limits(),
        installer=_installer(python, description),
    )


def can_launch(environment: Environment) -> bool:
    """Return whether torch is a GPU build, and there is a GPU that it might use."""
    backend = environment.torch.backend if environment.torch else None
    if backend == "rocm":  # On WSL and Windows, only a launch shows whether there is a GPU.
        return _KFD.exists() or environment.driver_system == "windows"
    return backend == "cuda" and (bool(environment.gpus) or environment.host == "jetson")  # NVML misses old Jetsons.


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


def _amd_gpus() -> tuple[AmdGpu, ...]:
    """Return the GPUs of the amdgpu driver, which writes gfx90a as 90010 and a CPU as 0."""
    gpus = []
    for properties in sorted(_KFD_NODES.glob("*/properties")):
        try:
            found = re.search(r"gfx_target_version (\d+)(\d\d)(\d\d)$", properties.read_text(), re.MULTILINE)
        except OSError:  # A job may not read those of the GPUs that it was not given.
            continue
        gpus += [AmdGpu(target=target_of(*map(int, found.groups())))] if found else []
    return tuple(gpus)


def _amd_symptoms() -> dict[str, str]:
    if os.access(_KFD, os.R_OK | os.W_OK):
        return {}
    reason = "this user may not open it" if _KFD.exists() else "there is none"
    return {"no-gpu-visible": f"ROCm reaches its GPUs through {_KFD}, and {reason}."}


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
