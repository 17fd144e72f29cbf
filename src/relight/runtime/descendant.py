"""Following a process that the command has started, in case it comes to train. Imports no torch."""

import functools
import sys
from contextlib import ExitStack
from typing import Any

from relight.record.command import Command
from relight.record.config import Program, RunConfig
from relight.record.events.writer import EventWriter, Role
from relight.runtime.own_program import own_program, running_ipython
from relight.runtime.process import ProtectedProcess
from relight.runtime.rewriting import rewritten_loops
from relight.runtime.script_mode import ScriptMode
from relight.runtime.signals import in_main_thread
from relight.util.patches import Function, Patch

# A launcher, a compile worker or a loader's worker does none of these, and so never gets relight's hooks on torch.
# `torch.compile` is among them so that it never traces the wrappers of the others.
_SIGNS_OF_A_MODEL = (
    Patch.NEW_PARAMETER,
    Patch.NEW_OPTIMIZER,
    Patch.BACKWARD,
    Patch.GRAD,
    Patch.NEW_GROUP,
    Patch.COMPILE,
    Patch.OPEN_LOADER,
)


def follow(program: Program | None = None) -> ProtectedProcess | None:
    """Follow this process if it runs under `relight run` and is no notebook, and return its protection."""
    if ProtectedProcess.active is None and (command := Command.inherited()) and not running_ipython():
        DescendantMode(command, program or own_program()).start()
    return ProtectedProcess.active


class DescendantMode(ScriptMode):
    """Protects a process from its first model on, and learns of its end without having started its script."""

    def __init__(self, command: Command, program: Program) -> None:
        config = RunConfig(
            program=program,
            folder=command.folder,
            folder_was_named=command.folder_was_named,
            policy=command.policy,
            on_divergence=command.on_divergence,
            snapshot_every=command.snapshot_every,
            hang_timeout_s=command.hang_timeout_s,
            resumes=command.resumes,
        )
        super().__init__(EventWriter(command.root, role=Role.BYSTANDER), config, command=command)
        self._signs = ExitStack()

    def start(self) -> None:
        self.process.start(at_import=False)
        hooks = self.process.hooks
        hooks.callback(self._signs.close)
        for patch in _SIGNS_OF_A_MODEL:
            patch.install(self._signs, functools.partial(self._around_sign, patch))
        rewritten_loops().on_header = self._on_saved_loop
        self.take_excepthook()
        self.note_exit_codes()
        Patch.HARD_EXIT.install(hooks, self._around_hard_exit)
        Patch.PRINT_ERROR.install(hooks, self._around_print_error)
        Patch.TASK_ERROR.install(hooks, self._around_task_error)

    def wake(self) -> None:
        self._signs.close()
        self.process.protect_once_imported()

    def _on_saved_loop(self) -> None:
        """Wake for a loop that makes its model only inside."""
        if not _is_helper():
            self.wake()
            if self.process.resumption:
                self.process.resumption.on_header()

    def _around_sign(self, patch: Patch, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if _is_helper():
            return original(*args, **kwargs)
        self._signs.close()
        is_outermost = patch.target() is original  # Otherwise the script's own wrapper has called, and must not again.
        self.wake()
        return (patch.target() if is_outermost else original)(*args, **kwargs)  # By now that is relight's real hook.

    def _around_task_error(self, original: Function, wrapper: object, error: BaseException, /, *args: Any) -> None:
        """End the training of a pool's task that has failed. The worker's next task is a training of its own."""
        process = self.process
        if process.placement and process.placement.is_placed and in_main_thread() and not process.events.rank_info:
            self._fail(error)
            process.end()
            process.close(device_is_lost=True)  # It may be, and the slots go with the memory anyway.
            follow(process.config.program)
        original(wrapper, error, error.__traceback__)

    def _around_hard_exit(self, original: Function, /, status: int) -> None:
        """End in good order. A fork of `multiprocessing` always leaves this way, and runs no exit handlers."""
        try:
            if in_main_thread() and not self.process.shutdown.is_closed:
                self._leaving = self._leaving or (SystemExit(status) if status else None)
                self.process.at_exit()
        finally:
            original(status or int(self.fails_on_exit))

    def _around_print_error(self, original: Function, /, *args: Any, **kwargs: Any) -> None:
        """Take the error that ends a child of `multiprocessing`, which calls no hook for it."""
        caller, error = sys._getframe(2), sys.exc_info()[1]
        if (
            error
            and caller.f_code.co_name == "_bootstrap"
            and caller.f_globals["__name__"] == "multiprocessing.process"
        ):
            self._fail(error, lambda: original(*args, **kwargs))
        else:
            original(*args, **kwargs)


def _is_helper() -> bool:
    """Return whether this is a loader's worker, or a spawned process that is only importing its parent's script."""
    processes, data = sys.modules.get("multiprocessing.process"), sys.modules.get("torch.utils.data")
    is_importing = processes is not None and getattr(processes.current_process(), "_inheriting", False)
    return is_importing or (data is not None and data.get_worker_info() is not None)
