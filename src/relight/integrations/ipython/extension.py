"""The IPython extension: its hooks on the shell, and `%relight`. Imports no torch."""

import sys
import threading
from contextlib import ExitStack
from typing import Any

from IPython.core.error import UsageError
from IPython.display import SVG, display

from relight.integrations.ipython.notebook import Notebook
from relight.report.plot import memory_svg
from relight.runtime.process import ProtectedProcess
from relight.runtime.tracebacks import hide_own_frames
from relight.util.console import say

_hooks = ExitStack()


def load(shell: Any) -> None:
    """Protect the kernel, and install the hooks on the shell."""
    if ProtectedProcess.active:
        say("relight: this process is protected already, as a script.")
        return
    Notebook(shell.user_ns).on_load()
    extension = _Extension(shell)
    shell.events.register("post_run_cell", extension.after_cell)
    _hooks.callback(shell.events.unregister, "post_run_cell", extension.after_cell)
    shell.register_magic_function(extension.relight, "line", "relight")
    _hooks.callback(shell.magics_manager.magics["line"].pop, "relight", None)
    extension.wrap_showtraceback()


def unload() -> None:
    """End the protection, and remove the hooks on the shell."""
    with _hooks:
        if notebook := _notebook():
            notebook.close()


def _notebook() -> Notebook | None:
    """Return the present `Notebook`. Each new `Run` replaces it, so the hooks keep no reference to one."""
    process = ProtectedProcess.active
    return process.mode if process and isinstance(process.mode, Notebook) else None


class _Extension:
    """The functions that the shell calls."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._thread = threading.get_ident()

    def wrap_showtraceback(self) -> None:
        """Make the shell's tracebacks end in the user's code, and not in the guard's."""
        shell, original = self._shell, self._shell.showtraceback
        was_replaced = "showtraceback" in vars(shell)  # by another extension, whose function has to come back

        def showtraceback(exc_tuple: Any = None, *args: Any, **kwargs: Any) -> Any:
            if exc_tuple is None and (error := sys.exc_info()[1]) and _notebook():
                hide_own_frames(error)
                exc_tuple = type(error), error, error.__traceback__
            return original(exc_tuple, *args, **kwargs)

        def unwrap() -> None:
            if shell.showtraceback is showtraceback:
                del shell.showtraceback
                vars(shell).update({"showtraceback": original} if was_replaced else {})

        shell.showtraceback = showtraceback
        _hooks.callback(unwrap)

    def after_cell(self, result: Any) -> None:
        """Fail the cell if it has left an error behind, and report on its end."""
        # A subshell runs its cells in another thread, in the middle of the training.
        notebook = _notebook()
        if notebook is None or result is None or threading.get_ident() != self._thread:
            return
        if result.error_in_exec is None and (error := notebook.error_left_by_cell()):
            hide_own_frames(error)
            self._shell.showtraceback((type(error), error, error.__traceback__))
            result.error_in_exec, self._shell.last_execution_succeeded = error, False
        if notebook.end_cell(result.error_in_exec):  # Drop the shell's references to the uncut traceback too.
            if (last := getattr(sys, "last_value", None)) is not None and last is result.error_in_exec:
                sys.last_traceback = last.__traceback__
            self._shell.InteractiveTB.tb = None

    def relight(self, line: str) -> None:
        """Show the state of protection, the last incident and the memory plot."""
        if line.strip():
            raise UsageError('%relight takes no arguments. For settings: relight.protect(on_bad_batch="skip", dir=...)')
        if notebook := _notebook():
            print(notebook.status())
            if hasattr(self._shell, "kernel") and (plot := memory_svg(notebook.events.folder)):
                display(SVG(plot))
