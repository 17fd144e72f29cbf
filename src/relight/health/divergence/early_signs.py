"""Noticing the signs that come before the loss rises, so that a snapshot from before them can be held."""

import math
from collections import deque

USUAL_STEPS = 64  # The usual level of the loss or the gradients is that of so many steps.
STEPS_PER_LEVEL = 16  # It is worked out anew this often.
_RATE_JUMP, _GRADIENT_JUMP = 2, 3
_MAX_STEPS = 50  # from a sign to the rise that it is taken to have announced
_STEPS_AFTER_GRADIENT = 16


class EarlySigns:
    """Watches for a jump of the learning rate, and for large gradients in two steps in a row."""

    def __init__(self) -> None:
        self.good_step: int | None = None  # the last whose weights came before the present signs
        self._until = 0
        self._rate, self._level, self._was_large = math.inf, math.inf, False
        self._gradients: deque[float] = deque(maxlen=USUAL_STEPS)

    def add(self, step: int, learning_rate: float, gradient: float) -> None:
        is_large = gradient > self._level
        if learning_rate > _RATE_JUMP * self._rate > 0:
            self._note(step, step + _MAX_STEPS)
        elif is_large and self._was_large:
            self._note(step - 2, step + _STEPS_AFTER_GRADIENT)
        elif self.good_step is not None and step >= self._until:
            self.good_step = None
        self._rate, self._was_large = learning_rate, is_large
        if not math.isnan(gradient):
            self._gradients.append(gradient)
            if not step % STEPS_PER_LEVEL and len(self._gradients) >= STEPS_PER_LEVEL:
                self._level = _GRADIENT_JUMP * sorted(self._gradients)[len(self._gradients) * 9 // 10]

    def forget(self) -> None:
        self.good_step, self._was_large = None, False

    def _note(self, good_step: int, until: int) -> None:
        if self.good_step is None or good_step > self.good_step + _MAX_STEPS:
            self.good_step, self._until = good_step, until
        self._until = max(self._until, until)
