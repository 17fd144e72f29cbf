"""What each micro-batch's loss has to be multiplied by, so that their gradients add up to the batch's."""

import math
from dataclasses import dataclass

from torch import Tensor

from relight.microbatch.loss_graph import Terms, terms_of
from relight.microbatch.slicing import UnknownReduction

_COUNT_TOLERANCE = 1e-3
_TOLERANCE = 2e-2  # for 16 bits and TF32
_TOLERANCE_OF_A_RANDOM_SUM = 0.5  # A mean that was taken for a sum is off by 1.
_ROUNDING = 1e-5
_UNEVEN_TERMS = "the terms of its loss divide by different counts, so no one weight is right for a piece"


@dataclass(frozen=True, kw_only=True)
class LossProbe:
    """The value and the terms of the loss of some rows, without its graph."""

    rows: int
    loss: float
    terms: Terms

    @classmethod
    def of(cls, loss: Tensor, rows: range) -> "LossProbe":
        return cls(rows=len(rows), loss=loss.item(), terms=terms_of(loss))

    @property
    def has_loss(self) -> bool:
        return math.isfinite(self.loss) and self.loss != 0

    @property
    def counts(self) -> list[float]:
        """What the terms divide by. Rows without labels count 0, even where the script keeps its divisor off 0."""
        terms = [term for term in self.terms.of_batch if math.isfinite(term.count)]
        return [0 if term.by_one and self.loss == 0 else term.count for term in terms]

    @property
    def has_count(self) -> bool:
        return any(self.counts) or not self.counts

    @property
    def looks_like_a_sum(self) -> bool:
        terms = self.terms.of_batch
        return bool(terms) and not any(term.averaged or term.divided for term in terms)

    @property
    def looks_like_a_mean(self) -> bool:
        return all(term.averaged for term in self.terms.of_batch)

    def weight_against(self, reference: "LossProbe") -> float:
        """Return the weight of these rows in a mean, if that of `reference`, which has a count, is 1."""
        counts, units = self.counts, reference.counts
        if not counts and not units:
            return self.rows / reference.rows
        if len(counts) == len(units):
            pairs = [pair for pair in zip(counts, units, strict=True) if any(pair)]
        else:  # The loss has a term for each sample.
            pairs = [(count, unit) for count in set(counts) for unit in set(units)]
        ratios = [count / unit if unit else math.nan for count, unit in pairs]
        if not ratios or not all(is_same_count(ratio, ratios[0]) for ratio in ratios):
            raise UnknownReduction(_UNEVEN_TERMS)
        return ratios[0]


def is_same_count(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=_COUNT_TOLERANCE)


def adds_up(first: LossProbe, second: LossProbe, both: LossProbe, *, repeatable: bool) -> bool:
    """Return whether the loss of `both` is the sum of its two uneven parts' losses, and not their weighted mean.

    Raises UnknownReduction if it is neither. A loss is not `repeatable` if it is random, or depends on the batch in a
    way that the user is told of.
    """
    if not both.has_loss:
        return both.looks_like_a_sum
    if first.rows != second.rows and _pairs_the_rows(first, second):
        raise UnknownReduction("its loss compares the rows with each other, as a contrastive loss does")
    parts = [(weight, part.loss) for part in (first, second) if (weight := part.weight_against(both))]
    added = all(is_same_count(weight, 1) for weight, _ in parts) and (len(parts) == 2 or both.looks_like_a_sum)
    if added and both.terms.has_constant:
        raise UnknownReduction("its loss adds a term of the weights alone to a sum over the rows; make that sum a mean")
    total = sum(weight for weight, _ in parts)
    expected = sum(loss * (1 if added else weight / total) for weight, loss in parts)
    scale = max(abs(both.loss), *(abs(loss) for _, loss in parts), 0.0)
    tolerance = _TOLERANCE if repeatable else _TOLERANCE_OF_A_RANDOM_SUM if added else math.inf
    if abs(expected - both.loss) > tolerance * scale + _ROUNDING:
        raise UnknownReduction(
            f"its loss is {both.loss:.6g} for {both.rows} rows, but {expected:.6g} when put together from two parts"
        )
    return added


def _pairs_the_rows(first: LossProbe, second: LossProbe) -> bool:
    """Return whether a term has two dimensions that grow with the rows."""
    for one, other in zip(first.terms.of_batch, second.terms.of_batch, strict=False):
        sizes = zip(one.shape, other.shape, strict=False)
        if sum(size * second.rows == other_size * first.rows for size, other_size in sizes) > 1:
            return True
    return False
