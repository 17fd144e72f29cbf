"""The first of relight's code to run in a process that the command has started. Imports no torch."""

import os
import sys
from types import ModuleType

from relight.util.descriptors import mark_as_followed
from relight.util.import_hooks import SLOW_MODULES, import_without_gc, when_imported


def await_torch() -> None:
    """Follow this process once it has imported torch. So far it may only be asking whether torch is installed."""
    for name in SLOW_MODULES:
        import_without_gc(name)
    when_imported("torch", _follow)
    mark_as_followed()


def rewrite_saved_loops() -> None:
    """Rewrite the loops that are saved by now, in a rank that torchrun has restarted by itself."""
    from relight.record.command import Command
    from relight.record.resuming import saved_stacks
    from relight.runtime.rewriting import RewrittenLoops

    if command := Command.inherited():
        RewrittenLoops(saved_stacks(command.root, command.home)).install()


def _follow(_torch: ModuleType) -> None:
    from relight.util.console import say
    from relight.util.shadowing import scripts_modules_hidden

    try:
        with scripts_modules_hidden():
            from relight.runtime.descendant import follow

        follow()
    except Exception as error:
        say(f"relight: cannot protect process {os.getpid()} of {sys.executable} ({error!r}). It goes on.")
