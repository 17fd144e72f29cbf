"""Checks that updates move the weights."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from relight.health.checks.base import Check, Finding, Observed
from relight.health.sampling import has_dense_gradient, sample_of, thinned_out
from relight.torch_utils.finite import read_scalars
from relight.torch_utils.modules import learning_rate_of, parameters_of
from relight.util.format import listed

_STEPS_AT_ZERO = 50
_STEPS_AT_ZERO_FROM_START = 500  # A warm-up by epochs spends its first at 0.
_SHARE_AT_ZERO = 0.05  # A schedule may end a little early.
_SAMPLE = 128
_MOST_STUCK, _MANY_STUCK = 0.6, 0.25


class RateIsZero(Check):
    """Finds a learning rate that is 0 in all groups, for long."""

    name = "learning-rate-zero"

    def __init__(self, observed: Observed) -> None:
        super().__init__(observed)
        self._steps = self._at_zero = self._since = 0

    def on_update(self, optimizer: Optimizer) -> None:
        self._steps += 1
        if learning_rate_of(optimizer) or any(_rates_of(optimizer)):  # The first group mostly settles it.
            self._at_zero, self.finding = 0, None
            return
        self._since = self._since if self._at_zero else self.observed.loop.step - 1
        self._at_zero += 1
        from_start = self._at_zero == self._steps
        patience = _STEPS_AT_ZERO_FROM_START if from_start else max(_STEPS_AT_ZERO, _SHARE_AT_ZERO * self._steps)
        if self._at_zero >= patience:
            self.finding = self._describe()

    def on_end(self) -> None:
        if self._at_zero and self._at_zero >= self._steps / 4:
            self.finding = self._describe()

    def _describe(self) -> Finding:
        if self._at_zero == self._steps:
            cure = "A warm-up schedule starts at 0: call scheduler.step() after each optimizer.step()."
        else:
            cure = "The schedule has run out. Give the scheduler the run's number of optimizer steps, and step it "
            cure += "once for each of them, or once an epoch if it counts epochs."
        summary = (
            f"The learning rate has been 0 since step {self._since}, for {self._at_zero} steps, so nothing is learned."
        )
        return Finding(summary=summary, cure=cure, is_bug=True, step=self._since)


class UpdatesRoundAway(Check):
    """Finds 16-bit weights that have a gradient, and have not moved from one inspection to the next."""

    name = "updates-round-away"

    def __init__(self, observed: Observed) -> None:
        super().__init__(observed)
        self._before: dict[int, Tensor] = {}
        self._rates: list[float] = []
        self._is_ruled_out = False

    def inspect(self, optimizer: Optimizer) -> None:
        weights = [each for each in parameters_of(optimizer) if each.dtype in (torch.bfloat16, torch.float16)]
        weights = [each for each in weights if has_dense_gradient(each)]
        weights = [] if self._is_ruled_out else thinned_out(weights)
        before, self._before = self._before, {id(each): sample_of(each, _SAMPLE) for each in weights}
        rates, self._rates = self._rates, _rates_of(optimizer)
        is_warming_up = any(now > then for then, now in zip(rates, self._rates, strict=False))
        if is_warming_up or not any(self._rates) or not (weights := [each for each in weights if id(each) in before]):
            return
        counts = read_scalars([self._counts(each, before[id(each)]) for each in weights])
        shares = [
            (each, stuck / due) for each, stuck, due in zip(weights, counts[::2], counts[1::2], strict=True) if due
        ]
        share = sum(part * each.numel() for each, part in shares) / (sum(each.numel() for each, _ in shares) or 1)
        # Any schedule's last updates are too small, so one look at the full rate settles it.
        self._is_ruled_out = share < _MOST_STUCK
        stuck = [each for each, part in shares if part >= min(share, _MOST_STUCK) or part == 1]
        stuck = stuck if share >= _MANY_STUCK else [each for each, part in shares if part == 1]
        self.finding = self._describe(stuck, share, optimizer) if stuck else None

    def _counts(self, weight: Tensor, before: Tensor) -> Tensor:
        """Return how many of the sampled elements that have a gradient are unchanged, and how many have one."""
        assert weight.grad is not None
        has_gradient = sample_of(weight.grad, _SAMPLE) != 0
        return torch.stack([(has_gradient & (self._before[id(weight)] == before)).sum(), has_gradient.sum()])

    def _describe(self, stuck: list[Tensor], share: float, optimizer: Optimizer) -> Finding:
        names, dtype = self.observed.names_of(stuck), str(stuck[0].dtype).removeprefix("torch.")
        return Finding(
            summary=f"About {share:.0%} of the {dtype} weights do not change, above all in {listed(names)}: "
            f"at a learning rate of {max(self._rates):.3g}, their updates are too small for 16 bits.",
            cure="Keep the trained weights in float32 and compute under torch.autocast, or use an optimizer with "
            "stochastic rounding or Kahan summation.",
            # Another optimizer may be adding up what has been rounded away.
            is_bug=share >= _MOST_STUCK and type(optimizer).__module__.startswith("torch.optim."),
            module=names[0],
        )


def _rates_of(optimizer: Optimizer) -> list[float]:
    return [learning_rate_of(optimizer, at) for at in range(len(optimizer.param_groups))]
