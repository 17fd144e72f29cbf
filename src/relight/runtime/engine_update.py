"""Skipping the update of a DeepSpeed engine."""

from torch import Tensor
from torch.optim import Optimizer

from relight.torch_utils.modules import parameters_of


class EngineUpdate:
    """One update of an engine. If it `is_dropped`, the basic optimizer sees no gradients and so changes nothing.

    The engine still runs its own step, which is the only way to clear its partitions of the gradients.
    """

    def __init__(self) -> None:
        self.is_dropped = False
        self._hidden: list[tuple[Tensor, Tensor | None]] = []

    def before_inner_step(self, optimizer: Optimizer) -> None:
        for master in parameters_of(optimizer) if self.is_dropped else ():
            self._hidden.append((master, master.grad))
            master.grad = None

    def after_inner_step(self) -> None:
        for master, gradient in self._hidden:  # An offloaded gradient is a buffer that the engine goes on using.
            master.grad = gradient
        self._hidden = []
