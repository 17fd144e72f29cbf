"""Protection for one process, from before torch is imported until the process ends. Imports no torch itself."""

import atexit
import dataclasses
import functools
import os
import re
import signal
import sys
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, ClassVar

from relight.incidents.advice import RunContext
from relight.record.config import RunConfig
from relight.record.events.writer import EventWriter
from relight.record.policy import Policy
from relight.record.rank_join import move_together
from relight.record.shm import SharedMemory
from relight.report.reporter import Reporter
from relight.runtime.mode import Mode
from relight.runtime.shutdown import ExitReason, ExitReport, Shutdown
from relight.runtime.stack_server import StackServer
from relight.supervisor.watchdog.stack_client import StackClient
from relight.supervisor.writer import WriterProcess
from relight.util.console import say
from relight.util.errors import reason
from relight.util.files import display_path
from relight.util.import_hooks import when_imported
from relight.util.shadowing import scripts_modules_hidden
from relight.util.signals import exit_by_signal

if TYPE_CHECKING:
    from relight.runtime.wiring import Training

_OLDEST_TORCH = (2, 9)


class ProtectedProcess:
    """Joins the run folder, the shutdown and, once the script has imported torch, the `Training`.

    `mode` supplies what differs between a script, a replay and a notebook.
    """

    active: ClassVar["ProtectedProcess | None"] = None

    def __init__(self, events: EventWriter, config: RunConfig, mode: Mode) -> None:
        self.events, self.config, self.mode = events, config, mode
        self.training: Training | None = None
        self.reporter = Reporter(events, _context_of(config, events))
        self.shutdown = Shutdown(config, events, self.reporter, mode)
        self.hooks = ExitStack()  # undone in a forked child, and when a notebook unloads relight
        self.memory = SharedMemory(config.shared_memory) if config.shared_memory else SharedMemory.create()
        self.memory.set_inheritable(False)
        self._pid = os.getpid()
        socket, watchdogs_end = config.stack_socket, None
        if socket is None and events.rank_info:
            watchdogs_end, socket = StackClient.pair()
        self._writer = WriterProcess(events, self.memory, watchdogs_end)
        self._stack_server = None if socket is None else StackServer(socket, self._abort)

    def start(self) -> None:
        ProtectedProcess.active = self
        atexit.register(self._at_exit)
        self.hooks.callback(atexit.unregister, self._at_exit)
        _watch_forks()
        self.hooks.callback(when_imported("torch", self._protect_training))

    def close(self, *, device_is_lost: bool = False) -> None:
        """Remove every hook and give the memory back, for a process that lives on. Nothing is saved."""
        self.hooks.close()
        if self.training:
            self.training.close()
            self.training.checkpointer.close(device_is_lost=device_is_lost)
        self.events.close()
        self.memory.close()
        ProtectedProcess.active = self.training = None

    def set_policy(self, policy: Policy) -> None:
        if self.mode.takes_settings:
            self.config = dataclasses.replace(self.config, policy=policy)
            if self.training:
                self.training.set_policy(policy)

    def move_to(self, path: Path) -> None:
        """Move the run to the folder that the script names, unless the command line has named one."""
        if not self.mode.takes_settings or path.resolve() == self.events.folder.path.resolve():
            return
        if self.config.folder_was_named:
            own = display_path(self.events.folder.path)
            say(f"relight: this run is kept in {own}, which was named first, not in {path}.")
            return
        self._writer.stop()
        move_together(self.events, self.config.program, path)
        if self.training:
            self._writer.start_watchdog()
        self.config = dataclasses.replace(self.config, folder_was_named=True)

    def shut_down(self, why: ExitReason) -> ExitReport:
        """Run the shutdown for this reason. A forked child has no run of its own, and does nothing."""
        return self.shutdown.run(why, self.training) if os.getpid() == self._pid else ExitReport()

    def graceful_stop(self, number: int) -> None:
        """Save because of a signal, and say how to go on. The caller ends the process."""
        if message := self.shut_down(ExitReason(signal=number)).message:
            say(message)

    def _stop_now(self, number: int) -> None:
        """End as the signal would have under python, without unwinding the script."""
        if self.shutdown.outcome is None:
            self.graceful_stop(number)
        self.shutdown.close(self.training)
        exit_by_signal(number)

    def _abort(self) -> None:
        """Save and die, in the stack server's thread, unless the process is ending by itself."""
        if self.shutdown.outcome is None and not (self.training and self.training.stop.request.agreed):
            self.shut_down(ExitReason(aborted=True))
            exit_by_signal(signal.SIGKILL)

    def _at_exit(self) -> None:
        if os.getpid() == self._pid:
            self.shutdown.wait_if_aborted()
            self.mode.at_exit()

    def after_fork(self) -> None:
        """Step aside in a forked child, such as a loader's worker."""
        if self.mode.is_own_fork():
            self._pid = os.getpid()
            return
        self.hooks.close()
        if self.training:
            self.training.close_in_child(self._pid)
            self.training = None

    def _protect_training(self, torch: ModuleType) -> None:
        version = str(getattr(torch, "__version__", ""))
        off = "The guard and the rescue are off; the run goes on."
        if not self.mode.can_protect():
            return
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_TORCH or sys.platform != "linux":
            say(f"relight: protection needs Linux and torch 2.9 or newer, and this is torch {version}. {off}")
            return
        try:
            with scripts_modules_hidden():
                from relight.runtime.wiring import Training

            self.training = Training(self.config, self.events, self.reporter, self.memory, self._writer, self._stop_now)
            if self._stack_server:
                self._stack_server.follow(self.training.loop)
            self._writer.start_watchdog()
            self.mode.on_protected(self.training)
        except Exception as error:
            say(f"relight: cannot protect torch {version} ({type(error).__name__}: {reason(error)}). {off}")


@functools.cache
def _watch_forks() -> None:
    """Register the hook once. It cannot be removed, so it must not keep a closed process alive."""

    def in_child() -> None:
        if ProtectedProcess.active:
            ProtectedProcess.active.after_fork()

    os.register_at_fork(after_in_child=in_child)


def _context_of(config: RunConfig, events: EventWriter) -> RunContext:
    if config.replay_of:
        return RunContext(can_replay=False, policy_command=None)

    def policy_command(policy: str) -> str:
        if config.shared_memory:  # Only a supervisor gives that.
            return config.program.command_with("--on-bad-batch", policy)
        return f'relight.protect(on_bad_batch="{policy}")'

    # A replay is one process, and runs a script.
    return RunContext(can_replay=config.program.cwd is not None and not events.rank_info, policy_command=policy_command)
