"""Reading the script's variables and the objects in them, without running any of the script's code."""

import ctypes
import inspect
import re
import sys
import traceback
import types
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from relight.record.checkpoint.manifest import MAIN_MODEL
from relight.torch_utils.callsite import is_users, running_frames
from relight.torch_utils.module_compat import is_built
from relight.torch_utils.modules import STAND_IN, unwrap, unwrap_optimizer
from relight.util.errors import chain_of

Variables = dict[int, tuple[str, Any]]  # the script's variable and its value, by the value's id
_MAX_DEPTH = 2
_MAX_MEMBERS = 200
_MEANINGLESS = ("self", "cls", "module", "args", "kwargs")
_OPAQUE = (type, types.ModuleType, types.FunctionType, str, bytes)


def variables_of(frame: types.FrameType, *, write_back: bool = False) -> list[tuple[str, Any]]:
    """Return a frame's variables, and leave no reference to their values behind."""
    scope = frame.f_locals
    variables = list(scope.items())
    if write_back:
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    # Before Python 3.13 the frame keeps this copy, and with it every tensor that the function deletes later.
    # Its three references are the frame's, `scope` and the argument; a fourth is the script's own `locals()`.
    is_copy = type(scope) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and sys.getrefcount(scope) <= 3 and sys.gettrace() is None:
        scope.clear()
    return variables


def namespace_of(obj: object) -> dict[str, Any]:
    """Return the object's `__dict__`, or an empty one. Unlike `vars`, this does not wake a proxy or a lazy module."""
    try:
        names = object.__getattribute__(obj, "__dict__")
    except Exception:
        return {}
    return names if issubclass(type(names), dict) else {}


def members_of(obj: Any) -> Iterable[tuple[Any, Any]]:
    """Return the items of a plain list or tuple by index, and the attributes of any other object by name."""
    return enumerate(obj) if type(obj) in (list, tuple) else list(dict.items(namespace_of(obj)))


def named_objects(error: BaseException | None = None) -> Variables:
    """Return the script's models, optimizers, schedulers, scalers and tensors with their names, by id.

    The search starts from its globals, its running frames and the frames that `error` has left.
    """
    unwound = [frame for link in chain_of(error) for frame, _ in traceback.walk_tb(link.__traceback__)] if error else []
    level = [item for frame in (*running_frames(), *filter(is_users, unwound)) for item in variables_of(frame)]
    level += list(namespace_of(sys.modules.get("__main__")).items())
    level = [(name, value) for name, value in level if type(name) is str]
    named: Variables = {}
    for _ in range(_MAX_DEPTH + 1):
        holders = {}
        for name, value in (item for item in level if not is_history(item[0])):
            # By type, not isinstance: that would run the code of any proxy that the script holds.
            is_state = issubclass(type(value), (Optimizer, Tensor, GradScaler)) or STAND_IN in namespace_of(value)
            if is_state or _is_model(value) or is_scheduler(value):
                value = unwrap(value) if _is_model(value) else unwrap_optimizer(value)
                if name not in _MEANINGLESS and (id(value) not in named or name == MAIN_MODEL):
                    named[id(value)] = name, value
            elif not name.startswith("__"):
                holders[id(value)] = name, value
        level = [member for name, value in holders.values() for member in _named_members(name, value)]
    return named


def is_scheduler(obj: object) -> bool:
    """Return whether the object has a state dict and an optimizer, but no model. timm's derive from no torch class."""
    members, cls = namespace_of(obj), type(obj)
    if not issubclass(type(members.get("optimizer")), Optimizer) or issubclass(cls, (Optimizer, nn.Module)):
        return False
    has_state = hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict")
    is_wrapper = hasattr(cls, "zero_grad")  # such as DeepSpeed's, whose state is one rank's share
    return has_state and not is_wrapper and not any(map(_is_model, list(members.values())))


def expression_for(model: nn.Module, variables: Mapping[str, Any]) -> str | None:
    """Return the name of a variable that holds the model, or else of a variable's attribute that does."""
    direct = [(name, value) for name, value in list(variables.items()) if not is_history(name)]
    holders = [(name, value) for name, value in direct if not issubclass(type(value), (dict, list, tuple))]
    members = [(f"{name}.{key}", member) for name, value in holders for key, member in _named_members("module", value)]
    return next((name for name, obj in (*direct, *members) if _is_model(obj) and unwrap(obj) is unwrap(model)), None)


def is_history(name: str) -> bool:
    """Return whether IPython keeps a cell's output, such as the result of `model.to(device)`, under this name."""
    return name[:1] in "_O" and bool(re.fullmatch(r"_+\d*|_oh|Out", name))


def _is_model(obj: Any) -> bool:
    return issubclass(type(obj), nn.Module) and is_built(obj)


def _named_members(name: str, value: Any) -> list[tuple[str, Any]]:
    """Return the first few members of the variable `name`, each with the name that it would be saved under."""
    kind = type(value)
    if issubclass(kind, _OPAQUE):
        return []
    # In one native call: a thread or a signal's handler may add to a dict meanwhile.
    pairs = list(islice(dict.items(value) if issubclass(kind, dict) else members_of(value), _MAX_MEMBERS))
    if kind in (list, tuple):
        return [(f"{name}_{index}", item) for index, item in pairs]
    return [(name if key == "module" else key, member) for key, member in pairs if isinstance(key, str)]


def slots_of(kind: type) -> dict[str, types.MemberDescriptorType]:
    """Return the descriptors of what the class and its bases have in `__slots__`, by name."""
    owners = (names for names in map(vars, type.__getattribute__(kind, "__mro__")) if "__slots__" in names)
    return {name: each for names in owners for name, each in names.items() if type(each) is types.MemberDescriptorType}


def slot_values(obj: object) -> dict[str, Any]:
    """Return the attributes that the object has in `__slots__`, less those that are not set."""
    found = {}
    for name, slot in slots_of(type(obj)).items():
        with suppress(AttributeError):
            found[name] = slot.__get__(obj)
    return found
