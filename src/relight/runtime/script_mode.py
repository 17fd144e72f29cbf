"""The hooks through which relight learns how a script ends. Imports no torch."""

import ctypes
import importlib
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType
from typing import TYPE_CHECKING

from relight.record.command import Command
from relight.record.config import RunConfig
from relight.record.events.writer import EventWriter
from relight.record.resuming import NOT_REACHED
from relight.runtime.mode import Mode
from relight.runtime.process import ProtectedProcess
from relight.runtime.shutdown import ExitReason
from relight.runtime.signals import workers_may_die
from relight.runtime.tracebacks import hide_own_frames, uncaught_error
from relight.util.console import say
from relight.util.errors import chain_of
from relight.util.patches import Function, Patch
from relight.util.signals import ORDERS_TO_STOP, REQUESTS_TO_STOP

if TYPE_CHECKING:
    from relight.runtime.wiring import Training


class ScriptMode(Mode):
    """Turns an uncaught error, an exit code and the end of the interpreter into a shutdown."""

    def __init__(
        self,
        events: EventWriter,
        config: RunConfig,
        ask_for_standby: Callable[[], None] | None = None,
        command: Command | None = None,
    ) -> None:
        self.process = ProtectedProcess(events, config, self, command)
        self.fails_on_exit = False  # The script has ended well, and its last checks have not.
        self._ask_for_standby = ask_for_standby
        self._leaving: SystemExit | None = None

    def take_excepthook(self) -> None:
        Patch.EXCEPTHOOK.install(self.process.hooks, self._around_excepthook)

    def note_exit_codes(self) -> None:
        """Watch `sys.exit`. An exit handler is not told the code, and `sys.exit(1)` must not count as finished."""
        Patch.EXIT.install(self.process.hooks, self._around_exit)

    def script_exited(self, leaving: SystemExit) -> None:
        """Take a SystemExit as the failure that it may be: launchers such as Hydra catch an error and exit with 1."""
        if self.process.training is None or self.process.shutdown.outcome:
            return
        if type(leaving).__name__ == "SIGTERMException":  # Lightning's answer to SIGTERM saves nothing, and has code 0.
            self.process.graceful_stop(signal.SIGTERM)
        elif leaving.code not in (0, None):
            self._fail(leaving)
        else:
            self._save_if_cut_short(leaving)

    def on_protected(self, training: "Training") -> None:
        Patch.THREAD_EXCEPTHOOK.install(self.process.hooks, self._around_thread_excepthook)
        training.watch_interruptions(self.process.memory)

    def on_run_made(self) -> None:
        if self._ask_for_standby:
            self._ask_for_standby()

    def on_fork(self) -> None:
        if self.process.placement:  # By name, since that module builds on this one.
            ProtectedProcess.active = None
            importlib.import_module("relight.runtime.descendant").follow(self.process.config.program)

    def at_exit(self) -> None:
        shutdown = self.process.shutdown
        if shutdown.outcome is None and (error := uncaught_error()):
            self._fail(error, lambda: None)  # The script's own hook has printed it.
        if shutdown.outcome is None and self._leaving:
            self._fail(self._leaving)
        self._save_if_cut_short(None)
        if shutdown.outcome is None and (resumption := self.process.resumption) and resumption.awaited:
            resumption.say_refusal(NOT_REACHED)
            self.fail_at_exit(SystemExit(1))
        self._finish()
        self.process.end()

    def _save_if_cut_short(self, leaving: SystemExit | None) -> None:
        """Save if the script ends with code 0 after it has caught Ctrl-C, a signal to stop, or the gate's error."""
        process, training = self.process, self.process.training
        if training is None or process.shutdown.outcome or process.config.replay_of:
            return
        declared = training.checkpointer.declared
        meaningful = REQUESTS_TO_STOP if declared and declared.is_scripts and declared.open_loops else ORDERS_TO_STOP
        # One that relight's own handler has taken came too late to stop anything.
        received = process.memory.signals() - {training.stop.request.number}
        handled = [number for number in meaningful if number in received and signal.getsignal(number) != signal.SIG_IGN]
        if (handled and training.loop.may_have_trained) or process.reporter.last_stop:
            why = ExitReason(error=leaving, signal=next(iter(handled), None), was_caught=True)
            if message := process.shut_down(why).message:
                say(message)

    def _finish(self) -> None:
        training = self.process.training
        if training is None or self.process.shutdown.outcome:
            return
        try:
            training.finish()
        except Exception as error:
            self.fail_at_exit(error)
        else:
            self.process.reporter.sum_up(training.loop.step)

    def fail_at_exit(self, error: BaseException) -> None:
        self._fail(error)
        self.fails_on_exit = True
        _fail_on_exit()

    def _fail(self, error: BaseException, print_traceback: Callable[[], object] | None = None) -> None:
        with workers_may_die():  # A worker's pipe breaks first, and its SIGCHLD comes a moment later.
            hide_own_frames(error)
            message = self.process.shut_down(ExitReason(error=error)).message
            try:
                if print_traceback:
                    print_traceback()
            finally:
                if message:
                    say(f"\n{message}" if print_traceback else message)

    def _around_excepthook(self, original: Function, kind: type, error: BaseException, _: TracebackType | None) -> None:
        self._fail(error, lambda: original(kind, error, error.__traceback__))

    def _around_thread_excepthook(self, original: Function, failure: threading.ExceptHookArgs) -> None:
        training, error = self.process.training, failure.exc_value
        if error and training and threading.get_ident() == training.loop.thread and not isinstance(error, SystemExit):
            self._fail(error, lambda: original(failure))
            return
        if error and training and training.threads.own() and not isinstance(error, SystemExit):
            with suppress(Exception):  # Other threads train on, so the save waits for the script's end.
                for incident in training.explain(list(chain_of(error))):
                    self.process.reporter.report(incident)
            hide_own_frames(error)
        original(failure)

    def _around_exit(self, original: Function, code: object = None, /) -> None:
        """Keep the exit with the error that it answers, as in Hydra or `mp.spawn`. Its frames hold the model."""
        try:
            original(code)
        except SystemExit as leaving:
            if threading.current_thread() is threading.main_thread():
                is_passed_on = self._leaving is not None and self._leaving.code == code and not leaving.__context__
                self._leaving = None if code in (0, None) else self._leaving if is_passed_on else leaving
            raise


def _fail_on_exit() -> None:
    """Make the exit code 1 from inside an exit handler. `os._exit` would lose what the script's files have buffered."""
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
