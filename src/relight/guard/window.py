"""The accumulation window: everything that the next update will be made of."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.autograd.graph import Node

from relight.guard import gradients, torch_private
from relight.guard.batches import InHand
from relight.guard.bounds import Number
from relight.guard.graph import nodes_from
from relight.guard.ledger import Ledger, read_scalars
from relight.guard.models import has_values
from relight.guard.offence import Offence
from relight.guard.site import Site

_MOST_PASSES = 4096


@dataclass(slots=True)
class Backward:
    losses: Sequence[Tensor | float]
    site: Site
    batches: InHand
    by_hand: bool  # `autograd.grad`: the script holds the gradients itself


@dataclass(slots=True, kw_only=True)
class Findings:
    offence: Offence | None = None
    loss: Number | None = None  # the first that is not finite
    spoiled: list[Tensor] = field(default_factory=list)  # parameters whose gradients are not finite
    passes: list[Backward] = field(default_factory=list)  # those with such a loss if there are any, else all
    weights_finite: bool = False  # only if they were looked at


class Window:
    def __init__(self) -> None:
        self.ledger = Ledger()
        self.offence: Offence | None = None  # one that was read early, and that the next update must answer for
        self.loss = math.nan  # of the window that was closed last: the sum over its backward passes
        self.loss_scale: Tensor | None = None  # a GradScaler's, if it has scaled this window's losses
        self._passes: list[Backward] = []
        self._forgiven: list[tuple[Offence, range]] = []

    @property
    def has_backward(self) -> bool:
        return bool(self._passes)

    @property
    def is_empty(self) -> bool:
        return not (self._passes or self.ledger or self.offence)

    def note_backward(self, outputs: Sequence[Tensor], site: Site, batches: InHand, *, by_hand: bool) -> None:
        if self._forgiven and self.offence is None:
            self.offence = _offence_behind(outputs, self._forgiven)
        losses = [] if by_hand else [_present_value(each) for each in outputs if _is_loss(each)]
        self._passes.append(Backward(losses, site, batches, by_hand))
        del self._passes[:-_MOST_PASSES]

    def read_ledger(self) -> None:
        offence, _ = self.ledger.settle()
        self.offence = self.offence or offence

    def forgive(self) -> None:
        """No gradient holds the offence so far. It counts again if a later backward pass reaches back to it."""
        if self.offence:
            nodes = range(self.offence.scene.first_node, torch_private.next_node_number())
            self._forgiven = [*self._forgiven[-_MOST_PASSES:], (self.offence, nodes)]
        self.offence = None

    def discard_passes(self) -> None:
        """The script has thrown the parameters' gradients away."""
        self._passes = [each for each in self._passes if each.by_hand]

    def take_passes(self) -> list[Backward]:
        passes, self._passes = self._passes, []
        return passes

    def set_passes(self, passes: list[Backward]) -> None:
        self._passes = passes[-_MOST_PASSES:]

    def close(self, parameters: list[Tensor], *, with_weights: bool = False) -> Findings:
        """Examine the window, with one sync if all is well, and start the next."""
        passes, early = self._passes, self.offence
        self._passes, self.offence, self._forgiven = [], None, []
        losses = [loss for each in passes for loss in each.losses]
        scale, self.loss_scale = 1.0 if self.loss_scale is None else self.loss_scale, None
        with torch.set_grad_enabled(False):
            totals = gradients.totals([each for parameter in parameters if (each := parameter.grad) is not None])
            weights = gradients.totals(filter(has_values, parameters)) if with_weights else []
            offence, (factor, *numbers) = self.ledger.settle([scale, *losses, *totals, *weights])
        of_losses, of_totals = numbers[: len(losses)], numbers[len(losses) :][: len(totals)]
        self.loss = sum(of_losses) / factor if losses and factor else math.nan
        weights_finite = with_weights and all(map(math.isfinite, numbers[-len(weights) :]))
        if early or offence:
            return Findings(offence=early or offence, weights_finite=weights_finite)
        if all(map(math.isfinite, numbers)):
            return Findings(passes=passes, weights_finite=weights_finite)
        owners = [each for each in passes for _ in each.losses]
        bad = [(each, number) for each, number in zip(owners, of_losses, strict=True) if not math.isfinite(number)]
        return Findings(
            loss=bad[0][1] if bad else None,
            spoiled=[] if all(map(math.isfinite, of_totals)) else _spoiled(list(filter(has_values, parameters))),
            passes=[each for each, _ in bad] or passes,
            weights_finite=weights_finite,
        )


def _spoiled(parameters: list[Tensor]) -> list[Tensor]:
    present = [(parameter, parameter.grad) for parameter in parameters if parameter.grad is not None]
    finite = read_scalars([gradients.finiteness(gradient) for _, gradient in present])
    return [parameter for (parameter, _), fine in zip(present, finite, strict=True) if not fine]


def _is_loss(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.numel() == 1 and tensor.is_floating_point() and not tensor.is_meta


def _present_value(loss: Tensor) -> Tensor | float:
    """The script may change the loss in place, and the next replay of a CUDA graph overwrites it."""
    if loss.is_cpu and not torch_private.in_dispatch_mode():  # A tracer would refuse to read a value.
        return loss.item()
    return loss.detach().reshape(()).clone()


def _offence_behind(outputs: Sequence[Tensor], forgiven: list[tuple[Offence, range]]) -> Offence | None:
    seen: set[Node] = set()
    numbers = [torch_private.node_number(node) for output in outputs for node in nodes_from(output.grad_fn, seen)]
    return next((offence for offence, nodes in forgiven if any(number in nodes for number in numbers)), None)
