"""What the guard and a replay find: a value outside an op's valid range, or the op that made a NaN."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from relight.attribution.ranges import Number, ValidRange
from relight.incidents.incident import Phase
from relight.loop.data.batches import CandidateBatches
from relight.torch_utils.callsite import CallSite


class OpContext(NamedTuple):
    """Says where and when a guarded op was called."""

    op: str
    site: CallSite
    step: int
    batches: CandidateBatches
    first_node: int  # autograd nodes from this number on may have used the op's result


@dataclass(frozen=True)
class Violation:
    """A `value` that an op was given outside its valid `range`."""

    context: OpContext
    range: ValidRange
    value: Number
    values: Tensor | None  # all that the op was given, if still known


@dataclass(frozen=True)
class NanOrigin:
    """The op at which a replay has first seen a NaN or an infinity."""

    op: str
    site: CallSite
    phase: Phase
    made_nan: bool  # and not only an infinity
    on_purpose: bool  # an infinity that the script wrote out, as for a mask
    came_with_input: bool  # it was in the data or the weights before the step
    overflowed: bool = False  # the true result is finite, but too large for its dtype
    reduced: int | None = None  # how many elements of the op's first input there are for each of its output
    is_half: bool = False  # the output is float16
