"""The private names of torch's modules, optimizers, schedulers and scalers."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable
from itertools import chain, repeat
from operator import methodcaller
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

LAST_RATES = "_last_lr"  # of a scheduler
MODULE_CALL = "_call_impl"
ADD_OWN_STATE = "_save_to_state_dict"
LOAD_OWN_STATE = "_load_from_state_dict"
EXTRA_STATE = "_extra_state"  # the key of what `get_extra_state` returns
COMPILED_MODULE = "_orig_mod"
MODULE_REGISTRIES = ("_modules", "_parameters", "_buffers")
_STATE_HOOKS = ("_state_dict_pre_hooks", "_state_dict_hooks")
_STATE_METHODS = ("state_dict", ADD_OWN_STATE, "get_extra_state", "__getattribute__")
_values = methodcaller("values")


def attributes_of(module: nn.Module) -> dict[str, Any]:
    """Return a module's `__dict__`. A traced module keeps its contents in a second module."""
    names: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return vars(names["_actual_script_module"]) if "_actual_script_module" in names else names


def own_children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    return _registered(module, "_modules")


def own_parameters(module: nn.Module) -> list[tuple[str, Tensor]]:
    return _registered(module, "_parameters")


def own_buffers(module: nn.Module) -> list[tuple[str, Tensor]]:
    return _registered(module, "_buffers")


def module_tree(model: nn.Module) -> list[nn.Module]:
    """Return what `modules` yields, in the same order. It is quicker, since it makes no names."""
    found, waiting = {}, [model]
    while waiting:
        module = waiting.pop()
        if (key := object.__hash__(module)) not in found:
            found[key] = module
            if children := attributes_of(module).get("_modules"):
                waiting += [child for _, child in list(children.items())[::-1] if child is not None]
    return list(found.values())


def parameters_of_each(modules: Iterable[nn.Module]) -> list[Tensor]:
    return _members_of_each(modules, "_parameters")


def buffers_of_each(modules: Iterable[nn.Module]) -> list[Tensor]:
    return _members_of_each(modules, "_buffers")


def state_outline(modules: list[nn.Module]) -> tuple[list[Any], list[Any]] | None:
    """Return all that decides the keys of a state dict, and the parameters and buffers, of which some may be None.

    Returns None if any other code than torch's own has a part in it. `modules` is the whole tree. A large model has
    thousands, so no Python code runs for each.
    """
    classes = list(map(object.__hash__, map(type, modules)))  # A class itself may hold a model, in a closure.
    distinct = dict(zip(classes, map(type, modules), strict=True)).values()
    if any(getattr(each, name) is not getattr(nn.Module, name) for each in distinct for name in _STATE_METHODS):
        return None
    attributes = list(map(vars, modules))
    if any(any(map(dict.get, attributes, repeat(name))) for name in (*_STATE_HOOKS, "state_dict", ADD_OWN_STATE)):
        return None
    names = (*MODULE_REGISTRIES, "_non_persistent_buffers_set")
    registries: list[list[Any]] = [list(map(dict.get, attributes, repeat(name))) for name in names]
    if not set(map(type, chain(*registries))) <= {dict, OrderedDict, set}:
        return None
    children, parameters, buffers = (chain.from_iterable(map(_values, filter(None, each))) for each in registries[:3])
    keys = [(list(map(len, each)), list(chain.from_iterable(each))) for each in registries]
    return [classes, keys, list(map(object.__hash__, children))], [*parameters, *buffers]


def _members_of_each(modules: Iterable[nn.Module], registry: str) -> list[Any]:
    registries = [members for module in modules if (members := attributes_of(module).get(registry))]
    return [member for members in registries for _, member in list(members.items()) if member is not None]


def _registered(module: nn.Module, registry: str) -> list[tuple[str, Any]]:
    members = attributes_of(module).get(registry, {})  # A half-built module has none.
    return [(name, member) for name, member in list(members.items()) if member is not None] if members else []


def buffer_slots(module: nn.Module) -> list[tuple[dict[str, Tensor | None], str, bool]]:
    """Return the dict and key of each of the module's own buffers, which may be replaced, and whether it is saved."""
    names = attributes_of(module)
    buffers, unsaved = names.get("_buffers", {}), names.get("_non_persistent_buffers_set", ())
    return [(buffers, name, name not in unsaved) for name in buffers.keys()]  # noqa: SIM118 (TorchScript's has no iter)


def child(module: nn.Module, name: str) -> nn.Module | None:
    children = attributes_of(module).get("_modules", {})
    return children[name] if name in children else None  # noqa: SIM401 (TorchScript's has no get)


def is_replica_of(module: nn.Module, original: nn.Module) -> bool:
    """Return whether DataParallel has made the module from `original`. Its copies are shallow, and share the hooks."""
    names = attributes_of(module)
    return names.get("_is_replica", False) and names["_forward_hooks"] is attributes_of(original).get("_forward_hooks")


def hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    kinds = ("_forward_pre_hooks", "_forward_hooks", "_backward_hooks")
    return [hook for kind in kinds for _, hook in _registered(module, kind)]


def state_dict_hooks(module: nn.Module) -> tuple[list[Any], list[Any]]:
    """Return the hooks that run before and after the module adds itself to a state dict."""
    before, after = ([hook for _, hook in _registered(module, kind)] for kind in _STATE_HOOKS)
    return before, after


def load_hooks(module: nn.Module) -> list[Any]:
    """Return the hooks that see a state dict before the module loads it."""
    return [getattr(hook, "hook", hook) for _, hook in _registered(module, "_load_state_dict_pre_hooks")]


def is_built(module: nn.Module) -> bool:
    """Return whether `Module.__init__` has run."""
    return "_modules" in attributes_of(module)


def is_compiled(module: nn.Module) -> bool:
    """Return whether this is the wrapper that `torch.compile` makes, without importing the compiler."""
    return issubclass(type(module), getattr(sys.modules.get("torch._dynamo"), "OptimizedModule", ()))


def inner_schedulers(scheduler: object) -> list[object]:
    """Return the parts of a `SequentialLR` or a `ChainedScheduler`, whose states it includes."""
    return list(vars(scheduler).get("_schedulers", ()))


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Return whether hooks besides relight's one global hook run before the optimizer's step."""
    everywhere = sys.modules[Optimizer.__module__]._global_optimizer_pre_hooks
    return len(everywhere) > 1 or bool(vars(optimizer).get("_optimizer_step_pre_hooks"))


def scale_of(scaler: Any) -> Tensor | None:
    """Return a GradScaler's factor as a tensor, since `get_scale` waits for the device."""
    scale = getattr(scaler, "_scale", None)
    return None if scale is None else cast(Tensor, scale.reshape(()))


def scaler_state(scaler: Any) -> dict[str, Any]:
    """Return a GradScaler's state dict with its two counters as tensors, since `state_dict` waits for the device."""
    if scaler._scale is None:
        return torch.amp.GradScaler.state_dict(scaler)
    settings = {name: getattr(scaler, f"_{name}") for name in ("growth_factor", "backoff_factor", "growth_interval")}
    return settings | {"scale": scaler._scale, "_growth_tracker": scaler._growth_tracker}
