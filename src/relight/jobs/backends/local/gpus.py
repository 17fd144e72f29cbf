"""Lists this machine's GPUs, and the processes that compute on them."""

import os
import re
from dataclasses import dataclass

from relight.diagnose.doctor.machine import visible_devices
from relight.util.nvml import read_nvml

# A desktop's browser or remote screen holds a little of a GPU for good, and counts as computing.
_NEGLIGIBLE_BYTES = 256 << 20


@dataclass(frozen=True, kw_only=True)
class LocalGpu:
    """A GPU or MIG instance that the queue can give to a job."""

    uuid: str
    selector: str  # for CUDA_VISIBLE_DEVICES, with the GPUs in the order of their slots
    index: int | None  # NVML's; None for a MIG instance
    name: str | None = None


def usable_gpus(kind: str | None = None) -> list[LocalGpu]:
    """Return the GPUs that CUDA_VISIBLE_DEVICES leaves to the caller. `kind` is whole words of a name, as in a100."""
    return [gpu for gpu in _visible_gpus() if not kind or _words(kind) in _words(gpu.name or "")]


def _words(name: str) -> str:
    return f" {' '.join(re.findall(r'[a-z0-9]+', name.lower()))} "


def _visible_gpus() -> list[LocalGpu]:
    selection = os.environ.get("CUDA_VISIBLE_DEVICES")
    if selection and selection.startswith("MIG-"):
        return [LocalGpu(uuid=name.replace("/", "-"), selector=name, index=None) for name in selection.split(",")]
    devices = read_nvml().devices
    return [
        LocalGpu(
            uuid=device.uuid or f"GPU-{device.index}",
            selector=str(devices.index(device)),
            index=device.index,
            name=device.name,
        )
        for device in visible_devices(devices, selection)
    ]


def users_of(gpus: list[LocalGpu]) -> dict[LocalGpu, int]:
    """Return the id of a process on each GPU that is in use. If the driver does not tell, all count as free."""
    processes = {device.index: device.use.processes for device in read_nvml(with_use=True).devices if device.use}
    return {
        gpu: pid
        for gpu in gpus
        for pid, used_bytes in (processes.get(gpu.index, {}) if gpu.index is not None else {}).items()
        if used_bytes is None or used_bytes > _NEGLIGIBLE_BYTES
    }
