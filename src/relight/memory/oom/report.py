"""Putting the breakdown of the memory and the advice into an OOM incident."""

from collections.abc import Iterator
from dataclasses import replace

from relight.incidents.incident import Incident
from relight.memory.oom.breakdown import MemoryBreakdown
from relight.memory.oom.oom_advice import suggestions_for
from relight.memory.oom.oom_context import OomContext
from relight.util.format import format_bytes, table

_MAX_VARIABLES = 5
_TOO_LARGE = "That one tensor is larger than all the memory: look for an unintended broadcast or a wrong size."


def with_breakdown(incident: Incident, breakdown: MemoryBreakdown, context: OomContext) -> Incident:
    """Return the incident with a table of what held the memory, and with the changes that would save the most."""
    wanted, capacity = context.sizes.get("wanted"), context.sizes.get("allowed", breakdown.capacity)
    if wanted:
        in_use = format_bytes(breakdown.total) + (f" of {format_bytes(capacity)}" if capacity > 0 else "")
        incident = replace(incident, summary=f"It asked for {format_bytes(wanted)} more, with {in_use} in use.")
    rows = [(format_bytes(size), name) for name, size in _parts(breakdown, context.on_host)]
    incident = incident.with_details("The memory held:", *(f"  {line}" for line in table(rows, "><")))
    suggestions = suggestions_for(breakdown, context)
    advice = [_TOO_LARGE] if wanted and wanted > capacity else []
    advice += [f"To save about {format_bytes(suggestion.bytes)}, {suggestion.change}" for suggestion in suggestions]
    return replace(incident, advice=advice or incident.advice, holder=suggestions[0].holder if suggestions else None)


def _parts(breakdown: MemoryBreakdown, on_host: bool) -> Iterator[tuple[str, float]]:
    yield "parameters", breakdown.parameters
    yield "gradients", breakdown.gradients
    yield "optimizer state", breakdown.optimizer_state
    yield "activations", breakdown.activations.bytes
    for variable in breakdown.variables[:_MAX_VARIABLES]:
        yield f"{variable.path}, with its graphs" if variable.graph_bytes else variable.path, variable.bytes
    if unnamed := breakdown.unnamed + sum(variable.bytes for variable in breakdown.variables[_MAX_VARIABLES:]):
        on_device = "cuBLAS's workspaces, and other tensors" if breakdown.has_workspaces else "other tensors"
        yield "Python, its libraries and snapshots" if on_host else on_device, unnamed
    yield "the allocator's cache", breakdown.cache
    if breakdown.driver:
        yield "the driver's context", breakdown.driver
    others = "other processes" if breakdown.driver else "other processes, and the driver's context"
    if not breakdown.hit_own_limit:
        yield "other processes of this run" if on_host else others, breakdown.other_processes
