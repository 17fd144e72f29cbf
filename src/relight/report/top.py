"""One screen of `relight top`: the GPUs, the memory, and the runs that are under way."""

import contextlib
import os
import time
from pathlib import Path

import psutil

from relight.record.events.reader import RunState, read_run_state
from relight.record.folder import RunFolder, runs_at
from relight.record.metrics import RankMetrics, latest_figures, rank_of_record
from relight.report.text import headline
from relight.util import cgroup
from relight.util.errors import RecordError
from relight.util.files import display_path
from relight.util.format import age, format_bytes, printable, table
from relight.util.gpu_files import gpu_descriptors, open_files
from relight.util.nvml import Device, NvmlInfo

_UNKNOWN = "-"
_MAX_PROCESSES = 3
_HOSTS_NAMESPACE = "pid:[4026531836]"  # Linux gives its first one this number.
_MIN_TREND = 1024  # bytes a step
_SILENT_S, _SILENT_STEPS = 10, 10


def screen(gpus: NvmlInfo) -> str:
    return printable("\n\n".join("\n".join(lines) for lines in (_gpu_lines(gpus), [_memory_line()], _run_lines())))


def _gpu_lines(reading: NvmlInfo) -> list[str]:
    if reading.failure == "no-library" or not (reading.devices or reading.failure):
        return ["No NVIDIA GPU was found."]
    heading = ("GPU", "Name", "Memory", "Busy", "Heat", "Power", "Processes")
    lines = table([heading, *map(_gpu_row, reading.devices)], "<<>>>><") if reading.devices else []
    return [*lines, f"NVML: {reading.error}. See: relight doctor"] if reading.failure else lines


def _gpu_row(device: Device) -> list[str]:
    use = device.use
    assert use
    largest = sorted(use.processes.items(), key=lambda pair: -(pair[1] or 0))
    shown = largest[:_MAX_PROCESSES]
    processes = [f"{_process(pid)} {format_bytes(size) if size else ''}".strip() for pid, size in shown]
    processes += [f"{len(largest) - len(shown)} more"] if len(largest) > len(shown) else []
    figures = ((use.busy_percent, "%"), (use.celsius, " C"), (use.watts, " W"))
    return [
        str(device.index),
        device.name or _UNKNOWN,
        _share(use.used_bytes, use.total_bytes),
        *(_UNKNOWN if value is None else f"{value:.0f}{unit}" for value, unit in figures),
        ", ".join(processes),
    ]


def _process(pid: int) -> str:
    """Name a process. NVML gives the host's ids, and in a container another process may have the same."""
    with contextlib.suppress(psutil.Error, OSError):
        if gpu_descriptors(pid) or os.readlink("/proc/self/ns/pid") == _HOSTS_NAMESPACE:
            return f"{psutil.Process(pid).name()} ({pid})"
    return f"pid {pid}"


def _memory_line() -> str:
    allotted, machine = cgroup.memory(), psutil.virtual_memory()
    on_machine = f"Memory: {_share(machine.total - machine.available, machine.total)} on the machine"
    if allotted.used_bytes is None:
        return on_machine
    kills = f", {allotted.oom_kills} killed for lack of it" if allotted.oom_kills else ""
    cache = f"and {format_bytes(allotted.cache_bytes or 0)} of page cache"
    return f"{on_machine}; {_share(allotted.used_bytes, allotted.limit_bytes)} in this container, {cache}{kills}"


def _run_lines() -> list[str]:
    rows, notes = [], []
    for folder in _candidates():
        with contextlib.suppress(RecordError, OSError):
            if (run_state := read_run_state(folder)).live:
                rows += _run_rows(folder, run_state)
                notes += [
                    f"{display_path(folder.path)}: {headline(incident, run_state.ranks)}"
                    for incident in run_state.incidents[-1:]
                ]
    heading = ("Run", "Step", "Steps/s", "Loss", "Device memory", "Trend", "Host memory", "Trend", "")
    return [*table([heading, *rows], "<>>>>>>><"), *notes] if rows else ["No run is under way."]


def _candidates() -> list[RunFolder]:
    """Return the runs under the working directory, and any that a process of this user's is recording."""
    paths = []
    with contextlib.suppress(RecordError, OSError):
        paths += [folder.path.resolve() for folder in runs_at(None)]
    for link in Path("/proc").glob("[0-9]*/fd"):
        with contextlib.suppress(OSError):
            files = open_files(int(link.parent.name)).values() if link.stat().st_uid == os.getuid() else ()
            paths += [Path(file).parent for file in files if rank_of_record(file) is not None]
    return [RunFolder(path) for path in dict.fromkeys(paths)]


def _run_rows(folder: RunFolder, run_state: RunState) -> list[list[str]]:
    name, ranks = display_path(folder.path), latest_figures(folder)
    if not ranks:
        return [[name, str(run_state.steps or 0), *[_UNKNOWN] * 6, ""]]
    return [[f"{name} rank {latest.rank}" if len(ranks) > 1 else name, *_figures(latest)] for latest in ranks]


def _figures(latest: RankMetrics) -> list[str]:
    silent_s, rate = time.time() - (latest.time or time.time()), latest.steps_per_s
    is_silent = silent_s > max(_SILENT_S, _SILENT_STEPS / rate if rate else 0)
    return [
        f"{latest.step:,}",
        _UNKNOWN if rate is None else f"{rate:.0f}" if rate >= 100 else f"{rate:.3g}",
        _UNKNOWN if latest.loss is None else f"{latest.loss:.4g}",
        _share(latest.device_bytes, latest.device_limit_bytes),
        _trend(latest.device_bytes_per_step),
        _share(latest.host_bytes, None),
        _trend(latest.host_bytes_per_step),
        f"no step for {age(silent_s)}" if is_silent else "",
    ]


def _share(used: int | None, total: int | None) -> str:
    return _UNKNOWN if used is None else format_bytes(used) + (f" of {format_bytes(total)}" if total else "")


def _trend(per_step: float | None) -> str:
    if per_step is None:
        return _UNKNOWN
    return "flat" if abs(per_step) < _MIN_TREND else f"{'+' if per_step > 0 else ''}{format_bytes(per_step)}/step"
