"""Remembering what the script has trained, also after its optimizer is gone, and without keeping any of it alive."""

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from relight.loop.hand_update import HandUpdate
from relight.loop.listener import LoopListener
from relight.loop.tracker import LoopTracker
from relight.torch_utils import compat, module_compat
from relight.torch_utils.modules import has_values, modules_in, parameters_of
from relight.util.weak import WeakMap

_MAX_REMEMBERED = 64  # A script may make an optimizer for every sample.

BY_HAND = "the script"  # stands for an optimizer's class


@dataclass(eq=False)
class Trained:
    """What one optimizer has trained."""

    optimizer: weakref.ref[Optimizer]
    kind: str  # the optimizer's class
    groups: int  # its parameter groups, to which a script may add
    layers: Sequence[Callable[[], object]]  # the modules that own its parameters
    loose: Sequence[Callable[[], Tensor | None]]  # its parameters that are in no module
    step: int = 0  # the count after its latest update

    @property
    def is_gone(self) -> bool:
        """Whether some of the trained weights no longer exist, as when the function that made them has returned."""
        return self.optimizer() is None and any(part() is None for part in (*self.layers, *self.loose))

    @property
    def has_lost_its_model(self) -> bool:
        """Whether its modules are gone. The optimizer may still have their weights, but not under their names."""
        return bool(self.layers) and all(layer() is None for layer in self.layers)

    @property
    def has_weights(self) -> bool:
        return self.optimizer() is not None or any(part() is not None for part in (*self.layers, *self.loose))


class TrainingHistory(LoopListener):
    """Notes the weights of each optimizer that is stepped, in any thread. A rescue is checked against this."""

    def __init__(self, loop: LoopTracker) -> None:
        self._loop = loop
        self._by_optimizer: WeakMap[Optimizer, Trained] = WeakMap()
        self._all: list[Trained] = []
        self._lock = threading.Lock()
        self._forgotten_step = 0
        self.latest: Trained | None = None

    def on_update(self, optimizer: Optimizer) -> None:
        if optimizer not in self._by_optimizer or self._by_optimizer[optimizer].groups != len(optimizer.param_groups):
            self._add(optimizer)
        self.latest = self._by_optimizer[optimizer]
        self.latest.step = self._loop.step

    def stepped_after(self, step: int) -> list[Optimizer]:
        return [optimizer for optimizer, trained in self._by_optimizer.items() if trained.step > step]

    def has_ended_by(self, step: int) -> bool:
        """Return whether the latest training has lost weights, and none that exist have been trained since `step`."""
        is_gone = self.latest is not None and self.latest.is_gone
        return is_gone and all(trained.step <= step or not trained.has_weights for trained in self._all)

    def last_step_of_dropped_model(self) -> int:
        """Return the step count at which the script last trained a model that it has since let go of, or 0."""
        dropped = (trained.step for trained in self._all if trained.layers and not trained.has_weights)
        return max([self._forgotten_step, *dropped])

    def latest_objects(self) -> list[object]:
        """Return the optimizer and the models of the latest training, as far as they exist."""
        if (latest := self.latest) is None:
            return []
        return [
            latest.optimizer(),
            *(root for root in self._loop.models.roots if self.last_step_of(root) == latest.step),
        ]

    def last_step_of(self, model: nn.Module) -> int | None:
        """Return the step count after the model's latest update, or None if it has had none."""
        own = set(map(id, modules_in(model)))
        steps = (trained.step for trained in self._all if any(id(layer()) in own for layer in trained.layers))
        return max(steps, default=None)

    def orphans(self) -> list[Tensor]:
        """Return the trained tensors that are in no module, and have outlived their optimizer or never had one."""
        alone = (trained for trained in self._all if isinstance(trained.optimizer(), HandUpdate | None))
        references = (loose for trained in alone for loose in trained.loose)
        return [tensor for reference in references if (tensor := reference()) is not None]

    def _add(self, optimizer: Optimizer) -> None:
        self._loop.models.search_if_due()
        unplaced = {id(weight): weight for weight in parameters_of(optimizer) if has_values(weight)}
        layers = []
        for module in (module for root in self._loop.models.roots for module in modules_in(root)):
            if [
                weight
                for _, weight in module_compat.own_parameters(module)
                if unplaced.pop(id(weight), None) is not None
            ]:
                layers.append(weakref.ref(module))
        loose = [compat.weak_tensor(weight) for weight in unplaced.values() if _is_dense(weight)]
        kind = BY_HAND if isinstance(optimizer, HandUpdate) else type(optimizer).__name__
        new = self._by_optimizer[optimizer] = Trained(
            weakref.ref(optimizer), kind, len(optimizer.param_groups), layers, loose
        )
        with self._lock:
            self._forgotten_step = self.last_step_of_dropped_model()
            kept = [old for old in self._all if old.has_weights and not _is_replaced(old, new)]
            kept.sort(key=lambda old: old.optimizer() is not None or bool(old.layers))  # These are forgotten last.
            self._all = [*kept[-_MAX_REMEMBERED:], new]


def _is_dense(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and bool(compat.storage_id(tensor))


def _is_replaced(old: Trained, new: Trained) -> bool:
    is_covered = {id(layer()) for layer in old.layers} <= {id(layer()) for layer in new.layers}
    return old.optimizer() is new.optimizer() or (old.optimizer() is None and is_covered and not old.loose)
