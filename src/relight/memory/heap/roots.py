"""The variables from which a search of the heap starts."""

import sys
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple

from relight.memory.heap.referents import is_scripts_module
from relight.torch_utils.callsite import is_script, is_users
from relight.torch_utils.variables import members_of, namespace_of, variables_of


class Scope(NamedTuple):
    """The variables of one frame, module or class."""

    key: str  # tells variables of one name apart
    variables: list[tuple[str, object]]


def own_scopes(frames: Iterable[FrameType]) -> list[Scope]:
    """Return the script's globals, its frames and its modules, in the order in which their names are preferred."""
    main = namespace_of(sys.modules["__main__"])
    frames = [frame for frame in frames if frame.f_globals is not main or frame.f_code.co_name != "<module>"]
    scopes = [_scope("", main.items()), *map(_of_frame, filter(is_script, frames))]
    scopes += [_of_module(name, module) for name, module in list(sys.modules.items()) if is_scripts_module(module)]
    return [*scopes, Scope("sys", [("sys.last_traceback", getattr(sys, "last_traceback", None))])]


def library_frames(frames: Iterable[FrameType]) -> list[Scope]:
    return [_of_frame(frame) for frame in frames if is_users(frame) and not is_script(frame)]


def library_modules() -> list[Scope]:
    """Return the libraries' globals, and their classes' attributes: matplotlib keeps its figures in a class."""
    scopes = []
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] not in ("torch", "relight", "sympy", "sys", "builtins"):
            scopes.append(scope := _of_module(name, module))
            for path, value in scope.variables:
                if issubclass(type(value), type) and vars(value).get("__module__") == name:
                    held = [pair for pair in vars(value).items() if issubclass(type(pair[1]), (dict, list))]
                    scopes.append(_scope(path, held, f"{path}."))
    return scopes


def _of_frame(frame: FrameType) -> Scope:
    return _scope(f"{frame.f_code.co_filename}:{frame.f_code.co_firstlineno}", variables_of(frame))


def _of_module(name: str, module: object) -> Scope:
    return _scope(name, members_of(module), f"{name}.")


def _scope(key: str, variables: Iterable[tuple[str, object]], prefix: str = "") -> Scope:
    named = [(name, value) for name, value in list(variables) if type(name) is str and not name.startswith("__")]
    named.sort(key=lambda pair: pair[0].startswith("_"))  # A notebook's `_5` is a poor name for its `features`.
    return Scope(key, [(prefix + name, value) for name, value in named])
