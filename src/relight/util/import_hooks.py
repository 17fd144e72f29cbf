"""Acting once the script has imported a module. A script may set variables that torch reads as it is imported."""

import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Execute = Callable[[ModuleType], None]

SLOW_MODULES = ("torch", "torch._dynamo")  # Making an optimizer imports the second, which takes as long as the first.
_executed: set[str] = set()  # Their code has run, though importlib may not have finished with them yet.


def when_imported(name: str, callback: Execute, *, before: bool = False) -> Callable[[], None]:
    """Call `callback` once the module has been imported, and return a function that cancels this.

    With `before`, the call comes as the import begins.
    """

    def execute_and_call(execute: Execute, module: ModuleType) -> None:
        if before:
            call(module)
        execute(module)
        _executed.add(name)
        call(module)

    def call(module: ModuleType) -> None:
        if watcher in sys.meta_path:
            watcher.leave()
            callback(module)

    watcher, module = _Watcher(name, execute_and_call), sys.modules.get(name)
    if module is not None and (before or not _is_being_imported(module)):
        callback(module)
        return watcher.leave
    sys.meta_path.insert(0, watcher)
    if module is not None:
        _at_end_of_import(module, call)
    return watcher.leave


def _is_being_imported(module: ModuleType) -> bool:
    """Return whether the module's code is still running, as that of `safetensors.torch` is while it imports torch."""
    spec = getattr(module, "__spec__", None)
    return getattr(spec, "_initializing", False) and spec.name not in _executed  # type: ignore[union-attr]


def _at_end_of_import(module: ModuleType, call: Execute) -> None:
    """Call back when importlib clears the flag on the module's spec. It is too late to step in front of its loader."""
    spec: Any = module.__spec__

    class WatchedSpec(type(spec)):  # type: ignore[misc]
        def __setattr__(self, name: str, value: object) -> None:
            super().__setattr__(name, value)
            if name == "_initializing" and sys.modules.get(spec.name) is module:
                call(module)

    spec.__class__ = WatchedSpec


def import_without_gc(name: str) -> None:
    """Pause the garbage collector whenever this module comes to be imported.

    The collector takes a fifth of torch's import time and finds next to nothing, so this pays for relight's own start.
    """

    def execute_without_collecting(execute: Execute, module: ModuleType) -> None:
        watcher.leave()
        if gc.isenabled():
            gc.collect()  # Under python the import frees a model that the script has dropped.
        with collector_paused():
            execute(module)
            if not gc.get_freeze_count():  # Into the oldest generation at once, and not by two more collections.
                gc.freeze()
                gc.unfreeze()

    sys.meta_path.insert(0, watcher := _Watcher(name, execute_without_collecting))


@contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Watcher:
    """An import hook that passes the execution of one module through `around`."""

    def __init__(self, name: str, around: Callable[[Execute, ModuleType], None]) -> None:
        self._name, self._around = name, around
        self._searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True  # Another hook like this one may ask every finder in turn.
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def watched(module: ModuleType) -> None:
                if module.__name__ == self._name:  # One loader may serve many modules.
                    self._around(execute, module)
                else:
                    execute(module)

            spec.loader.exec_module = watched  # type: ignore[method-assign]
        return spec

    def leave(self) -> None:
        # A new list, because the import that is under way may be looping over the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
