"""Keeping a module of the script's apart from one of the same name that relight uses, such as statistics.py."""

import os
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

_LIBRARIES = ("psutil", "safetensors")


def forget_shadowed(loaded_by_python: Collection[str]) -> None:
    """Let the script import its own modules where relight has been first with the name."""
    for name in _shadowed().difference(loaded_by_python):
        sys.modules.pop(name, None)


@contextmanager
def scripts_modules_hidden() -> Iterator[None]:
    """Have imports in the block find the libraries, and leave the names to the script afterwards."""
    if not (names := _shadowed()):
        yield
        return
    before, folder = {name: sys.modules[name] for name in names if name in sys.modules}, sys.path.pop(0)
    for name, module in before.items():
        if str(getattr(module, "__file__", "")).startswith(os.path.join(os.path.abspath(folder), name)):
            del sys.modules[name]
    try:
        yield
    finally:
        sys.path.insert(0, folder)
        for name in names:
            sys.modules.pop(name, None)
        sys.modules.update(before)


def _shadowed() -> set[str]:
    """Return the libraries' names that the first folder on the path has a module for."""
    with suppress(OSError, IndexError):
        folder = sys.path[0] or "."
        files = set(os.listdir(folder)) if not os.path.exists(os.path.join(folder, "os.py")) else set()
        names = sys.stdlib_module_names.difference(sys.builtin_module_names).union(_LIBRARIES)
        packages = {name for name in names & files if os.path.exists(os.path.join(folder, name, "__init__.py"))}
        return packages | {name for name in names if f"{name}.py" in files}
    return set()
