"""Choosing the gradients to check, where one backward pass serves several optimizers."""

from torch import Tensor
from torch.optim import Optimizer

from relight.loop.listener import Update
from relight.loop.tracker import LoopTracker
from relight.torch_utils import compat
from relight.torch_utils.modules import distinct, parameters_of
from relight.torch_utils.overrides import may_change_gradients
from relight.util.weak import WeakSet


class SharedGradients:
    """Widens the first optimizer's check to every gradient that the pass wrote, so that none steps on a bad batch.

    Some of those are `undecided`: their optimizer has yet to take its first step, or its own code may repair them. One
    that has missed the first round is left out.
    """

    def __init__(self, loop: LoopTracker) -> None:
        self.waiting: WeakSet[Optimizer] = WeakSet()  # have gradients written since their last step
        self.undecided: set[int] = set()  # the ids of parameters in the last check
        self._loop = loop
        self._checked: set[int] = set()
        self._before_backward: dict[int, tuple[int, int]] = {}
        self._under_a_scaler: WeakSet[Optimizer] = WeakSet()

    def note_backward(self) -> None:
        """Remember the gradients, to tell later which of them this pass wrote to."""
        if len(self._loop.models.uses) > 1:
            self._before_backward = {id(parameter): _version(parameter) for parameter in self._loop.parameters}

    def note_update(self, update: Update) -> None:
        self.waiting.discard(update.optimizer)
        if update.scaled:
            self._under_a_scaler.add(update.optimizer)

    def already_checked(self, optimizer: Optimizer) -> bool:
        """Return whether an earlier optimizer's check has covered all of this one's gradients."""
        gradients = [id(parameter.grad) for parameter in parameters_of(optimizer) if parameter.grad is not None]
        return self._checked.issuperset(gradients) and not (gradients and may_change_gradients(optimizer))

    def forget_checked(self) -> None:
        self._checked = set()

    def take_for_check(self, update: Update) -> list[Tensor]:
        """Return the optimizer's own parameters, and those of the others that the last backward pass wrote to."""
        found, uses = parameters_of(update.optimizer), self._loop.models.uses
        others = [other for other in self._loop.optimizers if other is not update.optimizer] if len(uses) > 1 else []
        self.undecided = set()
        for other in others if update.passes and not update.in_backward else ():
            written = [item for item in parameters_of(other) if _version(item) != self._before_backward.get(id(item))]
            is_in_use = uses[other].stepped or not uses[update.optimizer].stepped
            if is_in_use and (update.scaled or other not in self._under_a_scaler):
                found = distinct([*found, *written])
                if not uses[other].stepped or may_change_gradients(other):
                    self.undecided.update(set(map(id, written)) - set(map(id, parameters_of(update.optimizer))))
            if written:
                self.waiting.add(other)
        self._checked = {id(parameter.grad) for parameter in found} if others else set()
        return found


def _version(parameter: Tensor) -> tuple[int, int]:
    """Return numbers that change whenever the parameter's gradient is replaced or written to."""
    gradient = parameter.grad
    return (0, 0) if gradient is None else (id(gradient), compat.version(gradient))
