"""Choosing the gradients to check, where one backward pass serves several optimizers."""

import weakref

from torch import Tensor
from torch.optim import Optimizer

from relight.loop.listener import Update
from relight.loop.models import ModelRegistry
from relight.torch_utils import compat
from relight.torch_utils.modules import parameters_of


class SharedGradients:
    """Widens the first optimizer's check to every gradient that the pass wrote, so that none steps on a bad batch."""

    def __init__(self, models: ModelRegistry) -> None:
        self.waiting: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # have gradients written since their last step
        self._models = models
        self._checked: set[int] = set()
        self._before_backward: dict[int, tuple[int, int]] = {}
        self._under_a_scaler: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def add_waiting(self, optimizers: list[Optimizer]) -> None:
        self.waiting.update(optimizers)

    def note_backward(self) -> None:
        """Remember the gradients, to tell later which of them this pass wrote to."""
        if len(self._models.optimizers) > 1:
            self._before_backward = {id(parameter): _version(parameter) for parameter in self._models.parameters}

    def note_update(self, update: Update) -> None:
        self.waiting.discard(update.optimizer)
        if update.scaled:
            self._under_a_scaler.add(update.optimizer)

    def already_checked(self, optimizer: Optimizer) -> bool:
        """Return whether an earlier optimizer's check has covered all of this one's gradients."""
        gradients = [parameter.grad for parameter in parameters_of(optimizer)]
        return self._checked.issuperset(id(gradient) for gradient in gradients if gradient is not None)

    def take_for_check(self, update: Update) -> list[Tensor]:
        """Return the optimizer's own parameters, and those of the others that the last backward pass wrote to."""
        found = parameters_of(update.optimizer)
        others = [other for other in self._models.optimizers if other is not update.optimizer]
        for other in others if update.passes and not update.in_backward else ():
            written = [item for item in parameters_of(other) if _version(item) != self._before_backward.get(id(item))]
            if update.scaled or other not in self._under_a_scaler:
                found = list({id(parameter): parameter for parameter in (*found, *written)}.values())
            if written:
                self.waiting.add(other)
        self._checked = {id(parameter.grad) for parameter in found} if others else set()
        return found


def _version(parameter: Tensor) -> tuple[int, int]:
    """Return numbers that change whenever the parameter's gradient is replaced or written to."""
    gradient = parameter.grad
    return (0, 0) if gradient is None else (id(gradient), compat.version(gradient))
