"""Giving an optimizer that the script has written the chance to cope with non-finite gradients."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from relight.guard.gate.optimizer_backup import OptimizerBackup
from relight.incidents.incident import Incident
from relight.loop.hand_update import HandUpdate
from relight.loop.listener import Update
from relight.torch_utils.modules import parameters_of
from relight.torch_utils.overrides import has_own_step


@dataclass(frozen=True)
class Trial:
    """A bad update that is applied, with what it takes to refuse it afterwards."""

    incident: Incident
    update: Update
    parameters: list[Tensor]
    backup: OptimizerBackup
    non_finite_before: int

    @classmethod
    def begin(
        cls, incident: Incident, update: Update, parameters: list[Tensor], optimizers: list[Optimizer]
    ) -> "Trial | None":
        """Copy the optimizer and those that it wraps. Return None if its `step` is a library's, or memory is short.

        A CUDA graph is the script's own too: it may repair the gradients ahead of the step.
        """
        if not (update.graph or has_own_step(update.optimizer) or isinstance(update.optimizer, HandUpdate)):
            return None
        stepping = update.graph.optimizers if update.graph else [update.optimizer]
        own = {id(weight) for optimizer in stepping for weight in parameters_of(optimizer)}
        try:
            backup = OptimizerBackup([one for one in optimizers if not own.isdisjoint(map(id, parameters_of(one)))])
            return cls(incident, update, parameters, backup, backup.non_finite_count())
        except torch.OutOfMemoryError:
            return None

    def has_failed(self) -> bool:
        """Return whether the update has spoiled the weights or the optimizer's state."""
        return self.backup.non_finite_count() > self.non_finite_before
