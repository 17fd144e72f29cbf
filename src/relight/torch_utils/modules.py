"""Helpers for modules and optimizers: finding them on the heap, reading them, and seeing through their wrappers.

A module is read from its registries. Its own `parameters()` or `modules()` may be overridden, hidden by an attribute,
or fail because it is unhashable.

Models are found on the heap, and not through hooks: global module hooks make `torch.compile` warn, and hooks on a model
are copied and pickled with it.
"""

import gc
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain, compress, starmap
from typing import Any, TypeGuard, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from relight.torch_utils import compat, deepspeed_compat, module_compat
from relight.util.import_hooks import collector_paused

Instance = TypeVar("Instance")
STAND_IN = "_relight_stand_in"  # on a DeepSpeed engine and its optimizers: a weak reference to their `EngineOptimizer`
_ACCELERATES_DEEPSPEED = "accelerate.utils.deepspeed"
_identity = object.__hash__  # `id` runs the audit hooks, and filelock installs one that is written in Python.
_walked: ContextVar[dict[int, list[nn.Module]] | None] = ContextVar("walked", default=None)
_one_search_at_a_time = threading.RLock()  # Or one thread would switch the collector on in the search of another.


def instances_of(*bases: type[Instance]) -> list[Instance]:
    """Search the heap for instances of these classes and of their subclasses."""
    # By exact type: isinstance would read `__class__`, which runs code in lazy modules and proxies.
    types, unseen = set(), list(bases)
    while unseen:
        types.add(_identity(kind := unseen.pop()))
        unseen += [subclass for subclass in type.__subclasses__(kind) if _identity(subclass) not in types]
    # The list of all objects holds the tuples that other threads are still building, which then cannot be finished. So
    # it is filled, searched and emptied in one native call, during which no Python code may run.
    objects: list[Any] = []
    found: list[Instance] = []
    matches = compress(objects, map(types.__contains__, map(_identity, map(type, objects))))
    fill = map(objects.extend, starmap(gc.get_objects, [()]))
    with _one_search_at_a_time, collector_paused():
        list(chain(fill, map(found.extend, [matches]), starmap(objects.clear, [()])))
    return found


def distinct(objects: list[Instance]) -> list[Instance]:
    """Return each object once, by identity."""
    return list(dict(zip(map(_identity, objects), objects, strict=True)).values())


def outermost(modules: list[nn.Module]) -> list[nn.Module]:
    """Return the modules that are not a child of any other in the list."""
    built = [module for module in modules if module_compat.is_built(module)]
    children = {id(child) for module in built for _, child in module_compat.own_children(module)}
    return [module for module in built if id(module) not in children]


def named_modules_in(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield what `named_modules` does, in the same order."""
    seen, waiting = set(), [("", model)]
    while waiting:
        path, module = waiting.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield path, module
            if children := module_compat.own_children(module):
                waiting += [(joined(path, name), child) for name, child in reversed(children)]


def modules_in(model: nn.Module) -> list[nn.Module]:
    if (known := _walked.get()) is None:
        return module_compat.module_tree(model)
    if (key := _identity(model)) not in known:
        known[key] = module_compat.module_tree(model)
    return known[key].copy()


@contextmanager
def walking_once() -> Iterator[None]:
    """Have `modules_in` remember its answers, for a block that asks often and adds no module."""
    token = _walked.set({})
    try:
        yield
    finally:
        _walked.reset(token)


def named_parameters_in(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield what `named_parameters` does, in the same order."""
    seen = set()
    for path, module in named_modules_in(model):
        for name, parameter in module_compat.own_parameters(module):
            if id(parameter) not in seen:
                seen.add(id(parameter))
                yield joined(path, name), parameter


def parameters_in(model: nn.Module) -> list[Tensor]:
    return distinct(module_compat.parameters_of_each(modules_in(model)))


def buffers_in(model: nn.Module) -> list[Tensor]:
    return distinct(module_compat.buffers_of_each(modules_in(model)))


def has_parameters(module: nn.Module) -> bool:
    return next(named_parameters_in(module), None) is not None


def in_training_mode(module: nn.Module) -> bool:
    return bool(module_compat.attributes_of(unwrap(module)).get("training", True))


def joined(path: str, name: object) -> str:
    return f"{path}.{name}" if path else str(name)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_torchs_own(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def learning_rate_of(optimizer: Optimizer | None, group: int = 0) -> float:
    """Return a group's learning rate, or NaN. One on a device would need a sync, and stays unknown."""
    rate = optimizer.param_groups[group].get("lr") if optimizer is not None and optimizer.param_groups else None
    return float(rate) if isinstance(rate, (int, float)) else math.nan


def wrapped_attribute(module: nn.Module) -> str | None:
    """Return the attribute under which DDP, DeepSpeed or `torch.compile` holds the model, or None for no wrapper."""
    engine = deepspeed_compat.engine_class()
    if issubclass(type(module), (nn.DataParallel, nn.parallel.DistributedDataParallel, engine)):
        return "module"
    return module_compat.COMPILED_MODULE if module_compat.is_compiled(module) else None


def one_of_each_class(modules: list[nn.Module]) -> list[nn.Module]:
    """Return the modules that are enough to ask about their classes. A large model has thousands, of a few classes."""
    return list(dict(zip(map(_identity, map(type, modules)), modules, strict=True)).values())


def unwrap(module: nn.Module) -> nn.Module:
    while (attribute := wrapped_attribute(module)) and (inner := module_compat.child(module, attribute)) is not None:
        module = inner
    return module


def unwrap_optimizer(optimizer: Optimizer) -> Optimizer:
    """Return the optimizer without the wrapper that Accelerate's `prepare` adds, or the stand-in for DeepSpeed's."""
    while type(optimizer).__module__ in ("accelerate.optimizer", _ACCELERATES_DEEPSPEED) and _has(
        optimizer, "optimizer"
    ):
        optimizer = vars(optimizer)["optimizer"]
    return optimizer if issubclass(type(optimizer), nn.Module) else stand_in_for(optimizer) or optimizer


def stand_in_for(obj: object) -> Optimizer | None:
    """Return the `EngineOptimizer` of a DeepSpeed engine or of one of its optimizers, if it has been made."""
    return vars(obj)[STAND_IN]() if _has(obj, STAND_IN) else None


def _has(obj: object, attribute: str) -> bool:
    """Return whether the object itself has the attribute. Unlike `hasattr`, this runs none of its code."""
    return bool(type(obj).__dictoffset__) and attribute in object.__getattribute__(obj, "__dict__")


def unwrap_scheduler(scheduler: object) -> object:
    is_wrapped = type(scheduler).__module__ in ("accelerate.scheduler", _ACCELERATES_DEEPSPEED)
    return vars(scheduler).get("scheduler", scheduler) if is_wrapped else scheduler


def unwrapped_path(model: nn.Module, path: str) -> str:
    """Return a module's path or a state dict's key, without the levels that wrappers add."""
    kept = []
    module: nn.Module | None = model
    for name in path.split("."):
        if module is None or name != wrapped_attribute(module):
            kept.append(name)
        module = module_compat.child(module, name) if module is not None else None
    return ".".join(kept)


def has_values(parameter: Tensor) -> bool:
    return not (nn.parameter.is_lazy(parameter) or parameter.is_meta or compat.is_fake(parameter))


def is_dense(tensor: Tensor) -> bool:
    """Return whether the tensor is an ordinary one of real numbers, with some values."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested
    has_storage = is_plain and not tensor.is_meta and compat.storage_id(tensor) != 0
    return has_storage and tensor.is_floating_point() and tensor.untyped_storage().nbytes() > 0


def is_trainable(parameter: Tensor) -> bool:
    """Return whether an optimizer's step may change the parameter. A frozen one may be of any dtype or class."""
    return has_values(parameter) and (parameter.requires_grad or parameter.grad is not None)


def can_refill(value: object) -> TypeGuard[Tensor]:
    """Return whether this is a plain tensor on a device, each of whose elements can be written to."""
    return is_writable(value) and not value.is_cpu


def is_writable(value: object) -> TypeGuard[Tensor]:
    """Return whether this is a plain tensor, each of whose elements can be written to."""
    if type(value) is not Tensor or value.is_meta:
        return False
    return value.layout is torch.strided and not value.is_inference() and 0 not in value.stride()
