"""What a container or a batch job allots this process, from cgroup v1 or v2. Nothing here raises."""

import math
import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

# cgroup v1 writes "no limit" as a number near 2**63.
_NO_LIMIT_FROM = 2**62


@dataclass(frozen=True, kw_only=True)
class Memory:
    """A cgroup's memory. What cannot be read is None."""

    limit_bytes: int | None  # the tightest that kills or throttles, also among its ancestors; None if there is none
    used_bytes: int | None  # of the cgroup that sets the limit: without caches that can be dropped, with shared memory
    cache_bytes: int | None  # page cache, which the kernel gives back under pressure
    oom_kills: int | None  # a running count: compare two readings


@dataclass(frozen=True)
class _MemoryFiles:
    limits: tuple[str, ...]
    usage: str
    events: str
    cache_key: str
    shared_key: str


_V1 = _MemoryFiles(
    ("memory.limit_in_bytes",), "memory.usage_in_bytes", "memory.oom_control", "total_cache", "total_shmem"
)
# Above memory.high a process is not killed, but slowed until it seems to hang.
_V2 = _MemoryFiles(("memory.max", "memory.high"), "memory.current", "memory.events", "file", "shmem")


def memory(root: Path = Path("/")) -> Memory:
    """Return this process's memory allotment as of now. `root` is where /proc and /sys are."""
    folders, is_v1 = _folders("memory", root)
    files = _V1 if is_v1 else _V2
    folders = [folder for folder in folders if _number(folder / files.usage) is not None]
    if not folders:
        return Memory(limit_bytes=None, used_bytes=None, cache_bytes=None, oom_kills=None)
    limits = [(limit, each) for each in folders for name in files.limits if (limit := _number(each / name)) is not None]
    limit, tightest = min(limits, key=lambda pair: pair[0]) if limits else (None, folders[0])
    counters = _counters(tightest / "memory.stat")
    # The kernel counts shared memory as cache, but cannot drop it.
    cache = max(0, counters.get(files.cache_key, 0) - counters.get(files.shared_key, 0))
    # Each file that was looked up stays in the kernel's own caches. v1 does not tell these from its other memory.
    kernel_cache = _number(tightest / "memory.kmem.usage_in_bytes") if is_v1 else counters.get("slab_reclaimable")
    return Memory(
        limit_bytes=limit,
        used_bytes=max(0, (_number(tightest / files.usage) or 0) - cache - (kernel_cache or 0)),
        cache_bytes=cache,
        oom_kills=_counters(folders[0] / files.events).get("oom_kill"),
    )


def free_host_memory() -> int:
    allotted = memory()
    free = psutil.virtual_memory().available
    if allotted.limit_bytes is not None:
        free = min(free, allotted.limit_bytes - (allotted.used_bytes or 0))
    return max(free, 0)


def allotted_cores(root: Path = Path("/")) -> int:
    """Return how many cores this process may use, by its affinity mask or its CPU quota, whichever is smaller."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    folders, is_v1 = _folders("cpu", root)
    for folder in folders:
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_v1 else ("cpu.max",)
        match [int(word) for name in names for word in _text(folder / name).split() if word.isdecimal()]:
            case [quota, period] if quota and period:
                cores = min(cores, math.ceil(quota / period))
    return cores


def _folders(controller: str, root: Path) -> tuple[list[Path], bool]:
    """Return the process's cgroup and its ancestors, innermost first, and whether the controller is on v1."""
    entries = [line.split(":", 2) for line in _text(root / "proc/self/cgroup").splitlines()]
    paths = {name: entry[2] for entry in entries if len(entry) == 3 for name in entry[1].split(",")}
    is_v1 = controller in paths
    mount = root / "sys/fs/cgroup" / (controller if is_v1 else "")
    own = PurePosixPath(paths.get(controller if is_v1 else "", "/").lstrip("/"))
    # A container may be told the host's path and have only its own cgroup mounted, at the top.
    return [mount / part for part in (own, *own.parents) if ".." not in part.parts], is_v1


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    text = _text(path).strip()
    return int(text) if text.isdecimal() and int(text) < _NO_LIMIT_FROM else None


def _counters(path: Path) -> dict[str, int]:
    lines = (line.partition(" ") for line in _text(path).splitlines())
    return {name: int(value) for name, _, value in lines if value.isdecimal()}
