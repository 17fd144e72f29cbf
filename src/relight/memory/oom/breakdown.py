"""Measuring what held the memory when an allocation failed."""

import math
import sys
from contextlib import closing
from dataclasses import dataclass, field

import torch

from relight.loop.tracker import LoopTracker
from relight.memory import host
from relight.memory.device import devices_in_use, read_capacity, read_counters
from relight.memory.heap import roots
from relight.memory.heap.heap_scan import Activations, HeapNode, HeapScan
from relight.memory.oom.oom_context import OomContext
from relight.torch_utils import compat
from relight.torch_utils.modules import buffers_in, parameters_in
from relight.torch_utils.variables import variables_of

_DOMINANT_SHARE = 0.8
_MIN_SHARE = 0.01


@dataclass(kw_only=True)
class MemoryBreakdown:
    """The memory in bytes, divided by what holds it. No byte counts twice."""

    capacity: float = math.nan
    parameters: float = 0  # with the buffers
    gradients: float = 0
    optimizer_state: float = 0
    activations: Activations = field(default_factory=Activations)
    variables: list[HeapNode] = field(default_factory=list)  # largest first
    unnamed: float = 0
    has_workspaces: bool = False  # whether that includes cuBLAS's, which torch allocates like tensors: 65 MiB on Hopper
    cache: float = 0
    driver: float = 0  # its context, where it is known apart from other processes
    other_processes: float = 0
    hit_own_limit: bool = False  # that of `set_per_process_memory_fraction`

    @property
    def named(self) -> float:
        fixed = self.parameters + self.gradients + self.optimizer_state
        return fixed + self.activations.bytes + sum(variable.bytes for variable in self.variables)

    @property
    def total(self) -> float:
        return self.named + self.unnamed + self.cache + self.driver + self.other_processes


def breakdown_of(context: OomContext, loop: LoopTracker) -> MemoryBreakdown:
    weights = list(loop.models.parameters)
    for model in context.models:  # A buffer with a graph is a leak, and is to be named.
        weights += [*parameters_in(model), *(buffer for buffer in buffers_in(model) if buffer.grad_fn is None)]
    devices = [] if context.on_host else devices_in_use(weights)
    # In an evaluation nothing tells the present batch from the earlier ones, except that a variable keeps those.
    fresh_from = sys.maxsize if context.evaluating else context.fresh_from
    scan = HeapScan(devices[0].type if devices else "cpu", fresh_from=fresh_from)
    states = [state for optimizer in loop.models.optimizers for state in optimizer.state.values()]
    breakdown = MemoryBreakdown(
        parameters=scan.set_apart(weights),
        gradients=scan.set_apart(weight.grad for weight in weights if weight.is_leaf and weight.grad is not None),
        optimizer_state=scan.set_apart(compat.tensors_in(states)),
        variables=_large_variables(scan, context),
        activations=scan.activations,
    )
    if devices:
        _add_device(breakdown, context, devices)
    elif context.on_host:
        _add_host(breakdown)
    return breakdown


def _large_variables(scan: HeapScan, context: OomContext) -> list[HeapNode]:
    """Finish the scan, and return the variables worth naming, largest first."""
    scan.ignore([*context.outer_frames, *context.inner_frames])  # The script may have the error in a variable.
    scan.walk(roots.own_scopes(context.outer_frames))
    scan.walk(roots.library_frames(context.outer_frames))
    scan.walk_graphs()
    inner = [value for frame in context.inner_frames for _, value in variables_of(frame)]
    scan.add_activations(compat.tensors_in(inner))
    scan.close()
    least = _MIN_SHARE * (scan.root.bytes + scan.activations.bytes)
    found = [_dominant_member(variable) for variable in scan.root.children.values() if variable.bytes > least]
    return sorted(found, key=lambda variable: -variable.bytes)


def _dominant_member(node: HeapNode) -> HeapNode:
    """Descend to the member that holds nearly all of a variable's memory, but not into a list's items or a model."""
    if not node.children or node.share < 1:
        return node
    largest = max(node.children.values(), key=lambda child: child.bytes)
    is_item = largest.label[1:-1].isdecimal() and not largest.children
    is_part_of_a_model = node.is_weight and largest.is_weight and not largest.graph_bytes
    is_dominant = largest.bytes >= _DOMINANT_SHARE * node.bytes
    return _dominant_member(largest) if is_dominant and not (is_item or is_part_of_a_model) else node


def _add_device(breakdown: MemoryBreakdown, context: OomContext, devices: list[torch.device]) -> None:
    """Fill in what no variable holds, from the allocator's counters and from the sizes in its message."""
    counters, capacity, sizes = read_counters(devices), read_capacity(devices), context.sizes
    breakdown.capacity, breakdown.has_workspaces = capacity.total, devices[0].type == "cuda"
    breakdown.cache = sizes.get("idle", counters.reserved - counters.allocated)
    outside = max(0, capacity.total - capacity.free - counters.reserved) if capacity.total > 0 else 0
    then = sizes.get("allocated", sizes.get("total", 0) - sizes.get("free", math.inf) - outside - breakdown.cache)
    breakdown.unnamed = max(0, counters.allocated - breakdown.named)
    # The error has unwound the op's temporaries, or what a backward pass was working on.
    breakdown.activations.bytes += int(max(0, then - counters.allocated)) if len(devices) == 1 else 0
    if sizes.get("allowed", math.inf) < capacity.total and sizes.get("free", 0) >= sizes.get("wanted", math.inf):
        breakdown.hit_own_limit = True  # The card had room, so what else is on it does not matter.
        return
    if "own" in sizes:
        breakdown.driver = min(outside, max(0, sizes["own"] - then - breakdown.cache))
    breakdown.other_processes = outside - breakdown.driver


def _add_host(breakdown: MemoryBreakdown) -> None:
    with closing(host.OwnMemory()) as own:
        used = own.read() + host.shared_bytes()
    breakdown.cache = min(host.idle_heap_bytes(), max(0, used - breakdown.named))
    breakdown.unnamed = max(0, used - breakdown.named - breakdown.cache)
    breakdown.other_processes = host.worker_bytes()
    breakdown.capacity = breakdown.total + host.host_room()
