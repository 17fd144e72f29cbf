"""The range that an op's values must lie in, and what kind of values they are."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

Number = int | float
UNBOUNDED = 2**63 - 1


@dataclass(frozen=True)
class ValueKind:
    """Names the values in a message. `demand` completes "it takes ..." where a range would say too little."""

    noun: str
    cause: str
    demand: str | None = None


INDEX = ValueKind("index", "index-out-of-range")
CLASS = ValueKind("class", "index-out-of-range")
LABEL = ValueKind("label", "label-out-of-range")
PROBABILITY = ValueKind("probability", "probability-out-of-range")
TARGET = ValueKind("target", "probability-out-of-range")
WEIGHT = ValueKind("probability", "probability-out-of-range", "finite numbers, none negative")
LARGEST_WEIGHT = ValueKind("a row whose largest probability is", "probability-out-of-range", "one above 0 in each row")
RATE = ValueKind("rate", "probability-out-of-range", "rates of 0 or more")
FIRST_OFFSET = ValueKind("first offset", "index-out-of-range", "offsets that start at 0")
OFFSET = ValueKind("offset", "index-out-of-range")
BAG_LENGTH = ValueKind("a bag of length", "index-out-of-range", "offsets that never decrease")
MASK_COUNT = ValueKind("a mask that selects", "index-out-of-range", "at most as many as the source holds, {size}")
REPEAT = ValueKind("repeat count", "index-out-of-range", "counts of 0 or more")
REPEAT_TOTAL = ValueKind("repeats that add up to", "index-out-of-range", "a total equal to output_size, {size}")
SEGMENT_LENGTH = ValueKind("a segment of length", "index-out-of-range")
SEGMENT_TOTAL = ValueKind("lengths that add up to", "index-out-of-range", "at most as many as the data holds, {size}")
ASSERTION = ValueKind("a condition that is", "device-assert", "only a true one")


class ValidRange(NamedTuple):
    """The values that an op takes: `low` to `high`, both included, and `ignored` if given. NaN is in no range."""

    kind: ValueKind
    low: Number
    high: Number
    size: int | None = None
    ignored: int | None = None
    dimension: int | None = None

    def outside(self, values: Tensor) -> Tensor:
        """Return a mask of the values that are out of range."""
        wide = values.double() if values.is_floating_point() else values.long()
        bad = ~((wide >= self.low) & (wide <= self.high))
        return bad if self.ignored is None else bad & (wide != self.ignored)

    def worst_violation(self, least: Number, most: Number) -> Number | None:
        """Return the extreme that is farthest out of range, or None if both are inside it."""
        if self.low <= least and most <= self.high:
            return None
        if math.isnan(least) or math.isnan(most):
            return math.nan
        return most if most > self.high and most - self.high >= self.low - least else least


def compact(values: Tensor) -> Tensor:
    """Return a tensor without the repeats from `expand`, which can make it thousands of times its real size."""
    strides = values.stride()
    if 0 not in strides:
        return values
    return values.as_strided([size if step else 1 for size, step in zip(values.shape, strides, strict=True)], strides)
