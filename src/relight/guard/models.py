"""Finding the script's models and optimizers, with no hook on any module and without keeping one alive."""

import gc
import sys
import time
import weakref
from collections.abc import Iterator
from typing import TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from relight.guard import torch_private

Instance = TypeVar("Instance")

_FREE_SEARCH_S = 1.0
_SEARCH_SHARE = 0.005
_STEPS_PER_STORAGE_CENSUS = 100


def instances_of(base: type[Instance]) -> list[Instance]:
    # By exact type: isinstance would read `__class__`, which runs code in lazy modules and proxies.
    types, unseen = set(), [base]
    while unseen:
        types.add(kind := unseen.pop())
        unseen += [subclass for subclass in type.__subclasses__(kind) if subclass not in types]
    return [each for each in gc.get_objects() if type(each) in types]


def outermost(modules: list[nn.Module]) -> list[nn.Module]:
    """Those that are part of no other."""
    built = [module for module in modules if torch_private.is_built(module)]
    children = {id(child) for module in built for child in module.children()}
    return [module for module in built if id(module) not in children]


def has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def wrapped_attribute(module: nn.Module) -> str | None:
    """The attribute under which a wrapper holds the model proper. None if the module is no wrapper."""
    if isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return "module"
    compiled = getattr(sys.modules.get("torch._dynamo"), "OptimizedModule", ())
    return torch_private.COMPILED_MODULE if isinstance(module, compiled) else None


def bare(module: nn.Module) -> nn.Module:
    while attribute := wrapped_attribute(module):
        module = getattr(module, attribute)
    return module


def bare_optimizer(optimizer: Optimizer) -> Optimizer:
    """Without the wrapper that Accelerate's `prepare` adds."""
    while type(optimizer).__module__ == "accelerate.optimizer":
        optimizer = vars(optimizer)["optimizer"]
    return optimizer


def bare_path(model: nn.Module, path: str) -> str:
    """A module's path or a state dict's key, without the levels that wrappers add."""
    kept = []
    module: nn.Module | None = model
    for name in path.split("."):
        if module is None or name != wrapped_attribute(module):
            kept.append(name)
        module = torch_private.child(module, name) if module is not None else None
    return ".".join(kept)


def has_values(parameter: Tensor) -> bool:
    return not (nn.parameter.is_lazy(parameter) or parameter.is_meta)


def _has_nan(parameter: Tensor) -> bool:
    return has_values(parameter) and bool(parameter.detach().isnan().any())


def _alive(references: list[weakref.ref[Instance]]) -> list[Instance]:
    return [each for reference in references if (each := reference()) is not None]


class Models:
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
        self._census: tuple[int, ...] = ()

    @property
    def optimizers(self) -> list[Optimizer]:
        return _alive(self._optimizers)

    @property
    def parameters(self) -> list[Tensor]:
        """Of all optimizers. One that two of them share stands twice."""
        return [each for optimizer in self.optimizers for each in parameters_of(optimizer)]

    @property
    def roots(self) -> list[nn.Module]:
        return _alive(self._roots)

    def any_optimizer(self) -> bool:
        return bool(_alive(self._optimizers))

    def add_optimizer(self, optimizer: Optimizer) -> None:
        if weakref.ref(optimizer) not in self._optimizers:
            self._optimizers = list(map(weakref.ref, [*self.optimizers, optimizer]))
            known = {id(each) for root in self.roots for each in root.parameters()}
            self._search_due |= any(id(each) not in known for each in parameters_of(optimizer))

    def set_spoiled_aside(self) -> None:
        """In a notebook, NaN weights may live on beside their successor's. They count again if they are stepped."""
        for optimizer in self.optimizers:
            if any(map(_has_nan, parameters_of(optimizer))):
                self._optimizers.remove(weakref.ref(optimizer))
        self.set_aside.update(bare(root) for root in self.roots if any(map(_has_nan, root.parameters())))

    def with_buffers(self) -> list[nn.Module]:
        """Frozen models and losses among them: a forward pass changes their buffers too."""
        # A script that makes an optimizer in every step must not pay for a search in every step.
        if self._search_due and self._search_spent_s < self._allowed_search_s():
            self.search()
        return _alive(self._with_buffers)

    def search_once_more(self) -> None:
        """At the first update: a script may wrap its model in DDP, or make its loss, after its optimizer."""
        if not self._searched_in_training:
            self._searched_in_training = True
            self.search()

    def search(self) -> None:
        started = time.monotonic()
        self._search_due = False
        found = outermost(instances_of(nn.Module))
        self._roots = [weakref.ref(each) for each in found if has_parameters(each)]
        with_buffers = dict.fromkeys(bare(each) for each in found if next(each.buffers(), None) is not None)
        self._with_buffers = list(map(weakref.ref, with_buffers))
        self._search_spent_s += time.monotonic() - started

    def locate(self, calls: list[nn.Module]) -> tuple[nn.Module, str, nn.Module] | None:
        """Of the modules being called, the innermost that is part of a model: it, its path, and that model."""
        if calls and not any(self._places(calls[-1:], calls)):
            self.search()
        return next(self._places(calls, calls), None)

    def holds_state(self, tensor: Tensor, step: int) -> bool:
        """Whether the tensor shares its memory with a parameter or a buffer."""
        firsts = [group["params"][0] for each in self.optimizers for group in each.param_groups[:1] if group["params"]]
        census = (step // _STEPS_PER_STORAGE_CENSUS, *map(torch_private.storage_id, firsts))
        if census != self._census:
            state = [each for root in self.roots for each in (*root.parameters(), *root.buffers())]
            state += self.parameters
            self._census, self._storages = census, set(map(torch_private.storage_id, state))
        return torch_private.storage_id(tensor) in self._storages

    def _allowed_search_s(self) -> float:
        return _FREE_SEARCH_S + _SEARCH_SHARE * (time.monotonic() - self._since)

    def _places(self, wanted: list[nn.Module], calls: list[nn.Module]) -> Iterator[tuple[nn.Module, str, nn.Module]]:
        called_first = sorted(self.roots, key=lambda root: not any(root is call for call in calls))
        for module in wanted:
            for root in called_first:
                for path, candidate in root.named_modules():
                    if candidate is module:
                        yield module, bare_path(root, path), bare(root)
