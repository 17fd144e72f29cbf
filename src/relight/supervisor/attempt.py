"""One life of the trainer process or of torchrun, with signals passed on to it."""

import contextlib
import dataclasses
import functools
import os
import signal
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path

from relight.diagnose import cgroup
from relight.record.journal import Journal
from relight.record.launch import Launch
from relight.record.process import die_with_parent
from relight.record.secrets import known_secrets
from relight.record.slots import SharedMemory
from relight.supervisor.line import Line
from relight.supervisor.output import Output
from relight.supervisor.signals import PASSED_ON
from relight.supervisor.spare import Spares, Trainer
from relight.supervisor.watch import Watch

Mask = set[int | signal.Signals]


@dataclass(frozen=True, kw_only=True)
class Ending:
    exit_code: int  # or minus the signal
    outputs: list[Output]
    oom_killed: bool | None  # whether the cgroup's OOM killer struck meanwhile; None if it keeps no count
    given_up: bool = False  # whether the watch has ended it
    was_spare: bool = False

    @property
    def output(self) -> Output:
        return self.outputs[0]

    def drain(self) -> None:
        for output in self.outputs:
            output.drain()


class Attempts:
    def __init__(self, log: Path, spares: Spares | None = None) -> None:
        self._log, self._spares = log, spares
        self.told_to_stop = False

    def run_trainer(self, launch: Launch, journal: Journal, memory: SharedMemory) -> Ending:
        mask, kills_before = _block_signals(), cgroup.memory().oom_kills
        spare = self._spares.take(launch) if self._spares else None
        trainer = spare or self._start_trainer(launch, mask)
        self._pass_signals_on(trainer.process, trainer.outputs[0])
        watch = Watch(trainer.process.pid, trainer.line, journal, memory, launch.hang_timeout_s)

        def start_spare() -> Trainer:
            return self._start_trainer(launch.again(journal.folder.followed().path), None)

        with contextlib.ExitStack() as threads:
            threads.enter_context(trainer.spare_line)
            threads.enter_context(watch.running())
            if self._spares:
                threads.enter_context(self._spares.beside(trainer, start_spare))
            ending = _wait(trainer.process, trainer.outputs, mask, kills_before)
        watch.note_end("dead" if ending.exit_code else "finished")
        return dataclasses.replace(ending, given_up=watch.gave_up, was_spare=spare is not None)

    def run_launcher(self, command: list[str]) -> Ending:
        mask, kills_before = _block_signals(), cgroup.memory().oom_kills
        process, outputs = self._start(command, mask, is_rank=False)
        self._pass_signals_on(process, outputs[0])
        return _wait(process, outputs, mask, kills_before)

    def _start_trainer(self, launch: Launch, mask: Mask | None) -> Trainer:
        """With no `mask` it is a spare, which keeps the signals blocked while it waits."""
        near, far = Line.pair()
        spare_line, spares_end = socket.socketpair()
        with socket.socket(fileno=far) as watched_end, spares_end:
            watched_end.set_inheritable(True)
            spares_end.set_inheritable(bool(self._spares))
            asks_on = spares_end.fileno() if self._spares else None
            command = dataclasses.replace(launch, line=far, spare_line=asks_on, is_spare=mask is None).command()
            process, outputs = self._start(command, mask, is_rank=launch.member is not None)
        return Trainer(launch=launch, process=process, outputs=outputs, line=near, spare_line=spare_line)

    def _start(
        self, command: list[str], mask: Mask | None, *, is_rank: bool
    ) -> tuple["subprocess.Popen[bytes]", list[Output]]:
        def in_the_child(supervisor: int, mask: Mask) -> None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            if is_rank:  # Unwatched, it could not be ended when another rank fails.
                die_with_parent(supervisor, signal.SIGKILL)

        secrets = known_secrets(command)
        outputs = [output := Output(self._log, secrets, by_line=is_rank)]
        if is_rank and output.stdout is None:
            outputs.append(Output(self._log, secrets, stream=1, by_line=True))
        process = subprocess.Popen(
            command,
            stdout=outputs[1].stderr if outputs[1:] else output.stdout,
            stderr=output.stderr,
            close_fds=False,  # The script inherits descriptors such as `<(...)` arguments, as it does under python.
            preexec_fn=None if mask is None else functools.partial(in_the_child, os.getpid(), mask),
        )
        for each in outputs:
            each.hand_over()
        return process, outputs

    def _pass_signals_on(self, child: "subprocess.Popen[bytes]", output: Output) -> None:
        def pass_on(number: int, _frame: object) -> None:
            self.told_to_stop |= number not in (signal.SIGUSR1, signal.SIGUSR2)  # A script may use those for itself.
            if self._spares:
                self._spares.note_signal()
            if child.returncode is None and not output.group_received(number):
                child.send_signal(number)

        for number in PASSED_ON:
            if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup; the next attempt inherits that too.
                signal.signal(number, pass_on)
        signal.signal(signal.SIGWINCH, lambda *_: output.copy_window_size())


def _block_signals() -> Mask:
    """Returns the mask for the child, and for this thread once it can pass them on."""
    return signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON) - set(PASSED_ON)


def _wait(process: "subprocess.Popen[bytes]", outputs: list[Output], mask: Mask, kills_before: int | None) -> Ending:
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    exit_code = process.wait()
    kills = cgroup.memory().oom_kills if exit_code else kills_before
    oom_killed = None if kills is None or kills_before is None else kills > kills_before
    return Ending(exit_code=exit_code, outputs=outputs, oom_killed=oom_killed)
