"""Evidence on a rise of the loss: whether the weights have grown, and whether this is reinforcement learning."""

import math
import re
from collections.abc import Iterator
from types import CodeType

import torch
from torch.optim import Optimizer

from relight.torch_utils import finite
from relight.torch_utils.callsite import running_frames
from relight.torch_utils.modules import is_trainable, parameters_of

_STEPS_PER_NORM = 16
_REINFORCEMENT_WORDS = re.compile(r"reward|advantage|log_?prob|replay_?buffer", re.IGNORECASE)


class WeightGrowth:
    """Notes the weights' norm now and then while the loss is usual. It stays on the device until it is needed."""

    def __init__(self) -> None:
        self._usual: finite.Norms | None = None
        self._steps = 0

    def note_usual_step(self, optimizer: Optimizer) -> None:
        if not self._steps % _STEPS_PER_NORM:
            self._usual = _norms(optimizer)
        self._steps += 1

    def factor(self, optimizer: Optimizer) -> float:
        """Return how many times larger the weights are now, or NaN if that is unknown. Costs a sync."""
        if self._usual is None:
            return math.nan
        before, now = (math.hypot(*finite.read_scalars(each.values)) for each in (self._usual, _norms(optimizer)))
        return now / before if before else math.inf


@torch.no_grad()
def _norms(optimizer: Optimizer) -> finite.Norms:
    return finite.norms(filter(is_trainable, parameters_of(optimizer)))


def is_reinforcement_learning() -> bool:
    """Return whether the running code has the names of reinforcement learning, whose loss may rise as it succeeds."""
    return any(_REINFORCEMENT_WORDS.search(name) for frame in running_frames() for name in _names_in(frame.f_code))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from (*code.co_names, *code.co_varnames)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
