"""Counting steps, and limiting how many may be skipped."""

import weakref

from torch.optim import Optimizer

_SKIPS_FROM_THE_START = 10
_SKIPS_IN_A_ROW = 25
_STEPS_BEFORE_MAJORITY_COUNTS = 100


class Steps:
    """A step is an outermost `step()` call of the leading optimizer, which is the first to be stepped.

    Another takes the lead when the training has moved on to it: the leader is gone, or has not stepped since the other
    was made, or has let the other step through two batches alone.
    """

    def __init__(self) -> None:
        self.count = 0
        self.skipped = 0
        self._skipped_in_a_row = 0
        self._round_skipped = False
        self._round: set[int] = set()
        self._batch = 0
        self._leader: weakref.ref[Optimizer] | None = None
        self._made_since: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()
        self._stepped_alone: dict[int, int] = {}

    @property
    def leader(self) -> Optimizer | None:
        return self._leader() if self._leader else None

    @property
    def present(self) -> Optimizer | None:
        """The leader, or the one that is about to take over from it."""
        return next(iter(self._made_since), self.leader) if self.leader else None

    def note_optimizer(self, optimizer: Optimizer) -> None:
        self._made_since[optimizer] = None

    def note_batch(self) -> None:
        self._batch += 1
        self._round.clear()

    def begins_round(self, optimizer: Optimizer) -> bool:
        """A round, in which each optimizer steps once, ends with the next batch or when one steps again."""
        if id(optimizer) in self._round:
            self._round.clear()
        begins = not self._round
        self._round.add(id(optimizer))
        if begins:
            self._skipped_in_a_row *= self._round_skipped
            self._round_skipped = False
        return begins

    def note_step(self, optimizer: Optimizer) -> bool:
        """Returns whether the count rose."""
        first_batch_alone = self._stepped_alone.setdefault(id(optimizer), self._batch)
        if optimizer is not self.leader:
            if self.leader is not None and optimizer not in self._made_since:
                if first_batch_alone == self._batch:
                    return False
                self.count += 1  # Its first step alone was not counted at the time.
            self._leader = weakref.ref(optimizer)
        self.count += 1
        self._stepped_alone.clear()
        if self._made_since:  # Clearing an empty one raises and catches a KeyError.
            self._made_since.clear()
        return True

    def why_not_skip(self) -> str | None:
        """None if one more step may be skipped."""
        in_a_row, skipped, steps = self._skipped_in_a_row + 1, self.skipped + 1, self.count + 1
        if in_a_row >= _SKIPS_FROM_THE_START and skipped >= steps:
            return f"All {in_a_row} steps so far were bad"
        if in_a_row >= _SKIPS_IN_A_ROW:
            return f"{in_a_row} steps in a row were bad"
        if steps >= _STEPS_BEFORE_MAJORITY_COUNTS and 2 * skipped > steps:
            return f"{skipped} of {steps} steps were bad"
        return None

    def note_skip(self) -> None:
        self.skipped += 1
        self._skipped_in_a_row += 1
        self._round_skipped = True
