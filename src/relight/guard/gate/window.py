"""The accumulation window: what the guarded ops have recorded since the last update, and its check in one sync."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import Node

from relight.attribution.ranges import Number
from relight.attribution.violation import Violation
from relight.guard.gate.pending_checks import Check, PendingChecks
from relight.loop.listener import BackwardPass, GradientSizes
from relight.torch_utils import compat, finite
from relight.torch_utils.autograd_graph import nodes_from
from relight.torch_utils.modules import has_values, is_trainable
from relight.torch_utils.warn_once import WarnOnce

Late = TypeVar("Late")
_MAX_DEFERRED = 4096


@dataclass(slots=True, kw_only=True)
class CheckResult:
    """What the check of a window has found. All is well if the first three fields are empty."""

    violation: Violation | None = None
    loss: Number | None = None  # the first that is not finite
    non_finite: list[Tensor] = field(default_factory=list)  # parameters whose gradients are not finite
    passes: list[BackwardPass] = field(default_factory=list)  # those with such a loss if there are any, else all
    weights_finite: bool = False  # only if they were looked at


class AccumulationWindow:
    """Holds the pending checks of one update. Only the gate uses it."""

    def __init__(self) -> None:
        self.pending = PendingChecks()
        self.loss = math.nan  # of the window that was closed last: the sum over its backward passes
        self.gradients: GradientSizes | None = None  # likewise
        self._violation: Violation | None = None  # one that was read early, and that the next update must answer for
        self._loss_scale: Tensor | None = None
        self._deferred: list[tuple[Violation, range]] = []
        self._warn_once = WarnOnce("Naming the gradients that are not finite")

    @property
    def is_empty(self) -> bool:
        return not (self.pending or self._violation)

    def has_checks_of(self, thread: int) -> bool:
        return self._violation is not None or self.pending.last_thread == thread

    def note_loss_scale(self, scale: Tensor | None) -> None:
        self._loss_scale = scale

    def note_backward(self, outputs: Sequence[Tensor]) -> None:
        """Bring back a deferred violation if this backward pass reaches what was computed from it."""
        if self._deferred and self._violation is None:
            seen: set[Node] = set()
            nodes = [compat.node_number(node) for output in outputs for node in nodes_from(output.grad_fn, seen)]
            reached = (violation for violation, span in self._deferred if any(node in span for node in nodes))
            self._violation = next(reached, None)

    def first_violation(self) -> Violation | None:
        """Read the pending checks, and return the window's first violation. Costs a sync if any are on a device."""
        violation, _ = self.pending.flush()
        self._violation = self._violation or violation
        return self._violation

    def take_violation(self) -> Violation | None:
        violation, self._violation = self.first_violation(), None
        return violation

    def defer_violation(self, violation: Violation) -> None:
        """Set aside a violation that no gradient holds yet. It counts again if a backward pass reaches back to it."""
        nodes = range(violation.context.first_node, compat.next_node_number())
        self._violation, self._deferred = None, [*self._deferred[-_MAX_DEFERRED:], (violation, nodes)]

    def close(
        self,
        passes: list[BackwardPass],
        parameters: list[Tensor],
        weights: list[Tensor],
        gradients: dict[int, Tensor] | None = None,
    ) -> CheckResult:
        """Check the ops, the losses, the gradients of `parameters`, and `weights`, and start the next window.

        If all is well, that takes one sync. If it raises, the ops are still to be answered for. `gradients` has them by
        their parameters' ids where `.grad` does not, and still with the loss's scale.
        """
        is_scaled, scale = self._loss_scale is not None, 1.0 if self._loss_scale is None else self._loss_scale
        self._loss_scale, self._deferred, self.loss, self.gradients = None, [], math.nan, None
        losses, are_scaled = [loss for backward in passes for loss in backward.losses], gradients is not None
        with torch.set_grad_enabled(False):
            if gradients is None:
                gradients = {id(each): gradient for each in parameters if (gradient := each.grad) is not None}
            order, norms = finite.norms(gradients.values())
            of_weights = finite.norms(filter(is_trainable, weights)).values if weights else []
            violation, (factor, *numbers) = self.pending.flush([scale, *losses, *norms, *of_weights])
        early, self._violation = self._violation, None
        of_losses, of_gradients = numbers[: len(losses)], numbers[len(losses) :][: len(order)]
        sizes = [norm / factor for norm in of_gradients] if are_scaled else of_gradients
        self.gradients = GradientSizes(list(map(list(gradients).__getitem__, order)), sizes, are_norms=True)
        self.loss = sum(of_losses) / factor if losses and factor else math.nan
        weights_finite = bool(weights) and all(map(math.isfinite, numbers[len(losses) + len(order) :]))
        if early or violation:
            return CheckResult(violation=early or violation, weights_finite=weights_finite)
        if all(map(math.isfinite, numbers)):
            return CheckResult(passes=passes, weights_finite=weights_finite)
        non_finite = [] if all(map(math.isfinite, of_gradients)) else self._non_finite(parameters, gradients)
        return replace(judge_losses(passes, of_losses, non_finite, is_scaled=is_scaled), weights_finite=weights_finite)

    def close_late(self, make: Callable[[list[Check], Tensor | None], Late]) -> Late | None:
        """Hand the checks and the loss's scale to `make`, and start the next window. Not if a violation is known."""
        if self._violation:
            return None
        late = make(checks := self.pending.ready(), self._loss_scale)
        self.pending.drop(checks)
        self._loss_scale, self._deferred, self.loss, self.gradients = None, [], math.nan, None
        return late

    def _non_finite(self, parameters: list[Tensor], gradients: dict[int, Tensor]) -> list[Tensor]:
        """Return the parameters behind a norm that is not finite. If they cannot be told, it stands for all."""
        pairs = [(each, gradients[id(each)]) for each in filter(has_values, parameters) if id(each) in gradients]
        are_finite: list[Number] = [False] * len(pairs)
        with self._warn_once:
            are_finite = finite.read_scalars([finite.finiteness(gradient) for _, gradient in pairs])
        return [parameter for (parameter, _), is_finite in zip(pairs, are_finite, strict=True) if not is_finite]


def judge_losses(
    passes: list[BackwardPass], losses: list[Number], non_finite: list[Tensor], *, is_scaled: bool
) -> CheckResult:
    """Return the result for the passes' losses, and for the parameters whose gradients are not finite."""
    owners = [backward for backward in passes for _ in backward.losses]
    bad = [(backward, loss) for backward, loss in zip(owners, losses, strict=True) if not math.isfinite(loss)]
    if not non_finite:  # The script has dealt with that pass, or it is an overflow for another optimizer's scaler.
        bad = [(one, loss) for one, loss in bad if not (one.rewritten or (is_scaled and math.isinf(loss)))]
    return CheckResult(loss=bad[0][1] if bad else None, non_finite=non_finite, passes=[one for one, _ in bad] or passes)
