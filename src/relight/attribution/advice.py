"""Advice that fits a violation, worked out from the values that the op was given."""

import math
import re
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from relight.attribution import ranges
from relight.attribution.ranges import compact
from relight.attribution.violation import NanOrigin, Violation

_IGNORE_VALUES = (-100, -1, 255)
_MIN_COUNT_LENGTH = 3

_BY_KIND = {
    ranges.TARGET: "These targets are probabilities: map the labels to 0 and 1 (divide a mask by 255).",
    ranges.WEIGHT: "multinomial takes probabilities, not logits: apply softmax first.",
    ranges.LARGEST_WEIGHT: "Every choice in a row was masked out: leave at least one.",
    ranges.RATE: "Keep the rate from going negative, for instance with softplus or exp.",
    ranges.FIRST_OFFSET: "Offsets are where the bags start: 0, then the running total of the lengths before each.",
    ranges.OFFSET: "Offsets are where the bags start: 0, then the running total of the lengths before each.",
    ranges.BAG_LENGTH: "Offsets are where the bags start, not their lengths: take the running total.",
    ranges.MASK_COUNT: "Give the source one element for each that the mask selects: count placeholders and features.",
    ranges.REPEAT: "Keep the repeat counts from going negative.",
    ranges.REPEAT_TOTAL: "Make output_size the sum of the repeats, or leave it out.",
    ranges.ASSERTION: "Find out why the condition on that line does not hold.",
}


class NanAdvice(NamedTuple):
    """The next step for a NaN or an infinity, if the regular expression `ops` matches the op and the origin `fits`."""

    ops: str
    advice: str
    fits: Callable[[NanOrigin], bool] = lambda _: True


_OVERFLOW = "It is an overflow: the op's inputs were finite, but its result is too large"
# The first row that fits counts.
NAN_ADVICE = (
    NanAdvice(
        ".*",
        "Look at eps and the learning rate. In float16 an eps of 1e-8 rounds to 0: keep the weights in float32.",
        lambda origin: origin.phase == "optimizer",
    ),
    NanAdvice(
        ".*",
        "That infinity is meant, as in a mask, but reaches the loss: leave those places out of it, or use a large "
        "finite number.",
        lambda origin: origin.on_purpose,
    ),
    NanAdvice(
        "exp|exp2|expm1|sinh|cosh",
        "It is an overflow: subtract the largest value first, clamp the input, or use logsumexp or softplus.",
    ),
    NanAdvice(
        ".*",
        f"{_OVERFLOW} for float16, which ends at 65504. Compute this part in float32, or use bfloat16.",
        lambda origin: origin.overflowed and origin.is_half,
    ),
    NanAdvice(
        ".*",
        f"{_OVERFLOW}. Look at the scale of the data; if the values grew from step to step, lower the learning rate.",
        lambda origin: origin.overflowed,
    ),
    NanAdvice(
        "(std|var)(_mean)?",
        "The standard deviation or variance of one element is NaN, and it got only one: leave out such a batch "
        "(drop_last=True), or pass correction=0.",
        lambda origin: origin.reduced == 1,
    ),
    NanAdvice(
        "mean|median|(std|var)(_mean)?|.*_loss|binary_cross_entropy.*",
        "Its input is empty, and a mean over nothing is NaN: handle the case in which the mask selects no element.",
        lambda origin: origin.reduced == 0,
    ),
    NanAdvice("nll_loss.*", "A mean over nothing gives this, as when every label is ignored: leave such samples out."),
    NanAdvice(
        ".*(softmax|attention|logsumexp).*", "A row in which every place is masked gives this: leave at least one open."
    ),
    NanAdvice(
        "sqrt|rsqrt|pow",
        "A negative number has no root, and 0 no negative power: clamp the input to a small epsilon or more.",
        lambda origin: origin.phase != "backward",
    ),
    NanAdvice(
        "sqrt|rsqrt|pow|std|hypot|(linalg_vector_)?norm|.*dist",
        "At 0 a root's slope is infinite, and below 0 it has no value: add a small epsilon inside it.",
    ),
    NanAdvice(
        "x?log(2|10|y)?", "Keep the input above 0, with an epsilon or a clamp; or use log_softmax or logsigmoid."
    ),
    NanAdvice("log1p", "Keep the input above -1, with a clamp."),
    NanAdvice("logit", "Keep the input inside 0 and 1: pass eps."),
    NanAdvice(
        "div|reciprocal|addcdiv|fmod|remainder",
        "It is a division by 0: keep the divisor away from 0, with an epsilon or clamp_min.",
    ),
    NanAdvice("acos|asin|atanh|erfinv", "Clamp the input to just inside -1 and 1."),
    NanAdvice("acosh", "Clamp the input to just above 1."),
    NanAdvice("atan2|angle", "The angle has no slope at the origin: add a small epsilon to one coordinate."),
    NanAdvice(
        "linalg_(svd|eigh?)",
        "Its gradient divides by the differences of the singular values or eigenvalues: add noise to equal ones.",
    ),
    NanAdvice(
        "mul|add|sub|sum|mean|b?mm|addmm",
        "0 times infinity is NaN, and so is infinity minus infinity: mask with masked_fill or torch.where, or with a "
        "large finite number.",
    ),
    NanAdvice(".*", "Look at the range of that op's inputs."),
)


def advice_for(violation: Violation, op: str) -> list[str]:
    """Return the next steps for a violation, the likeliest first."""
    kind, value = violation.range.kind, violation.value
    if math.isnan(value):
        return ["The NaN was made before this op: look for NaN in the data, a division by 0, or weights that diverged."]
    if kind is ranges.PROBABILITY:
        if op == "binary_cross_entropy":
            return ["These look like logits: use BCEWithLogitsLoss, or apply a sigmoid first."]
        return ["Apply a sigmoid first, or clamp the probabilities to between 0 and 1."]
    if kind in _BY_KIND:
        return [_BY_KIND[kind]]
    values = None if violation.values is None else compact(violation.values).cpu().long()
    size = violation.range.size
    if size == 0:
        return ["The tensor is empty along that dimension, so no index fits: find out why it has no rows."]
    if size is None or value < 0 or (value in _IGNORE_VALUES and value > 2 * size):
        return [_stray_value(int(value), violation, op)]
    if op in ("scatter", "scatter_") and values is not None and values.shape[1:] == (1,):
        guess = f"With one index for each row this is probably a one-hot encoding, and it got label {int(value)}"
        return [f"{guess}; it takes 0 to {size - 1}.", *_class_past_the_end(int(value), size, values)]
    if kind is ranges.INDEX:
        return [_index_past_the_end(int(value), size, values, op)]
    return _class_past_the_end(int(value), size, values)


def advice_for_nan(origin: NanOrigin) -> str:
    """Return the next step for a NaN or an infinity that an op has made."""
    return next(row.advice for row in NAN_ADVICE if re.fullmatch(row.ops, origin.op.strip("_")) and row.fits(origin))


def _stray_value(value: int, violation: Violation, op: str) -> str:
    """Return the advice for a value that is negative, or looks like a marker for "ignore this"."""
    if value not in _IGNORE_VALUES:
        return "Negative values are not allowed here: look for a subtraction, an overflow or a marker for missing data."
    marker = f"{value} is a common ignore value"
    if violation.range.ignored is not None:
        return f"{marker}, but this loss ignores {violation.range.ignored}: pass ignore_index={value}."
    return f"{marker}, but {op} ignores nothing: replace it with 0 before this line, and mask those places afterwards."


def _index_past_the_end(value: int, size: int, values: Tensor | None, op: str) -> str:
    start, rows = _start_of_count(values), value + 1
    if start is not None and start < size:
        remedy = f"cut sequences to {size - start}, or enlarge the table to {rows}"
        return f"The indices count {start}, {start + 1}, {start + 2}, ... so they are positions: {remedy}."
    if "embedding" in op:
        return (
            f"The id is past the vocabulary that the table was made for: give it at least {rows} rows. "
            "After adding tokens to a tokenizer, call model.resize_token_embeddings(len(tokenizer))."
        )
    if value == size:
        return f"The index is one past the end: if the indices count from 1, subtract 1; else {rows} rows are needed."
    return f"The index was made for a larger tensor, of at least {rows}: check that the two belong together."


def _start_of_count(values: Tensor | None) -> int | None:
    """Return where the values start, if along some dimension they count up by one to the largest."""
    if values is None or not values.dim():
        return None
    largest_at = (values == values.max()).nonzero()[0].tolist()
    for dimension, last in enumerate(largest_at):
        run = values[(*largest_at[:dimension], slice(last + 1), *largest_at[dimension + 1 :])]
        # A count that starts high could be any sorted ids; padded models start theirs at 1 or 2.
        if len(run) >= _MIN_COUNT_LENGTH and int(run[0]) <= 2 and bool((run.diff() == 1).all()):
            return int(run[0])
    return None


def _class_past_the_end(value: int, size: int, values: Tensor | None) -> list[str]:
    enlarge = f"there are more than {size} classes: give the model at least {value + 1} outputs"
    if value == size and (values is None or not bool((values == 0).any())):
        return [
            f"The labels seem to count from 1, and must count from 0: subtract 1, to get 0 to {size - 1}.",
            f"If 0 is a label too, {enlarge}.",
        ]
    return [f"If {value} is a real label, {enlarge}. Otherwise correct it, or renumber the labels from 0 without gaps."]
