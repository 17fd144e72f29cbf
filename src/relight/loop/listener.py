"""The events of the training loop, and the one decision that it asks for.

Listeners are plain method calls. They run in every step, where a queue or an event bus would cost too much.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from relight.loop.data.batches import Batch, CandidateBatches
from relight.torch_utils.callsite import CallSite
from relight.util.weak import WeakMap


@dataclass(slots=True)
class BackwardPass:
    """A backward pass whose gradients no update has used yet."""

    losses: Sequence[Tensor | float]
    site: CallSite
    batches: CandidateBatches
    by_hand: bool  # `autograd.grad`: the script holds the gradients itself
    rewritten: bool = False  # the script has written to its gradients before the next pass, as by zeroing them


@dataclass(slots=True)
class GraphContent:
    """What of a training step was captured in a CUDA graph."""

    has_backward: bool = False
    optimizers: WeakMap[Optimizer, bool] = field(default_factory=WeakMap)  # each with whether a GradScaler steps it
    afterwards: list[Callable[[], object]] = field(default_factory=list)  # They hand in the checks of compiled code.


@dataclass(slots=True)
class Update:
    """An optimizer step that is about to be applied, as the gate is asked about it."""

    optimizer: Optimizer
    passes: list[BackwardPass]
    begins_round: bool  # no other optimizer has stepped on this batch before it
    scaled: bool  # a GradScaler deals with overflow
    in_backward: bool  # it steps inside the backward pass, so other optimizers' gradients are not ready
    graph: GraphContent | None  # if it is part of the replay of a CUDA graph


class GradientSizes(NamedTuple):
    """How large an update's gradients were, as the gate's check has found them."""

    parameters: list[int]  # their ids
    sizes: list[float]
    are_norms: bool  # or else the largest magnitudes, which a verdict on the device uses since they cannot overflow


@dataclass(slots=True)
class Verdict:
    """The gate's answer for an update that does not stop the run."""

    skip: bool
    loss: float  # the sum over the update's backward passes; NaN if unknown
    gradients: GradientSizes | None = None
    gradient_norm: float = math.nan
    is_open: bool = False  # The device decides, and `on_late_verdict` will tell how.


class LoopListener:
    """Receives the loop's events from the tracker. `step` is the number of steps passed.

    The methods from `on_batch_boundary` to `on_step` stand in the order in which one step calls them.
    """

    def on_optimizer(self, optimizer: Optimizer) -> None:
        """The script has made an optimizer."""

    def on_batch_boundary(self, step: int, *, may_save: bool) -> None:
        """The script asks for a batch, and no gradients are pending.

        `may_save` is False in a validation, for which the script may have swapped its weights, and under a `Run`, which
        picks its own moments.
        """

    def on_batch(self, step: int, batch: Batch) -> None:
        """The script has received a batch from a DataLoader."""

    def on_pass_end(self) -> None:
        """A DataLoader has run out of batches."""

    def on_any_backward(self) -> None:
        """A backward pass is about to run, whether or not anything is trained."""

    def on_backward(self, outputs: Sequence[Tensor]) -> None:
        """A backward pass from `outputs` is about to run, and there is an optimizer."""

    def on_before_update(self, step: int) -> None:
        """The gate is about to check an update, and the weights may change from here on."""

    def on_verdict(self, verdict: Verdict) -> None:
        """The gate has passed or skipped the update."""

    def on_stop(self) -> None:
        """The gate has undone the step, and raises an error that the script may catch."""

    def on_update(self, optimizer: Optimizer) -> None:
        """An optimizer has stepped. With several optimizers, only one of them counts as a step."""

    def on_step(self, step: int, loss: float) -> None:
        """The step count has risen."""

    def on_late_verdict(self, verdict: Verdict) -> None:
        """The gate has read an open verdict: at the next check at the latest."""

    def on_cell_end(self) -> None:
        """A notebook's cell has ended. Let go of whatever would keep the script's data alive."""

    def on_resume(self, step: int) -> None:
        """A `Run` is back where its snapshot was taken."""
