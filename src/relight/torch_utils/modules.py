"""Helpers for modules and optimizers: finding them on the heap, and seeing through their wrappers."""

import gc
from typing import TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from relight.torch_utils import compat

Instance = TypeVar("Instance")


def instances_of(base: type[Instance]) -> list[Instance]:
    """Search the heap for instances of a class and of its subclasses."""
    # By exact type: isinstance would read `__class__`, which runs code in lazy modules and proxies.
    types, unseen = set(), [base]
    while unseen:
        types.add(kind := unseen.pop())
        unseen += [subclass for subclass in type.__subclasses__(kind) if subclass not in types]
    return [obj for obj in gc.get_objects() if type(obj) in types]


def outermost(modules: list[nn.Module]) -> list[nn.Module]:
    """Return the modules that are not a child of any other in the list."""
    built = [module for module in modules if compat.is_built(module)]
    children = {id(child) for module in built for child in module.children()}
    return [module for module in built if id(module) not in children]


def has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def wrapped_attribute(module: nn.Module) -> str | None:
    """Return the attribute under which DDP or `torch.compile` holds the model, or None if this is no wrapper."""
    if isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return "module"
    return compat.COMPILED_MODULE if compat.is_compiled(module) else None


def unwrap(module: nn.Module) -> nn.Module:
    while attribute := wrapped_attribute(module):
        module = getattr(module, attribute)
    return module


def unwrap_optimizer(optimizer: Optimizer) -> Optimizer:
    """Return the optimizer without the wrapper that Accelerate's `prepare` adds."""
    while type(optimizer).__module__ == "accelerate.optimizer":
        optimizer = vars(optimizer)["optimizer"]
    return optimizer


def unwrapped_path(model: nn.Module, path: str) -> str:
    """Return a module's path or a state dict's key, without the levels that wrappers add."""
    kept = []
    module: nn.Module | None = model
    for name in path.split("."):
        if module is None or name != wrapped_attribute(module):
            kept.append(name)
        module = compat.child(module, name) if module is not None else None
    return ".".join(kept)


def has_values(parameter: Tensor) -> bool:
    return not (nn.parameter.is_lazy(parameter) or parameter.is_meta)
