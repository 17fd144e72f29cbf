"""Guessing whether an op belongs to a training step."""

import threading

import torch

from relight.loop.listener import LoopListener
from relight.loop.tracker import LoopTracker, StepPhase
from relight.record.policy import Policy
from relight.torch_utils import compat
from relight.torch_utils.callsite import current_site


class StepHeuristic(LoopListener):
    """Guesses, since no hook announces a forward pass, from the loop's state and the lines that the last step ran."""

    def __init__(self, loop: LoopTracker) -> None:
        self._loop = loop
        self._lines: set[object] = set()
        self._lines_of_last_step: set[object] = set()

    def on_step(self, step: int, loss: float) -> None:
        self._lines_of_last_step, self._lines = self._lines, set()

    def in_training_step(self, policy: Policy) -> bool:
        """Return whether an update is likely to follow the present op, so that its check can be left to the gate."""
        loop = self._loop
        if loop.phase is StepPhase.UPDATING or not loop.models.any_optimizer() or torch.is_inference_mode_enabled():
            return False
        if compat.in_backward():
            return True
        if threading.get_ident() != loop.thread:  # DataParallel's replicas take part in the step; a prefetcher not.
            return torch.is_grad_enabled() and bool(current_site().modules)
        if not (torch.is_grad_enabled() or compat.in_custom_function()):
            return loop.forward_begun or loop.batches.in_training_batch()
        if policy != "skip" or loop.forward_begun or loop.batches.in_loop():
            return True
        # The script may be preparing its data, and dropping one update would not undo a value swapped there.
        site = current_site()
        self._lines.add(line := (site.file, site.line))
        return bool(site.modules) or line in self._lines_of_last_step
