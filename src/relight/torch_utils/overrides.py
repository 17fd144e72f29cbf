"""Telling the script's own methods from those of torch and other libraries."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, cast

from torch.optim import Optimizer

from relight.torch_utils import module_compat
from relight.torch_utils.callsite import is_script_file


def is_scripts_code(function: Any) -> bool:
    """Return whether a function, a method or a hook is written in the script's own files."""
    function = inspect.unwrap(function.func if isinstance(function, functools.partial) else function)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return code is not None and is_script_file(code.co_filename)


def library_method(cls: type, name: str) -> Callable[..., Any] | None:
    """Return the method that the class would have without the script's overrides."""
    methods = (vars(base)[name] for base in cls.__mro__ if name in vars(base))
    return next((method for method in methods if not is_scripts_code(method)), None)


def has_own_step(optimizer: Optimizer) -> bool:
    """Return whether the script has written the optimizer's `step`, which may then do anything with the gradients."""
    return _has_own_step(cast(Any, type(optimizer)))


def may_change_gradients(optimizer: Optimizer) -> bool:
    """Return whether the script's code runs between the call of `step` and the update."""
    return module_compat.has_step_hooks(optimizer) or has_own_step(optimizer)


def takes_closure(optimizer: Optimizer) -> bool:
    """Return whether `step` calls its first parameter a closure. It may as well be the model, which is callable too."""
    return _takes_closure(cast(Any, type(optimizer)))


@functools.cache
def _has_own_step(cls: Any) -> bool:
    return is_scripts_code(cls.step)


@functools.cache
def _takes_closure(cls: Any) -> bool:
    for step in (vars(base)["step"] for base in cls.__mro__ if "step" in vars(base)):
        for first in list(inspect.signature(step).parameters.values())[1:2]:
            if first.kind is not first.VAR_POSITIONAL:  # That one is passed on to the base class.
                return "closure" in first.name
    return False
