"""Reading the figures in a GPU's out-of-memory message."""

import re

_UNITS = {"bytes": 1, "kib": 1 << 10, "mib": 1 << 20, "gib": 1 << 30, "tib": 1 << 40}
_SIZE = rf"(\d{{1,15}}(?:\.\d{{1,4}})?)({'|'.join(_UNITS)})"
# The message has had several forms since torch 1.0. Blanks are taken out first, since it may have been wrapped.
_FIGURES = {
    "wanted": ("triedtoallocate{}", "requested:{}"),
    "total": ("{}totalcapacity", "totalcapaci?tyof{}", "devicelimit:{}"),
    "free": ("{}free", "{}isfree"),
    "allocated": ("{}alreadyallocated", "{}isallocatedbypytorch", "currentlyallocated:{}"),
    "reserved": ("{}reservedintotal",),
    "idle": ("{}isreservedbypytorchbutunallocated", "{}cached"),
    "allowed": ("{}allowed",),
    "own": ("thisprocesshas{}memoryinuse",),
}
_OVERHEAD = 2 << 30  # the CUDA context, NCCL and the like
_NOTABLE_SHARE = 0.1


def read_figures(message: str) -> tuple[list[str], list[str]]:
    """Return what the figures show, and the next steps that follow. Both are empty if the message has none."""
    sizes = sizes_in(message)
    if not {"wanted", "total", "allocated"} <= sizes.keys():
        return [], []
    wanted, total, allocated = sizes["wanted"], sizes["total"], sizes["allocated"]
    idle = sizes.get("idle", max(0, sizes.get("reserved", 0) - allocated))
    outside = total - sizes["free"] - allocated - idle if "free" in sizes else 0
    facts = [f"It asked for {_size(wanted)} more, with {_size(allocated)} of the GPU's {_size(total)} in tensors."]
    if wanted > total:
        return facts, [
            f"One tensor of {_size(wanted)} is larger than the whole GPU: check the shapes at that line for an "
            "unintended broadcast or a very long sequence, or compute it in pieces."
        ]
    steps = []
    if sizes.get("allowed", total) < min(total, allocated + idle + wanted):
        steps.append(f"The process is capped at {_size(sizes['allowed'])}: raise set_per_process_memory_fraction.")
    if outside > max(_OVERHEAD, _NOTABLE_SHARE * total):
        steps.append(
            f"{_size(outside)} is held outside this process's PyTorch, probably by other processes: find them with "
            "`nvidia-smi`, and check that each rank uses its own GPU."
        )
    if idle > max(wanted, _NOTABLE_SHARE * total):
        steps.append(
            f"{_size(idle)} is reserved but unused, so memory is fragmented: set "
            "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True (before torch 2.1, max_split_size_mb:128)."
        )
    elif idle < wanted and sizes.keys() & {"idle", "reserved"}:
        facts.append(f"Only {_size(idle)} is reserved but unused, so allocator settings are unlikely to help.")
    return facts, steps


def sizes_in(message: str) -> dict[str, float]:
    """Return the figures of the message in bytes, by their names in `_FIGURES`."""
    packed = re.sub(r"\s", "", message).lower()
    first = "triedtoallocate".join(packed.split("triedtoallocate")[:2])  # another rank's message may follow
    sizes = {}
    for name, forms in _FIGURES.items():
        for form in forms:
            if match := re.search(form.format(_SIZE), first):
                sizes[name] = float(match[1]) * _UNITS[match[2]]
    return sizes


def _size(size: float) -> str:
    """Return a size with two decimals, as torch's own message has it."""
    unit = "GiB" if size >= _UNITS["gib"] else "MiB"
    return f"{round(size / _UNITS[unit.lower()], 2):g} {unit}"
