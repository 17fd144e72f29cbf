"""Following the order in which a training's optimizers step, as a GAN's two take turns."""

import math

from torch.optim import Optimizer

from relight.torch_utils.modules import parameters_of


class OptimizerRounds:
    """A round begins with an update of the leading optimizer, and ends with the last update before its next."""

    def __init__(self) -> None:
        self.has_several_losses = False
        self.leading_loss = math.nan  # of the latest round
        self._leader = self._first_weight = self._latest = self._last = 0  # ids

    @property
    def is_complete(self) -> bool:
        """Whether no other optimizer is to come, which might still need the present weights for its backward pass."""
        return self._last in (self._latest, 0)

    def note_update(self, optimizer: Optimizer, loss: float) -> None:
        if id(optimizer) == self._leader:
            self._last = self._latest
        elif self._leader:
            self.has_several_losses |= abs(loss - self.leading_loss) > 0
        self._latest = id(optimizer)

    def is_leader(self, optimizer: Optimizer) -> bool:
        return id(optimizer) == self._leader

    def change_leader(self, optimizer: Optimizer) -> bool:
        """Take up a new leading optimizer, and return whether it trains another model than the last one."""
        before, self._first_weight = self._first_weight, id(next(iter(parameters_of(optimizer)), None))
        self._leader, self._last = id(optimizer), 0
        if is_another_model := before not in (0, self._first_weight):
            self.has_several_losses = False
        return is_another_model
