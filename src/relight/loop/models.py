"""Finding the script's models and optimizers, with no hook on any module and without keeping one alive."""

import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from relight.torch_utils import compat, module_compat
from relight.torch_utils.finite import has_nan
from relight.torch_utils.modules import (
    buffers_in,
    distinct,
    has_parameters,
    instances_of,
    named_modules_in,
    named_parameters_in,
    outermost,
    parameters_in,
    parameters_of,
    stand_in_for,
    unwrap,
    unwrapped_path,
)
from relight.util.weak import WeakMap, WeakSet, alive

ModulePath = tuple[nn.Module, str, nn.Module]  # a module, its path, and the model that the path starts from

_FREE_SEARCH_S = 1.0
_SEARCH_SHARE = 0.005
_STEPS_PER_STORAGE_SCAN = 100


@dataclass(slots=True)
class OptimizerUse:
    """Which thread an optimizer belongs to. Reading gradients that another thread writes can crash the process."""

    thread: int  # the last to step it, or else the one that made it
    stepped: bool = False
    first_step: tuple[str | None, int | None] = (None, None)  # the script's file and line


class ModelRegistry:
    """The optimizers that have been made, and the models that a search of the heap has found."""

    def __init__(self) -> None:
        self.uses: WeakMap[Optimizer, OptimizerUse] = WeakMap()
        self._roots: list[weakref.ref[nn.Module]] = []
        self._with_buffers: list[weakref.ref[nn.Module]] = []
        self.set_aside: WeakSet[nn.Module] = WeakSet()
        self._companions: list[weakref.ref[object]] = []
        self._searched_in_training = False
        self._search_due = False
        self._search_spent_s = 0.0
        self._since = time.monotonic()
        self._storages: set[int] = set()
        self._storages_key: tuple[int, ...] = ()

    @property
    def optimizers(self) -> list[Optimizer]:
        return list(self.uses)

    @property
    def parameters(self) -> list[Tensor]:
        """The parameters of all optimizers. A parameter that two of them share is listed twice."""
        return [parameter for optimizer in self.optimizers for parameter in parameters_of(optimizer)]

    @property
    def roots(self) -> list[nn.Module]:
        """The modules with parameters that are part of no other module."""
        return alive(self._roots)

    @property
    def companions(self) -> list[object]:
        """The learning rate schedulers and gradient scalers that the last search has found."""
        return alive(self._companions)

    def parameter_names(self) -> dict[int, str]:
        """Return the name of each model's parameters, by id."""
        named = ((root, *each) for root in self.roots for each in named_parameters_in(root))
        return {id(weight): unwrapped_path(root, name) for root, name, weight in named}

    def any_optimizer(self) -> bool:
        return bool(self.uses)

    def add_optimizer(self, optimizer: Optimizer, thread: int) -> None:
        """Note that the thread has made the optimizer, or is about to step it."""
        if optimizer in self.uses:
            self.uses[optimizer].thread = thread
            return
        for replaced in (each for each in self.uses if stand_in_for(each) is optimizer):
            self.uses.discard(replaced)
        self.uses[optimizer] = OptimizerUse(thread)
        known = {id(parameter) for root in self.roots for parameter in parameters_in(root)}
        self._search_due |= not known.issuperset(map(id, parameters_of(optimizer)))

    def trained_by_others(self, thread: int) -> list[nn.Module]:
        """Return the models that only other threads train."""
        uses = self.uses.items()
        if all(use.thread == thread for _, use in uses):
            return []
        own = {id(weight) for optimizer, use in uses if use.thread == thread for weight in parameters_of(optimizer)}
        others = {id(weight) for optimizer, use in uses if use.stepped for weight in parameters_of(optimizer)} - own
        return [unwrap(root) for root in self.roots if not others.isdisjoint(map(id, parameters_in(root)))]

    def set_non_finite_aside(self) -> None:
        """Ignore the models and optimizers that hold NaN, until they are stepped again.

        In a notebook, NaN weights may live on beside those of the model that has replaced them.
        """
        for optimizer in self.optimizers:
            if any(map(has_nan, parameters_of(optimizer))):
                self.uses.discard(optimizer)
        self.set_aside.add(*(unwrap(root) for root in self.roots if any(map(has_nan, parameters_in(root)))))

    def with_buffers(self) -> list[nn.Module]:
        """Return the models that have buffers, also frozen ones and losses: a forward pass changes those too."""
        self.search_if_due()
        return alive(self._with_buffers)

    def search_if_due(self) -> None:
        """Search if an optimizer's model is unknown. A script that makes one in every step must not pay each time."""
        if self._search_due and self._search_spent_s < self._allowed_search_s():
            self.search()

    def search_once_more(self) -> None:
        """Search again at the first update: a script may wrap its model in DDP after making its optimizer."""
        if not self._searched_in_training:
            self._searched_in_training = True
            self.search()

    def search(self) -> None:
        """Search the heap for modules, schedulers and gradient scalers."""
        started = time.monotonic()
        self._search_due = False
        objects: list[object] = instances_of(nn.Module, LRScheduler, GradScaler)
        found = outermost([obj for obj in objects if isinstance(obj, nn.Module)])
        self._companions = [weakref.ref(obj) for obj in objects if not isinstance(obj, nn.Module)]
        self._roots = [weakref.ref(root) for root in found if has_parameters(root)]
        with_buffers = distinct([unwrap(root) for root in found if buffers_in(root)])
        self._with_buffers = list(map(weakref.ref, with_buffers))
        self._search_spent_s += time.monotonic() - started

    def locate(self, calls: list[nn.Module]) -> ModulePath | None:
        """Return the innermost called module that is part of a model, with its path and that model."""
        if calls and not any(self._paths_to(calls[-1:], calls)):
            self.search()
        return next(self._paths_to(calls, calls), None)

    def holds_state(self, tensor: Tensor, step: int) -> bool:
        """Return whether the tensor shares its memory with a parameter or a buffer."""
        groups = [group["params"] for optimizer in self.optimizers for group in optimizer.param_groups[:1]]
        key = (step // _STEPS_PER_STORAGE_SCAN, *(compat.storage_id(group[0]) for group in groups if group))
        if key != self._storages_key:
            state = [tensor for root in self.roots for tensor in (*parameters_in(root), *buffers_in(root))]
            state += self.parameters
            self._storages_key, self._storages = key, set(map(compat.storage_id, state))
        return compat.storage_id(tensor) in self._storages

    def _allowed_search_s(self) -> float:
        return _FREE_SEARCH_S + _SEARCH_SHARE * (time.monotonic() - self._since)

    def _paths_to(self, wanted: list[nn.Module], calls: list[nn.Module]) -> Iterator[ModulePath]:
        called_first = sorted(self.roots, key=lambda root: not any(root is call for call in calls))
        for module in wanted:
            for root in called_first:
                for path, candidate in named_modules_in(root):
                    if candidate is module or module_compat.is_replica_of(module, candidate):
                        yield module, unwrapped_path(root, path), unwrap(root)
