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
from relight.record.command import Command
from relight.record.config import Program, RunConfig
from relight.record.events.reader import run_state_if_readable
from relight.record.events.writer import EventWriter, Role
from relight.record.launchers import is_launchers_error
from relight.record.policy import DivergencePolicy, Policy
from relight.record.rank_join import move_together
from relight.record.shm import SharedMemory
from relight.report.reporter import Reporter
from relight.runtime.automatic_callbacks import add_callbacks
from relight.runtime.gloo_threads import wait_for_gloo_threads
from relight.runtime.mode import Mode
from relight.runtime.own_program import own_program
from relight.runtime.placement import Placement, can_replay
from relight.runtime.rewriting import rewritten_loops
from relight.runtime.shutdown import ExitReason, ExitReport, Shutdown
from relight.runtime.signals import waits_for_work
from relight.runtime.stack_server import StackServer, switch_on_flight_recorder
from relight.supervisor.watchdog.stack_client import StackClient
from relight.supervisor.watchdog.watchdog import stop_request_in
from relight.supervisor.writer import WriterProcess
from relight.util.console import say
from relight.util.errors import RecordError, reason
from relight.util.files import display_path
from relight.util.gaps import note_gap, record_gaps
from relight.util.import_hooks import when_imported
from relight.util.sandbox import is_sandbox
from relight.util.shadowing import scripts_modules_hidden
from relight.util.signals import exit_by_signal

if TYPE_CHECKING:
    from relight.runtime.resumption import Resumption
    from relight.runtime.wiring import Training

_OLDEST_TORCH = (2, 9)


class ProtectedProcess:
    """Joins the run folder, the shutdown and, once the script has imported torch, the `Training`.

    `mode` supplies what differs between a script, a replay and a notebook.
    """

    active: ClassVar["ProtectedProcess | None"] = None

    def __init__(self, events: EventWriter, config: RunConfig, mode: Mode, command: Command | None = None) -> None:
        self.events, self.config, self.mode = events, config, mode
        self.placement = Placement(command, events) if command else None
        self.training: Training | None = None
        self.resumption: Resumption | None = None
        self.reporter = Reporter(events, self._context)
        self.shutdown = Shutdown(self, events, self.reporter, mode)
        self.hooks = ExitStack()  # undone in a forked child, and when a notebook unloads relight
        self.memory = SharedMemory(config.shared_memory) if config.shared_memory else SharedMemory.create()
        self.memory.set_inheritable(False)
        self._home = command.home if command and not config.replay_of else None  # See `ScriptPosition`.
        self._pid, self._awaits_torch = os.getpid(), False
        self._writer = WriterProcess(events, self.memory, command)
        self._stack_server = None if config.stack_socket is None else StackServer(config.stack_socket, self._abort)
        if events.rank_info and self._stack_server is None:
            self._make_writer_the_watchdog()

    @property
    def reports_itself(self) -> bool:
        """Whether this process says how it has ended. Under a launcher that is left to the end of the command."""
        if self.placement and self.events.role is not Role.OWN:
            return not self.placement.command.is_supervised
        return self.config.reports_itself

    @property
    def is_supervised(self) -> bool:
        """Whether a `relight run` will have the last word, and say how to go on."""
        return self.placement is not None and self.placement.command.is_supervised

    @property
    def typed_program(self) -> Program:
        """What the user has started, and would start again."""
        is_below = self.placement and not self.config.shared_memory  # Only a supervisor gives that memory.
        typed = run_state_if_readable(self.placement.command.root).program if self.placement and is_below else None
        return typed or self.config.program

    def start(self, *, at_import: bool = True) -> None:
        ProtectedProcess.active = self
        atexit.register(self.at_exit)
        self.hooks.callback(atexit.unregister, self.at_exit)
        record_gaps(self.hooks, self.events.gap)
        _watch_forks()
        if self.placement or self.events.rank_info:  # Any process under a command may become a rank.
            self.hooks.callback(when_imported("torch", switch_on_flight_recorder))
        if self._home is not None:
            add_callbacks(self.hooks)
        self.hooks.callback(rewritten_loops().let_go)
        if at_import:
            self.protect_once_imported()

    def protect_once_imported(self) -> None:
        if not self._awaits_torch:
            self._awaits_torch = True
            self.hooks.callback(when_imported("torch", self._protect_training))

    def take_place(self, path: Path | None = None) -> None:
        """Become one of the command's trainers, at the first sign of training or in the folder `path`."""
        if not self.placement or (self.placement.is_placed and path is None):
            return
        if self.config.program.cwd is None:  # When torch was imported, the script had no name yet.
            self.config = dataclasses.replace(self.config, program=own_program())
        earlier_request = stop_request_in(self.placement.command.root)  # The watchdog starts too late to tell.
        try:
            self.placement.take(self.config.program, path)
        except (OSError, RecordError) as error:
            if path:
                raise
            say(f"relight: cannot record the training of process {self._pid}: {reason(error)}. It goes on.")
        if self.events.role is Role.FOLLOWED:
            rank_info, is_root = self.events.rank_info, self.events.folder == self.placement.command.root
            self.config = dataclasses.replace(
                self.config,
                restarted=bool(rank_info and rank_info.attempt),
                folder_was_named=self.config.folder_was_named or not is_root,
            )
            self._make_writer_the_watchdog(earlier_request)
            self._writer.start_watchdog()
        if self.resumption:
            self.resumption.begin()

    def close(self, *, device_is_lost: bool = False) -> None:
        """Remove every hook and give the memory back, for a process that lives on. Nothing is saved."""
        self.hooks.close()
        if self.training:
            self.training.close()
            self.training.checkpointer.close(device_is_lost=device_is_lost)
        self.events.close()
        self.memory.close()
        ProtectedProcess.active = self.training = None

    def set_policies(self, policy: Policy | None, on_divergence: DivergencePolicy | None) -> None:
        """Change the policies that are given."""
        if self.mode.takes_settings:
            self.config = dataclasses.replace(
                self.config,
                policy=policy or self.config.policy,
                on_divergence=on_divergence or self.config.on_divergence,
            )
            if self.training:
                self.training.set_policies(self.config)

    def move_to(self, path: Path) -> None:
        """Move the run to the folder that the script names, unless the command line has named one."""
        if not self.mode.takes_settings or path.resolve() == self.events.folder.path.resolve():
            return
        if self.events.role is not Role.OWN:
            self._writer.stop()
            self.take_place(path)
            return
        if self.config.folder_was_named:
            own = display_path(self.events.folder.path)
            say(f"relight: this run is kept in {own}, which was named first, not in {path}.")
            return
        self._writer.stop()
        move_together(self.events, self.config.program, path)
        if self.placement and self.placement.is_placed:
            self.placement.take(self.config.program)
        if self.training:
            self._writer.start_watchdog()
        self.config = dataclasses.replace(self.config, folder_was_named=True)

    def shut_down(self, why: ExitReason) -> ExitReport:
        """Run the shutdown for this reason. A forked child has no run of its own, and does nothing."""
        if os.getpid() != self._pid:
            return ExitReport()
        if self.placement and not why.aborted:
            self.placement.stand_aside_if_launcher()
            is_passed_on = any(is_launchers_error(type(error).__name__) for error in why.causes)
            if why.causes and not is_passed_on and self.training and self.training.loop.models.any_optimizer():
                self.take_place()  # It has failed on the way to its first step.
        return self.shutdown.run(why, self.training)

    def end(self, *, was_aborted: bool = False) -> None:
        """Record the end and do the last writing. A followed rank then waits until the others have saved too."""
        if self.placement:
            self.placement.stand_aside_if_launcher()
        if was_aborted:
            self.events.ended("failed", None, aborted=True)
        else:
            self.shutdown.close(self.training)
        if self.placement and self.training and self.shutdown.outcome != "finished":
            request = self.training.stop.request
            with request.postponed():
                self.placement.wait_for_other_ranks(was_aborted=was_aborted, all_are_stopping=bool(request.agreed))

    def graceful_stop(self, number: int) -> None:
        """Save because of a signal, and say how to go on. The caller ends the process."""
        if message := self.shut_down(ExitReason(signal=number)).message:
            say(message)

    def stop_now(self, number: int) -> None:
        """End as the signal would have under python, without unwinding the script."""
        if self.shutdown.outcome is None and not waits_for_work():
            self.graceful_stop(number)
        self.end()
        exit_by_signal(number)

    def _abort(self) -> None:
        """Save and die, in the stack server's thread, unless the process is ending by itself."""
        if self.shutdown.outcome is None and not (self.training and self.training.stop.request.agreed):
            self.shut_down(ExitReason(aborted=True))
            if self.events.role is Role.FOLLOWED:
                self.end(was_aborted=True)
            exit_by_signal(signal.SIGKILL)

    def at_exit(self) -> None:
        if os.getpid() == self._pid and not self.shutdown.is_closed:
            self.shutdown.wait_if_aborted()
            self.mode.at_exit()
        if self.training:
            wait_for_gloo_threads()

    def after_fork(self) -> None:
        """Step aside in a forked child. Unless it is a loader's worker, it may come to train by itself."""
        if self.mode.is_own_fork():
            self._pid = os.getpid()
            return
        self.hooks.close()
        training, self.training = self.training, None
        if not (training and training.close_in_child(self._pid)) and not is_sandbox():
            self.mode.on_fork()

    def _make_writer_the_watchdog(self, earlier_request: str = "") -> None:
        """Have the checkpoint writer watch this process, since no supervisor or agent does."""
        watchdogs_end, own_end = StackClient.pair()
        self._writer.watch_on(watchdogs_end, earlier_request)
        self._stack_server = StackServer(own_end, self._abort)
        if self.training:
            self._stack_server.follow(self.training.loop)

    def _context(self) -> RunContext:
        if self.config.replay_of:
            return RunContext(can_replay=False, policy_command=None)

        def policy_command(option: str, policy: str) -> str:
            if self.config.shared_memory or self.placement:
                return self.typed_program.command_with(f"--{option.replace('_', '-')}", policy)
            return f'relight.protect({option}="{policy}")'

        return RunContext(
            can_replay=can_replay(self.config.program, self.events.rank_info), policy_command=policy_command
        )

    def _protect_training(self, torch: ModuleType) -> None:
        version = str(getattr(torch, "__version__", ""))
        off = "The guard and the rescue are off; the run goes on."
        if not self.mode.can_protect():
            return
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_TORCH or sys.platform != "linux":
            note_gap("The training", f"it needs Linux and torch 2.9 or newer, and this is torch {version}")
            say(f"relight: protection needs Linux and torch 2.9 or newer, and this is torch {version}. {off}")
            return
        try:
            with scripts_modules_hidden():
                from relight.runtime.resumption import Resumption
                from relight.runtime.wiring import Training

            self.training = Training(
                self.config,
                self.events,
                self.reporter,
                self.memory,
                self._writer,
                self.stop_now,
                self.take_place,
                self._home,
            )
            if not self.placement:  # Under a command none was missed, and a search would make a fork copy its heap.
                self.training.find_earlier_optimizers()
            if self._stack_server:
                self._stack_server.follow(self.training.loop)
            self._writer.start_watchdog()
            self.mode.on_protected(self.training)
            if self.config.resumes and self.placement:
                self.resumption = Resumption(self.training, self.events, self.memory, self.placement, self.take_place)
                self.resumption.begin()
        except Exception as error:
            note_gap("The training", f"relight could not follow torch {version}")
            say(f"relight: cannot protect torch {version} ({type(error).__name__}: {reason(error)}). {off}")


@functools.cache
def _watch_forks() -> None:
    """Register the hook once. It cannot be removed, so it must not keep a closed process alive."""

    def in_child() -> None:
        if ProtectedProcess.active:
            ProtectedProcess.active.after_fork()

    os.register_at_fork(after_in_child=in_child)
