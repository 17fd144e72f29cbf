"""Building the warning for a leak."""

import math
from dataclasses import replace

from torch import nn

from relight.attribution.incidents import at_line
from relight.incidents.incident import Incident
from relight.memory.leaks.append_site import find_append_site, is_in_hook
from relight.memory.leaks.finder import Leak
from relight.memory.leaks.holders import Holder
from relight.torch_utils.distributed import own_rank
from relight.util.format import counted, format_bytes, listed

_NAMES = {"device": "Device memory", "host": "Host memory", "workers": "The memory of the loader's workers"}
_WITHOUT_HOLDER = {
    "device": "No variable accounts for it. Look for tensors in reference cycles (gc.collect() would free them), and "
    "for backward(create_graph=True).",
    "host": "No variable accounts for it, so look at native code: a library's cache, or a heap that small, long-lived "
    "tensors fragment. MALLOC_MMAP_THRESHOLD_=65536 cures the latter.",
    "workers": "Each worker gradually copies the Python objects that it reads: keep the dataset's lists and dicts in "
    "NumPy arrays or tensors. A cache in the dataset is kept once for each worker.",
}
_REMOVE_THE_HOOK = "A hook fills it at every call: remove the hook when done, with handle.remove()."


def warning_for(leak: Leak, step: int, models: list[nn.Module]) -> Incident:
    summary = f"{_NAMES[leak.where]} has grown by {format_bytes(leak.per_step)} a step since step {leak.since}"
    if math.isfinite(leak.room):
        summary += f", and will run out near step {step + int(leak.room / leak.per_step)}"
    holder = leak.holder
    incident = Incident(cause="memory-leak", action="warned", step=step, rank=own_rank(), summary=f"{summary}.")
    if holder is None:
        return replace(incident, certain=False, advice=[_WITHOUT_HOLDER[leak.where]])
    what = "the autograd graph of every step" if holder.keeps_graphs else "more with every step"
    alike = f", as do {counted(holder.alike, 'other')} like it" if holder.alike else ""
    summary = f"{incident.summary}\n{holder.path} keeps {what}{alike}."
    incident = replace(incident, summary=summary, holder=holder.path, advice=[_fix(holder)])
    if holder.others:
        incident = incident.with_details(f"Also growing: {listed(holder.others)}.")
    if site := find_append_site(holder.path):
        incident = at_line(incident, *site)
        if is_in_hook(site, models):
            return incident.with_advice(_REMOVE_THE_HOOK)
    return incident


def _fix(holder: Holder) -> str:
    if holder.keeps_graphs and holder.is_container:
        return f"Put tensor.detach() into {holder.path}, or tensor.item() for a number, and empty it when it is used."
    if holder.keeps_graphs:
        return f"Call .detach() on what goes into {holder.path}, or .item() for a number; or compute it under no_grad."
    return (
        f"Empty {holder.path} when it is used, keep only a total, or bound it with deque(maxlen=...). "
        "If it is a cache that will be full before then, all is well."
    )
