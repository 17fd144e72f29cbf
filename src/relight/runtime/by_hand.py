"""Following a loop that updates its weights by hand."""

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from torch import Tensor, nn

from relight.guard.gate.gate import Gate
from relight.loop.hand_update import HandUpdate, WeightMarks
from relight.loop.tracker import LoopTracker
from relight.torch_utils import compat
from relight.torch_utils.autograd_graph import leaf_of, nodes_from
from relight.torch_utils.callsite import optimizer_steps_under_way
from relight.torch_utils.cuda import may_sync
from relight.torch_utils.modules import distinct, is_dense, parameters_of
from relight.torch_utils.warn_once import WarnOnce

if TYPE_CHECKING:
    from torch.autograd.graph import Node

_SEARCHED_EVERY = 64  # backward passes, once that many have been searched in a row


class UpdatesByHand:
    """Takes a change of the weights after a backward pass for a step, as long as no optimizer has taken one.

    No hook announces such an update. So the gate checks right after the backward pass, and the step is counted when it
    shows: at the next batch or backward pass. The gate begins only once a first update has shown that this is training.
    """

    def __init__(self, loop: LoopTracker, gate: Gate) -> None:
        self._loop, self._gate = loop, gate
        self.is_counted_elsewhere: Callable[[], object] = lambda: False  # A `Run` counts its batches.
        self._update: HandUpdate | None = None
        self._marks: WeightMarks | None = None  # of the weights after the last backward pass
        self._passes = 0  # since the first, or since the weights were replaced
        self._was_skipped = self._shows_writes = False
        self._counted = 0
        self._warn_once = WarnOnce("Following the updates by hand")
        loop.set_unannounced_updates(self._notice, self._has_updated)

    def may_apply(self) -> bool:
        """Return whether the script may be updating by hand. It is not while an optimizer of its own is in use."""
        main = self._loop.main_optimizer
        if main is not None and main is not self._update:
            return False
        return not (compat.in_function_transform() or optimizer_steps_under_way())

    def forget(self) -> None:
        """Stop following the weights, as when an optimizer is about to change them."""
        self._update, self._marks, self._passes = None, None, 0

    def take_back_steps(self) -> None:
        """Leave the updates so far out of the count. Before a `Run` they are preparation, and no steps of its own."""
        self.forget()
        if self._counted:
            self._loop.set_step(max(0, self._loop.step - self._counted))
        self._counted = 0

    @may_sync
    def after_backward(self, outputs: Sequence[Tensor]) -> None:
        seen: set[Node] = set()
        nodes = (node for output in outputs for node in nodes_from(output.grad_fn, seen))
        self._follow(lambda: [leaf for node in nodes if (leaf := leaf_of(node)) is not None])

    @may_sync
    def after_grad(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        """Do the same for `autograd.grad`. The gate looks for gradients in `.grad`, so they are put there meanwhile."""
        pairs = [pair for pair in zip(inputs, gradients, strict=False) if pair[0].is_leaf and pair[1] is not None]
        if not pairs or any(gradient.requires_grad or gradient.shape != weight.shape for weight, gradient in pairs):
            return
        before = [(weight, weight.grad) for weight, _ in pairs]
        try:
            for weight, gradient in pairs if self._update else ():
                weight.grad = gradient
            self._follow(lambda: [weight for weight, _ in pairs])
        finally:
            for weight, own in before:
                weight.grad = own

    def count_last_update(self) -> None:
        """Count an update that has yet to show, for a script that is ending. No listener acts on it any more."""
        with self._warn_once:
            if self._has_updated():
                self._marks = None
                self._loop.set_step(self._loop.step + 1)

    def _follow(self, leaves: Callable[[], list[Tensor]]) -> None:
        """Check the gradients of a backward pass that has just ended, and remember the weights."""
        with self._warn_once:
            self._passes += 1
            weights = parameters_of(self._update) if self._update else []
            # An optimizer that has yet to step is mostly waiting for an accumulation to end.
            is_awaited = not self._update and self._loop.pending_passes >= self._passes
            if not is_awaited and (self._passes <= _SEARCHED_EVERY or not self._passes % _SEARCHED_EVERY):
                weights = distinct([*weights, *filter(is_dense, leaves())])
            if self._update:
                self._check(self._update)
            if weights:
                self._marks = WeightMarks(weights, by_value=not self._shows_writes)

    def _check(self, update: HandUpdate) -> None:
        self._gate.begin_step()
        self._loop.begin_update(update, scaled=False)
        self._loop.leave_update()
        self._was_skipped |= self._gate.skips.skipping
        self._gate.rollback.before_update_by_hand(update, is_good=not self._gate.has_trial)

    @may_sync
    def _notice(self) -> None:
        """Count the update since the last backward pass, if there was one. Raises if it has spoiled the weights."""
        if (marks := self._marks) is None:
            return
        with self._warn_once:
            self._marks = None
            changed, was_skipped, self._was_skipped = marks.changed(), self._was_skipped, False
            self._shows_writes = bool(marks.written()) or (self._shows_writes and not changed)
            if not (changed or was_skipped or self._gate.has_trial):
                self._marks = marks if self._update else None  # The update may yet come.
                return
            # An update too small to show, as of a bias before a norm, may yet spoil a parameter. Inputs are left out.
            update = self._adopt(distinct([*changed, *(one for one in marks.weights if type(one) is nn.Parameter)]))
            self._gate.end_step()
            if (changed or was_skipped) and not self.is_counted_elsewhere():
                self._counted += 1
                self._loop.end_update(update)

    def _has_updated(self) -> bool:
        return bool(self._update and self._marks and not self.is_counted_elsewhere() and self._marks.changed())

    def _adopt(self, weights: list[Tensor]) -> HandUpdate:
        """Return the stand-in for an optimizer, which now has these weights too."""
        update, this = self._update or HandUpdate(), weakref.ref(self)

        def on_loss(_reference: object) -> None:
            if (by_hand := this()) is not None:
                by_hand._end_training()

        if update.add_weights(weights, on_loss):
            self._loop.models.uses.discard(update)  # So that the search for its models is done again.
            self._loop.register_optimizer(update)
        if self._update is None:
            self._update = update
            self._loop.announce_update()
        return update

    def _end_training(self) -> None:
        """Let go of weights that the script has freed. Their last update can no longer be seen, and is assumed."""
        if self._update and self._marks and not self.is_counted_elsewhere():
            self._counted += 1
            self._loop.set_step(self._loop.step + 1)
        self.forget()
