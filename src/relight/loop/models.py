"""Finding the script's models and optimizers, with no hook on any module and without keeping one alive."""

import time
import weakref
from collections.abc import Iterator
from typing import TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from relight.torch_utils import compat
from relight.torch_utils.modules import (
    has_parameters,
    has_values,
    instances_of,
    outermost,
    parameters_of,
    unwrap,
    unwrapped_path,
)

Instance = TypeVar("Instance")
ModulePath = tuple[nn.Module, str, nn.Module]  # a module, its path, and the model that the path starts from

_FREE_SEARCH_S = 1.0
_SEARCH_SHARE = 0.005
_STEPS_PER_STORAGE_SCAN = 100


def _has_nan(parameter: Tensor) -> bool:
    return has_values(parameter) and bool(parameter.detach().isnan().any())


def _alive(references: list[weakref.ref[Instance]]) -> list[Instance]:
    return [obj for reference in references if (obj := reference()) is not None]


class ModelRegistry:
    """The optimizers that have been made, and the models that a search of the heap has found."""

    def __init__(self) -> None:
        # Plain lists, since each step reads them, and the weak containers are slow to iterate over.
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._roots: list[weakref.ref[nn.Module]] = []
        self._with_buffers: list[weakref.ref[nn.Module]] = []
        self.set_aside: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._searched_in_training = False
        self._search_due = False
        self._search_spent_s = 0.0
        self._since = time.monotonic()
        self._storages: set[int] = set()
        self._storages_key: tuple[int, ...] = ()

    @property
    def optimizers(self) -> list[Optimizer]:
        return _alive(self._optimizers)

    @property
    def parameters(self) -> list[Tensor]:
        """The parameters of all optimizers. A parameter that two of them share is listed twice."""
        return [parameter for optimizer in self.optimizers for parameter in parameters_of(optimizer)]

    @property
    def roots(self) -> list[nn.Module]:
        """The modules with parameters that are part of no other module."""
        return _alive(self._roots)

    def any_optimizer(self) -> bool:
        return bool(_alive(self._optimizers))

    def add_optimizer(self, optimizer: Optimizer) -> None:
        if weakref.ref(optimizer) not in self._optimizers:
            self._optimizers = list(map(weakref.ref, [*self.optimizers, optimizer]))
            known = {id(parameter) for root in self.roots for parameter in root.parameters()}
            self._search_due |= not known.issuperset(map(id, parameters_of(optimizer)))

    def set_non_finite_aside(self) -> None:
        """Ignore the models and optimizers that hold NaN, until they are stepped again.

        In a notebook, NaN weights may live on beside those of the model that has replaced them.
        """
        for optimizer in self.optimizers:
            if any(map(_has_nan, parameters_of(optimizer))):
                self._optimizers.remove(weakref.ref(optimizer))
        self.set_aside.update(unwrap(root) for root in self.roots if any(map(_has_nan, root.parameters())))

    def with_buffers(self) -> list[nn.Module]:
        """Return the models that have buffers, also frozen ones and losses: a forward pass changes those too."""
        # A script that makes an optimizer in every step must not pay for a search in every step.
        if self._search_due and self._search_spent_s < self._allowed_search_s():
            self.search()
        return _alive(self._with_buffers)

    def search_once_more(self) -> None:
        """Search again at the first update: a script may wrap its model in DDP after making its optimizer."""
        if not self._searched_in_training:
            self._searched_in_training = True
            self.search()

    def search(self) -> None:
        """Search the heap for modules."""
        started = time.monotonic()
        self._search_due = False
        found = outermost(instances_of(nn.Module))
        self._roots = [weakref.ref(root) for root in found if has_parameters(root)]
        with_buffers = dict.fromkeys(unwrap(root) for root in found if next(root.buffers(), None) is not None)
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
            state = [tensor for root in self.roots for tensor in (*root.parameters(), *root.buffers())]
            state += self.parameters
            self._storages_key, self._storages = key, set(map(compat.storage_id, state))
        return compat.storage_id(tensor) in self._storages

    def _allowed_search_s(self) -> float:
        return _FREE_SEARCH_S + _SEARCH_SHARE * (time.monotonic() - self._since)

    def _paths_to(self, wanted: list[nn.Module], calls: list[nn.Module]) -> Iterator[ModulePath]:
        called_first = sorted(self.roots, key=lambda root: not any(root is call for call in calls))
        for module in wanted:
            for root in called_first:
                for path, candidate in root.named_modules():
                    if candidate is module:
                        yield module, unwrapped_path(root, path), unwrap(root)
