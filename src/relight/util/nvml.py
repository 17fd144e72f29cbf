"""The GPUs and the driver, as NVIDIA's management library reports them. It makes no CUDA context."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import pynvml  # type: ignore[import-untyped]

_T = TypeVar("_T")

Failure = Literal["no-library", "not-loaded", "mismatch", "no-permission", "gpu-lost", "no-answer", "other"]

_FAILURES: dict[int, Failure] = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "no-library",
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "not-loaded",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "mismatch",
    pynvml.NVML_ERROR_NO_PERMISSION: "no-permission",
    pynvml.NVML_ERROR_OPERATING_SYSTEM: "no-permission",
    pynvml.NVML_ERROR_GPU_IS_LOST: "gpu-lost",
}


@dataclass(frozen=True, kw_only=True)
class GpuUsage:
    """One GPU's present load. What the driver does not tell is None."""

    used_bytes: int | None
    total_bytes: int | None
    busy_percent: int | None
    celsius: int | None
    watts: float | None
    processes: dict[int, int | None]  # the bytes of each, by its id on the host


@dataclass(frozen=True, kw_only=True)
class Device:
    """One GPU."""

    index: int  # as nvidia-smi counts
    name: str | None
    uuid: str | None
    capability: tuple[int, int] | None  # old drivers do not tell
    use: GpuUsage | None = None


@dataclass(frozen=True, kw_only=True)
class NvmlInfo:
    """The driver's answer, or its failure."""

    devices: tuple[Device, ...] = ()
    driver: str | None = None
    cuda: tuple[int, int] | None = None  # the newest CUDA that the driver's library supports
    failure: Failure | None = None
    error: str = ""  # the failure in NVML's words


def read_nvml(timeout_s: float = 30, *, with_use: bool = False) -> NvmlInfo:
    """Ask the driver once. Its failures, and a driver that hangs, are reported in the reading and not raised."""
    readings: list[NvmlInfo] = []
    asker = threading.Thread(target=lambda: readings.append(_read(with_use)), name="relight-nvml", daemon=True)
    asker.start()
    asker.join(timeout_s)
    return readings[0] if readings else NvmlInfo(failure="no-answer", error=f"no answer in {timeout_s:g} s")


def _read(with_use: bool) -> NvmlInfo:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return NvmlInfo(failure=_FAILURES.get(error.value, "other"), error=str(error))
    driver = _optional(pynvml.nvmlSystemGetDriverVersion)
    cuda = _optional(pynvml.nvmlSystemGetCudaDriverVersion_v2) or _optional(pynvml.nvmlSystemGetCudaDriverVersion)
    devices, failure = _devices(with_use)
    _optional(pynvml.nvmlShutdown)
    return NvmlInfo(
        devices=devices,
        driver=driver,
        cuda=(cuda // 1000, cuda % 1000 // 10) if cuda else None,
        failure=_FAILURES.get(failure.value, "other") if failure else None,
        error=str(failure) if failure else "",
    )


def _devices(with_use: bool) -> tuple[tuple[Device, ...], Any]:
    """Return the devices that answer, and the error of one that does not."""
    devices, failure = [], None
    for index in range(_optional(pynvml.nvmlDeviceGetCount) or 0):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        except pynvml.NVMLError as error:
            # NVML counts the GPUs of other jobs too, and then refuses them.
            if error.value != pynvml.NVML_ERROR_NO_PERMISSION:
                failure = error
            continue
        devices.append(
            Device(
                index=index,
                name=_optional(pynvml.nvmlDeviceGetName, handle),
                uuid=_optional(pynvml.nvmlDeviceGetUUID, handle),
                capability=_optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle),
                use=_use(handle) if with_use else None,
            )
        )
    return tuple(devices), failure


def _use(handle: object) -> GpuUsage:
    # Version 1 counts what the driver reserves as used; nvidia-smi does not.
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    memory = memory or _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    busy = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
    milliwatts = _optional(pynvml.nvmlDeviceGetPowerUsage, handle)
    processes = _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or []
    return GpuUsage(
        used_bytes=memory.used if memory else None,
        total_bytes=memory.total if memory else None,
        busy_percent=busy.gpu if busy else None,
        celsius=_optional(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU),
        watts=None if milliwatts is None else milliwatts / 1000,
        processes={process.pid: process.usedGpuMemory for process in processes},
    )


def _optional(query: Callable[..., _T], *arguments: object) -> _T | None:
    try:
        return query(*arguments)
    except (pynvml.NVMLError, UnicodeDecodeError):
        return None
