"""Deciding which calls of `optimizer.step()` count as a step."""

import weakref
from collections.abc import Callable

from torch.optim import Optimizer

from relight.util.weak import WeakSet

_STEPS_ALONE = 100  # More than the inner steps of a GAN's critic or of PPO's value function.


class StepCounter:
    """Counts the outermost `step()` calls of the leading optimizer, which is the first to be stepped.

    Another takes the lead when the training has moved on to it: the leader is gone, or has not stepped since the other
    was made, or has let the other step through two batches alone, or, where no batches are seen, 100 times.
    """

    def __init__(self, record: Callable[[int], None]) -> None:
        self.count = 0
        self.batch_driven = False
        self._record = record
        self._round: set[int] = set()
        self._batch = self._batch_of_last_step = 0
        self._leader: weakref.ref[Optimizer] | None = None
        self._made_since: WeakSet[Optimizer] = WeakSet()
        self._stepped_alone: dict[
            int, tuple[int, int]
        ] = {}  # the batch of an optimizer's first such step, and how many

    @property
    def main_optimizer(self) -> Optimizer | None:
        """The leader, if it is still alive."""
        return self._leader() if self._leader else None

    def set(self, count: int) -> None:
        self.count = count
        self._record(count)

    def note_optimizer(self, optimizer: Optimizer) -> None:
        self._made_since.add(optimizer)

    def note_batch(self) -> None:
        self._batch += 1
        self._round.clear()

    def begins_round(self, optimizer: Optimizer) -> bool:
        """Return whether this optimizer is the first of a round, in which each optimizer steps once.

        A round ends with the next batch, or when an optimizer steps a second time.
        """
        if id(optimizer) in self._round:
            self._round.clear()
        self._round.add(id(optimizer))
        return len(self._round) == 1

    def note_step(self, optimizer: Optimizer) -> bool:
        """Count the optimizer's step if it leads, and return whether the count rose."""
        first_batch_alone, times = self._stepped_alone.get(id(optimizer), (self._batch, 0))
        self._stepped_alone[id(optimizer)] = first_batch_alone, times + 1
        leader, steps = self.main_optimizer, 1
        if optimizer is not leader:
            if leader is not None and optimizer not in self._made_since:
                if first_batch_alone != self._batch:
                    steps = 2  # Its first step alone was not counted at the time.
                elif self.batch_driven or (steps := times + 1) < _STEPS_ALONE:
                    return False
            self._leader = weakref.ref(optimizer)
        self.set(self.count + steps)
        self.batch_driven, self._batch_of_last_step = self._batch != self._batch_of_last_step, self._batch
        self._stepped_alone.clear()
        self._made_since.clear()
        return True
