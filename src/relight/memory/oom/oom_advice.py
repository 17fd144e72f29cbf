"""The changes that would save memory. Each rule is a function, which yields nothing where it does not apply."""

import math
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from relight.memory.oom.breakdown import MemoryBreakdown
from relight.memory.oom.oom_context import OomContext
from relight.torch_utils import module_compat
from relight.torch_utils.modules import distinct, modules_in
from relight.util.format import format_bytes

_MIN_SHARE = 0.03
_DRIVER_BYTES = 1 << 30  # A CUDA context and NCCL may take this much.
_MIN_LAYERS = 6
_MIN_ITEMS = 8  # Fewer may be the parts of a batch.
_EXPANDABLE = "expandable_segments:True"


class Suggestion(NamedTuple):
    """A change to the script, the bytes that it would save, and the variable that it is about."""

    bytes: float
    change: str
    holder: str | None = None


def suggestions_for(breakdown: MemoryBreakdown, context: OomContext) -> list[Suggestion]:
    """Return the changes that apply and save enough to mention, largest first."""
    least = _MIN_SHARE * (breakdown.total - (breakdown.unnamed if context.on_host else 0))
    found = [suggestion for rule in _RULES for suggestion in rule(breakdown, context) if suggestion.bytes > least]
    return sorted(found, key=lambda suggestion: -suggestion.bytes)


def _no_grad(breakdown: MemoryBreakdown, context: OomContext) -> Iterator[Suggestion]:
    kept = breakdown.activations.saved_bytes + sum(variable.graph_bytes for variable in breakdown.variables)
    if context.evaluating and kept:
        change = "run this under torch.no_grad(): it looks like an evaluation, yet builds autograd graphs."
        yield Suggestion(kept, change)


def _variables(breakdown: MemoryBreakdown, context: OomContext) -> Iterator[Suggestion]:
    for variable in breakdown.variables:
        path = variable.path
        names_in_use = context.names_in_use if "." not in path else ()  # `self` is on many a line.
        is_collection = sum(child.label.startswith("[") for child in variable.children.values()) >= _MIN_ITEMS
        if variable.graph_bytes > variable.bytes / 2:
            change = f"put only loss.item() or tensor.detach() into {path}, which keeps autograd graphs alive."
            yield Suggestion(variable.graph_bytes, change, path)
        elif path.startswith("sys.last_traceback"):
            yield Suggestion(variable.bytes, "drop the last error's traceback, by raising another: 1/0.")
        elif is_collection or not (variable.in_use or re.split(r"\W", path)[0] in names_in_use):
            elsewhere = "on disk" if context.on_host else "on the CPU"
            yield Suggestion(variable.bytes, f"`del {path}` if it is done with, or keep it {elsewhere}.", path)


def _fragmentation(breakdown: MemoryBreakdown, context: OomContext) -> Iterator[Suggestion]:
    if not context.on_host and breakdown.cache >= context.sizes.get("wanted", math.inf):
        settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "") + os.environ.get("PYTORCH_ALLOC_CONF", "")
        setting = "" if _EXPANDABLE in settings else f"set PYTORCH_CUDA_ALLOC_CONF={_EXPANDABLE}, or "
        emptying = "call torch.cuda.empty_cache() between phases that use different sizes"
        yield Suggestion(breakdown.cache, f"end the cache's fragmentation: {setting}{emptying}.")


def _other_processes(breakdown: MemoryBreakdown, context: OomContext) -> Iterator[Suggestion]:
    if context.on_host:
        yield Suggestion(breakdown.other_processes / 2, "use half as many DataLoader workers.")
    elif (others := breakdown.other_processes - (0 if breakdown.driver else _DRIVER_BYTES)) > 0:
        yield Suggestion(others, "use a GPU that no other process or rank does: see `relight top`.")


def _autocast(breakdown: MemoryBreakdown, context: OomContext) -> Iterator[Suggestion]:
    activations = breakdown.activations
    in_use = activations.half_bytes or "autocast" in context.names_in_code
    if activations.float32_bytes and not in_use and context.phase not in ("optimizer", "data"):
        # Autocast keeps a copy of the weights in half the size.
        saved = (activations.float32_bytes + _wanted_by_the_batch(context) - breakdown.parameters) / 2
        yield Suggestion(saved, "use mixed precision: torch.autocast, with bfloat16.")


def _checkpointing(breakdown: MemoryBreakdown, context: OomContext) -> Iterator[Suggestion]:
    modules = distinct([module for model in context.models for module in modules_in(model)])
    in_use = any(vars(module).get("gradient_checkpointing") for module in modules)
    in_use |= any(frame.f_globals.get("__name__") == "torch.utils.checkpoint" for frame in context.inner_frames)
    in_use |= "checkpoint_sequential" in context.names_in_code
    layers = sum(not module_compat.own_children(module) for module in modules)
    if layers >= _MIN_LAYERS and not (in_use or context.evaluating):
        # In about sqrt(n) segments, only their inputs and one segment are held.
        saved = breakdown.activations.saved_bytes * (1 - 2 / math.sqrt(layers))
        yield Suggestion(saved, "use activation checkpointing (torch.utils.checkpoint), for a third more compute.")


def _halve_batch(breakdown: MemoryBreakdown, context: OomContext) -> Iterator[Suggestion]:
    is_in_a_pass = context.phase not in ("optimizer", "data") and (context.phase or breakdown.activations.bytes)
    if is_in_a_pass and context.can_halve and context.rows != 1:
        change = f"halve the batch, to {context.rows // 2}." if context.rows else "halve the batch."
        if not (context.evaluating or context.in_run_backward):
            change += " run.backward does so by itself when it has to, with the same gradient."
        yield Suggestion((breakdown.activations.bytes + _wanted_by_the_batch(context)) / 2, change)


def _optimizer(breakdown: MemoryBreakdown, context: OomContext) -> Iterator[Suggestion]:
    if context.phase == "optimizer" and not context.on_host:
        change = "pass fused=True or foreach=False to the optimizer, to spare its temporaries."
        yield Suggestion(breakdown.gradients, change)
    if (state := breakdown.optimizer_state) > breakdown.activations.bytes:
        change = f"use an optimizer with less state than {format_bytes(state)}: 8-bit Adam, or Adafactor."
        yield Suggestion(0.75 * state, change)


def _wanted_by_the_batch(context: OomContext) -> float:
    return context.sizes.get("wanted", 0) if context.phase == "forward" else 0


_RULES = (_no_grad, _variables, _fragmentation, _other_processes, _autocast, _checkpointing, _halve_batch, _optimizer)
