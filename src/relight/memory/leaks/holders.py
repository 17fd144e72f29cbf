"""Finding the variable that has grown between two scans of the heap."""

from dataclasses import dataclass, replace

from relight.memory.heap.heap_scan import HeapNode, HeapScan

_NOTABLE_SHARE = 0.25
_MAX_CANDIDATES = 16


@dataclass(frozen=True, kw_only=True)
class Holder:
    """A variable whose memory has grown, and how."""

    path: str
    bytes: float  # with others like it, such as the same list in each layer
    per_step: float
    keeps_graphs: bool
    saves_tensors: bool  # Its graphs have had no backward pass, which would have freed them.
    is_container: bool
    accumulates: bool  # False if the variable only has a larger value than before, as with longer sequences
    still_to_come: float | None  # bytes, if a container has a greatest length
    in_dataset: bool
    alike: int  # how many others like it grow too
    others: tuple[str, ...] = ()  # the paths of other variables that grow notably


Pair = tuple[HeapNode, HeapNode]  # one variable, before and after


def grown_most(before: HeapScan, after: HeapScan, steps: int, least_per_step: float) -> Holder | None:
    """Return the variable that has grown most, preferring one that accumulates at `least_per_step` or more."""
    pairs = [(before.root.children.get(key, HeapNode()), new) for key, new in after.root.children.items()]
    grown = sorted((pair for pair in pairs if _gain(pair) > 0), key=_gain, reverse=True)[:_MAX_CANDIDATES]
    holders = [_holder_in(pair, steps) for pair in grown]
    leaking = [holder for holder in holders if holder.accumulates and holder.per_step >= least_per_step]
    if not leaking:
        return next(iter(holders), None)
    others = tuple(holder.path for holder in leaking[1:] if holder.per_step >= _NOTABLE_SHARE * leaking[0].per_step)
    return replace(leaking[0], others=others)


def _gain(pair: Pair) -> float:
    return pair[1].bytes - pair[0].bytes


def _holder_in(whole: Pair, steps: int) -> Holder:
    """Descend from a variable to the innermost member that accounts for its growth."""
    pair, alike = whole, 0
    while True:
        old, new = pair
        members = [(old.children[key], child) for key, child in new.children.items() if key in old.children]
        growing = [member for member in members if _gain(member) > 0]
        if new.share < 1 or not growing or sum(map(_gain, members)) < _gain(pair) / 2:
            break
        pair = max(growing, key=_gain)
        alike += sum(_gain(member) >= _gain(pair) / 2 for member in growing) - 1
    bounds = [outer.bytes * outer.room_to_grow for outer in new.lineage() if outer.room_to_grow is not None]
    same_ends = any(first == second for first, second in zip(old.ends, new.ends, strict=False))
    return Holder(
        path=new.path,
        bytes=new.bytes * _gain(whole) / _gain(pair),
        per_step=_gain(whole) / steps,
        keeps_graphs=new.nodes - old.nodes >= 1,
        saves_tensors=new.graph_bytes - old.graph_bytes >= _NOTABLE_SHARE * _gain(pair),
        is_container=new.objects > old.objects,
        accumulates=new.objects > old.objects or new.chains or same_ends or not (new.ends or new.nodes),
        still_to_come=min(bounds) * _gain(whole) / _gain(pair) if bounds else None,
        in_dataset=new.in_dataset,
        alike=alike,
    )
