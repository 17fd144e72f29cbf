"""Noticing that a process trains."""

from collections.abc import Callable, Sequence

from torch import Tensor

from relight.loop.listener import LoopListener
from relight.loop.tracker import LoopTracker


class FirstSigns(LoopListener):
    """Calls `on_training` before anything of a training is recorded. An optimizer alone is no sign: it may be idle."""

    def __init__(self, loop: LoopTracker, on_training: Callable[[], None]) -> None:
        self._loop, self._on_training = loop, on_training

    def note(self) -> None:
        if self._loop.models.any_optimizer():
            self._on_training()

    def on_batch_boundary(self, step: int, *, may_save: bool) -> None:
        if not step:
            self.note()

    def on_backward(self, outputs: Sequence[Tensor]) -> None:
        self._on_training()

    def on_before_update(self, step: int) -> None:
        self._on_training()
