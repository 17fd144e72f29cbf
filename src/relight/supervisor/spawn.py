"""Starting the trainer, torchrun or a command, passing signals on to it, and waiting for its end."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from relight.record.checkpoint.manifest import Checkpoint
from relight.record.command import Command
from relight.record.config import RunConfig
from relight.record.events.writer import EventWriter
from relight.record.resuming import left_in_memory
from relight.record.shm import SharedMemory
from relight.supervisor.descendants import Descendants
from relight.supervisor.exit_status import ExitStatus, oom_killed_since
from relight.supervisor.leftovers import end_leftovers, marked_environment, new_mark
from relight.supervisor.output.capture import Output
from relight.supervisor.standby import ChildProcess, StandbyPool, standby_delay_s
from relight.supervisor.watchdog.watchdog import Watchdog
from relight.util import cgroup
from relight.util.console import say
from relight.util.process import die_with_parent
from relight.util.secrets import known_secrets
from relight.util.signals import ORDERS_TO_STOP, PASSED_ON, REQUESTS_TO_STOP

SignalMask = set[int | signal.Signals]


class Spawner:
    """Starts the trainer or a command, passes signals on to it, keeps its output in `log`, and waits for its end.

    With `may_restart`, it keeps a standby interpreter beside a `Run` script, which becomes the next trainer.
    A rank's agent passes on the `mark` by which the supervisor finds what the ranks leave running.
    """

    def __init__(self, log: Path, *, may_restart: bool = False, mark: str | None = None) -> None:
        self._log, self._given_mark = log, mark
        self._standby = StandbyPool() if may_restart and sys.platform == "linux" else None
        self._started_warm = self.told_to_stop = False
        self._mark: str | None = None  # of the latest attempt's processes

    @staticmethod
    def check_settings() -> None:
        """Raise RecordError if an environment variable that a spawner reads has a wrong value."""
        standby_delay_s()

    def run_trainer(self, config: RunConfig, events: EventWriter, memory: SharedMemory) -> ExitStatus:
        """Run the trainer under the watchdog. Afterwards `events` follows it to any folder that it has named."""
        if config.program.is_command:
            status = self.run_launcher(config.command(), config)
            events.move_to(events.folder.followed())
            return status
        memory.set_inheritable(True)
        config = replace(config, shared_memory=memory.descriptors)
        mask, kills_before = _block_signals(), cgroup.memory().oom_kills
        standby = self._standby.take(config) if self._standby else None
        trainer = standby or self._start_trainer(config, mask, left_in_memory(memory, events.folder))
        self._started_warm = standby is not None
        self._mark = trainer.mark
        watchdog = Watchdog(trainer.process.pid, trainer.stack_socket, events, memory, config.hang_timeout_s)

        def start_standby() -> ChildProcess:
            return self._start_trainer(config.for_restart(events.folder.followed().path), None)

        beside = self._standby.beside(trainer, start_standby) if self._standby else contextlib.nullcontext()
        with trainer.standby_socket, watchdog.running(), beside:
            status = self._wait(trainer.process, trainer.outputs, mask, kills_before, config, memory)
        watchdog.note_end("dead" if status.exit_code else "finished")
        events.move_to(events.folder.followed())
        return replace(status, ended_by_watchdog=watchdog.ended_trainer)

    def run_launcher(self, command: list[str], config: RunConfig) -> ExitStatus:
        """Run torchrun or a command. Whatever trains under it has a watchdog of its own."""
        mask, kills_before = _block_signals(), cgroup.memory().oom_kills
        self._mark = self._given_mark or new_mark()
        return self._wait(*self._start(command, config, mask, self._mark), mask, kills_before, config)

    def end_leftovers(self) -> None:
        """End what the latest attempt has left running, so that the next finds the GPU empty."""
        if self._mark:
            end_leftovers(self._mark)

    def fall_back_to_cold_start(self) -> bool:
        """Give up standbys for good if the failed start was in one, and return whether to start the script again."""
        if not self._started_warm or self.told_to_stop:
            return False
        say("relight: the script did not start in the spare interpreter. Restarting it in a new one.")
        self.close()
        return True

    def close(self) -> None:
        """End the standby interpreter, and start no other."""
        if self._standby:
            self._standby.dismiss()
            self._standby = None

    def _start_trainer(
        self, config: RunConfig, mask: SignalMask | None, in_memory: Checkpoint | None = None
    ) -> ChildProcess:
        """Start a trainer. With no `mask` it is a standby, which keeps the signals blocked while it waits."""
        (stack_socket, stack_end), (standby_socket, standby_end) = socket.socketpair(), socket.socketpair()
        with stack_end, standby_end:
            stack_end.set_inheritable(True)
            standby_end.set_inheritable(bool(self._standby))
            asks_on = standby_end.fileno() if self._standby else None
            told = replace(config, stack_socket=stack_end.fileno(), standby_socket=asks_on, is_standby=mask is None)
            mark = self._given_mark or new_mark()
            process, outputs = self._start(told.command(), config, mask, mark, in_memory)
        return ChildProcess(config, process, outputs, stack_socket, standby_socket, mark)

    def _start(
        self,
        command: list[str],
        config: RunConfig,
        mask: SignalMask | None,
        mark: str,
        in_memory: Checkpoint | None = None,
    ) -> tuple["subprocess.Popen[bytes]", list[Output]]:
        supervisor, secrets, is_rank = os.getpid(), known_secrets(command), config.rank_info is not None

        def prepare_child() -> None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask or ())
            if is_rank:  # Unwatched, it could not be ended when another rank fails.
                die_with_parent(supervisor, signal.SIGKILL)

        outputs = [stderr := Output(self._log, secrets, by_line=is_rank)]
        stdout = stderr.write_end if stderr.carries_stdout else None
        if is_rank and stdout is None:  # A rank's log always has both streams.
            outputs.append(Output(self._log, secrets, stream=1, by_line=True))
            stdout = outputs[1].write_end
        prepare = None if mask is None else prepare_child
        # The script inherits descriptors such as `<(...)` arguments, as it does under python.
        process = subprocess.Popen(
            command,
            stdout=stdout,
            stderr=stderr.write_end,
            env=marked_environment(mark) | Command.of(config).variables(in_memory),
            close_fds=False,
            preexec_fn=prepare,
        )
        for output in outputs:
            output.hand_over()
        return process, outputs

    def _wait(
        self,
        child: "subprocess.Popen[bytes]",
        outputs: list[Output],
        mask: SignalMask,
        kills_before: int | None,
        config: RunConfig,
        memory: SharedMemory | None = None,
    ) -> ExitStatus:
        """Unblock the signals, and pass them on to the child until it has ended."""

        descendants = Descendants(config, child.pid)

        def pass_on(number: int, _frame: object) -> None:
            self.told_to_stop |= number in (*ORDERS_TO_STOP, signal.SIGQUIT)
            if self._standby:
                self._standby.note_signal()
            if memory:  # The trainer's own log misses a signal that an event loop takes.
                memory.note_signal(number)
            is_needed = child.returncode is None and not outputs[0].group_received(number)
            descendants.ask_to_stop(number, then=(lambda: child.send_signal(number)) if is_needed else None)

        for number in PASSED_ON:
            if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup; the next attempt inherits that too.
                signal.signal(number, pass_on)
        signal.signal(signal.SIGWINCH, lambda *_: outputs[0].copy_window_size())
        with descendants.watched():
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            exit_code = child.wait()
        if -exit_code in REQUESTS_TO_STOP:  # A shell dies of it, and leaves its children running.
            descendants.request_stop(-exit_code)
        oom_killed = oom_killed_since(kills_before) if exit_code else False
        return ExitStatus(exit_code=exit_code, tail=outputs[0].tail, oom_killed=oom_killed, outputs=outputs)


def _block_signals() -> SignalMask:
    """Block the signals that are passed on. Return the mask for the child, and for this thread once it has a child."""
    return signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON) - set(PASSED_ON)
