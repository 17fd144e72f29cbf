"""The import hook that brings relight into a process once that imports torch, also in another environment.

It imports next to nothing, since every Python under the command pays for it.

Two files install it. sitecustomize.py reaches any environment, and relight.pth survives a command that sets PYTHONPATH.
"""

from __future__ import annotations

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import ModuleType

_PACKAGE = os.path.normpath(os.path.join(__file__, "..", "..", ".."))
_LENT = ("relight", "psutil", "safetensors")  # The two libraries' binaries suit every Python 3.
_OWN_PROGRAMS = ("relight.runtime.script", "relight.runtime.torchrun_main")


class Finder:
    """Lends relight and its libraries to an environment that lacks them, and waits for the import of torch."""

    def __init__(self) -> None:
        self._awaits_torch = True

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in _LENT and not ((own := self._found_by_others(name)) and own.origin):
            folders = [os.path.dirname(_PACKAGE), *os.environ.get("_RELIGHT_LIBRARIES", "").split(os.pathsep)]
            return PathFinder.find_spec(name, folders)
        if name == "torch" and self._awaits_torch:
            self._awaits_torch = False
            if "_RELIGHT_COMMAND" in os.environ and not any(own in sys.modules for own in _OWN_PROGRAMS):
                _call("relight.runtime.arrival", "await_torch")
                return self._found_by_others(name)  # The import that is under way has passed the new hooks.
        return None

    def _found_by_others(self, name: str) -> ModuleSpec | None:
        others = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        finders = others if name == "torch" else others[others.index(PathFinder) :]
        return next(filter(None, (finder.find_spec(name, None) for finder in finders)), None)


def install() -> None:
    if not any(isinstance(finder, Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, Finder())
        stacks = os.environ.get("_RELIGHT_LOOPS", "")
        if stacks and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0":  # There are newer ones by now.
            _call("relight.runtime.arrival", "rewrite_saved_loops")
        elif stacks not in ("", "[]"):
            _call("relight.runtime.rewriting", "rewrite_loops_of", stacks)


def _call(module: str, function: str, *arguments: str) -> None:
    try:
        getattr(import_module(module), function)(*arguments)
    except Exception as error:
        source = os.path.join(os.path.dirname(__file__), "_relight_gap.py")
        __import__("runpy").run_path(source)["record"](f"relight could not be loaded in it ({error!r})")
