"""Rules: each reads the arguments of a call and gives the bounds that they must keep.

A rule gives nothing for a call that the host refuses by itself, such as one with a float index, or whose kernel reads
no value, such as one on an empty tensor.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from relight.attribution import ranges
from relight.attribution.ranges import UNBOUNDED, ValidRange, ValueKind
from relight.guard.bounds import Bound

Call = Mapping[str, Any]
Rule = Callable[[Call], Iterator[Bound]]
Size = Callable[[Call], int]

_INDEX_DTYPES = (torch.int64, torch.int32)
_LABEL_DTYPES = (torch.int64, torch.uint8)
_MASK_DTYPES = (torch.bool, torch.uint8)


def rows(argument: str) -> Size:
    return lambda call: int(call[argument].shape[0])


def number(argument: str) -> Size:
    return lambda call: int(call[argument])


def elements(call: Call) -> int:
    return int(call["self"].numel())


def along_dim(call: Call) -> int:
    return int(call["self"].shape[call["dim"]]) if call["self"].dim() else 1


def last_dim(call: Call) -> int:
    return int(call["self"].shape[-1]) if call["self"].dim() else 1


def channels(call: Call) -> int:
    return int(call["self"].shape[1])


def output_plane(call: Call) -> int:
    return int(math.prod(call["output_size"]))


def index(argument: str, size_of: Size, *, negative: bool = False) -> Rule:
    """Return the rule for an index. With `negative` the op counts negative indices from the end."""

    def rule(call: Call) -> Iterator[Bound]:
        values = call[argument]
        if values.dtype in _INDEX_DTYPES and values.numel():
            size = size_of(call)
            allowed = ValidRange(ranges.INDEX, -size if negative else 0, size - 1, size, dimension=call.get("dim"))
            yield Bound(argument, values, allowed)

    return rule


def label(classes_of: Size, *, lowest: int = 0) -> Rule:
    def rule(call: Call) -> Iterator[Bound]:
        target = call["target"]
        if target.dtype in _LABEL_DTYPES and target.numel():
            classes = classes_of(call)
            allowed = ValidRange(ranges.LABEL, lowest, classes - 1, classes, call.get("ignore_index"))
            yield Bound("target", target, allowed)

    return rule


def probability(argument: str, kind: ValueKind = ranges.PROBABILITY, *, highest: float = 1) -> Rule:
    def rule(call: Call) -> Iterator[Bound]:
        values = call[argument]
        if values.is_floating_point() and values.numel():
            yield Bound(argument, values, ValidRange(kind, 0, highest))

    return rule


def classes(call: Call) -> Iterator[Bound]:
    values, count = call["self"], call["num_classes"]
    if values.dtype == torch.int64 and values.numel():
        high, size = (UNBOUNDED, None) if count == -1 else (count - 1, count)
        yield Bound("self", values, ValidRange(ranges.CLASS, 0, high, size))


def advanced_indices(call: Call) -> Iterator[Bound]:
    """Bound the indices of `x[a, :, b]`. The host checks a mask, which takes up as many dimensions as it has."""
    indices, shape = call["indices"], call["self"].shape
    if 0 in shape or any(values is not None and not values.numel() for values in indices):
        return
    dimension = 0
    for position, values in enumerate(indices):
        if values is not None and values.dtype in _INDEX_DTYPES:
            size = shape[dimension]
            allowed = ValidRange(ranges.INDEX, -size, size - 1, size, dimension=dimension)
            yield Bound("indices", values, allowed, position=position)
        dimension += values.dim() if values is not None and values.dtype in _MASK_DTYPES else 1


def bag_offsets(call: Call) -> Iterator[Bound]:
    offsets, count = call["offsets"], call["indices"].numel()
    if offsets.dtype not in _INDEX_DTYPES or offsets.dim() != 1 or not offsets.numel():
        return
    yield Bound("offsets", offsets, ValidRange(ranges.OFFSET, 0, count, count))
    yield Bound("offsets", offsets[:1], ValidRange(ranges.FIRST_OFFSET, 0, 0), _starting_at_zero)
    if offsets.numel() > 1:
        allowed = ValidRange(ranges.BAG_LENGTH, 0, UNBOUNDED)
        yield Bound("offsets", offsets.diff(), allowed, lambda current: current.cummax(0)[0])


def _starting_at_zero(offsets: Tensor) -> Tensor:
    return torch.nn.functional.pad(offsets[1:], (1, 0))


def mask_count(target: str, supply_of: Size) -> Rule:
    """Return the rule for masked_scatter, which takes one element of its source for each that the mask selects."""

    def rule(call: Call) -> Iterator[Bound]:
        mask = call["mask"]
        if mask.dtype == torch.bool:
            supply = supply_of(call)
            count = torch.broadcast_tensors(mask, call[target])[0].sum()
            allowed = ValidRange(ranges.MASK_COUNT, 0, supply, supply)
            yield Bound("mask", count, allowed, lambda _: mask & (count <= supply))

    return rule


def distribution(call: Call) -> Iterator[Bound]:
    """Bound the weights of `multinomial`: none may be negative, and each row needs a positive one."""
    weights = call["self"]
    if not weights.is_floating_point() or not weights.numel():
        return
    limits = torch.finfo(weights.dtype)
    least, most = weights.aminmax(dim=-1, keepdim=True)
    usable = (least >= 0) & (most > 0) & (most <= limits.max)
    safe = weights.where(usable, 1)
    yield Bound("self", weights, ValidRange(ranges.WEIGHT, 0, limits.max), lambda _: safe)
    yield Bound("self", most, ValidRange(ranges.LARGEST_WEIGHT, math.ulp(0), math.inf), lambda _: safe)


def repeats(call: Call) -> Iterator[Bound]:
    """Bound the counts of `repeat_interleave`. Without `output_size` the host reads and checks them."""
    counts, total = call["repeats"], call["output_size"]
    if total is None or total < 0 or counts.dtype not in _INDEX_DTYPES or counts.dim() != 1 or not counts.numel():
        return
    all_on_first = torch.nn.functional.pad(counts.new_zeros(counts.numel() - 1), (1, 0), value=total)
    added = counts.sum()
    safe = counts.where((counts.min() >= 0) & (added == total), all_on_first)
    yield Bound("repeats", counts, ValidRange(ranges.REPEAT, 0, UNBOUNDED), lambda _: safe)
    yield Bound("repeats", added, ValidRange(ranges.REPEAT_TOTAL, total, total, total), lambda _: safe)


def segments(call: Call) -> Iterator[Bound]:
    """Bound the offsets of `segment_reduce`, or its lengths if `unsafe` keeps the host from checking them."""
    size, offsets, lengths = call["data"].shape[call["axis"]], call["offsets"], call["lengths"]
    given = lengths if offsets is None else offsets
    if given is None or given.dtype not in _INDEX_DTYPES or not given.dim() or not given.numel():
        return
    if offsets is not None:
        yield Bound("offsets", offsets, ValidRange(ranges.OFFSET, 0, size, size))
        if offsets.shape[-1] > 1:
            allowed = ValidRange(ranges.SEGMENT_LENGTH, 0, UNBOUNDED)
            yield Bound("offsets", offsets.diff(), allowed, lambda current: current.cummax(-1)[0])
    elif call.get("unsafe", True):
        yield Bound("lengths", lengths, ValidRange(ranges.SEGMENT_LENGTH, 0, UNBOUNDED))
        allowed = ValidRange(ranges.SEGMENT_TOTAL, 0, size, size)
        yield Bound("lengths", lengths.sum(-1), allowed, lambda current: current * (current.cumsum(-1) <= size))


def assertion(call: Call) -> Iterator[Bound]:
    condition = call["self"]
    if condition.numel() == 1:
        yield Bound("self", (condition != 0).long(), ValidRange(ranges.ASSERTION, 1, 1), torch.ones_like)
