"""An object's plain state: its state dict as it would be without the script's own overrides and hooks.

Those may print, count, merge weights or drop some, and under python they run only when the script itself saves.
"""

from collections import OrderedDict
from typing import Any

from torch import Tensor, nn
from torch.amp import GradScaler

from relight.torch_utils import module_compat
from relight.torch_utils.modules import modules_in, unwrap
from relight.torch_utils.overrides import is_scripts_code, library_method


def is_customised(obj: object) -> bool:
    """Return whether `state_dict()` would run code of the script's. `get_extra_state` is meant for this, and is run."""
    if not isinstance(obj, nn.Module):
        return _is_overridden(obj, "state_dict")
    for module in modules_in(unwrap(obj)):
        before, after = module_compat.state_dict_hooks(module)
        is_overridden = _is_overridden(module, "state_dict") or _is_overridden(module, module_compat.ADD_OWN_STATE)
        if is_overridden or any(map(is_scripts_code, (*before, *after))):
            return True
    return False


def has_own_format(obj: object) -> bool:
    """Return whether the script also loads the object in its own way, and so may not be able to use a plain state."""
    return _is_overridden(unwrap(obj) if isinstance(obj, nn.Module) else obj, "load_state_dict")


def loads_by_itself(module: nn.Module) -> bool:
    """Return whether code of the script's takes this module's part out of a state dict that is being loaded."""
    is_torchs = getattr(type(module), module_compat.LOAD_OWN_STATE) is getattr(nn.Module, module_compat.LOAD_OWN_STATE)
    is_overridden = not is_torchs and _is_overridden(module, module_compat.LOAD_OWN_STATE)
    return is_overridden or any(map(is_scripts_code, module_compat.load_hooks(module)))


def plain_state(obj: object, *, keep_vars: bool = False) -> Any:
    if isinstance(obj, nn.Module):
        return _add_module(obj, "", OrderedDict(), keep_vars)
    if isinstance(obj, GradScaler):
        return module_compat.scaler_state(obj)
    if method := library_method(type(obj), "state_dict"):
        return method(obj)
    return {name: value for name, value in vars(obj).items() if name != "optimizer"}  # as torch's schedulers have it


def load_plain_state(obj: object, state: Any) -> None:
    if isinstance(obj, GradScaler):
        state = {name: value.item() if isinstance(value, Tensor) else value for name, value in state.items()}
    if method := library_method(type(obj), "load_state_dict"):
        method(obj, state)
    else:
        vars(obj).update(state)


def _is_overridden(obj: object, name: str) -> bool:
    own = object.__getattribute__(obj, "__dict__")
    return is_scripts_code(own[name] if name in own else getattr(type(obj), name, None))


def _add_module(module: nn.Module, prefix: str, state: Any, keep_vars: bool) -> Any:
    """Do what `Module.state_dict` does, with the hooks and overrides of libraries alone."""
    before, after = module_compat.state_dict_hooks(module)
    for hook in before:
        if not is_scripts_code(hook):
            hook(module, prefix, keep_vars)
    if add_own_state := library_method(type(module), module_compat.ADD_OWN_STATE):
        add_own_state(module, state, prefix, keep_vars)
    for name, child in module_compat.own_children(module):
        _add_module(child, f"{prefix}{name}.", state, keep_vars)
    for hook in after:
        if not is_scripts_code(hook) and (changed := hook(module, state, prefix, {})) is not None:
            state = changed
    return state
