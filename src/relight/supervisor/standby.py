"""A second interpreter that has imported torch and waits, so that a restart need not import it again.

Only the `Spawner` uses this module. runtime/standby.py is the side of the trainer and of the standby itself.
"""

import contextlib
import os
import socket
import subprocess
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from relight.record.config import RunConfig
from relight.supervisor.output.capture import Output
from relight.util.cgroup import free_host_memory
from relight.util.errors import RecordError

_DELAY_VARIABLE = "RELIGHT_SPARE_AFTER_S"
_DELAY_S = 60.0  # A shorter run would lose more to the second import than a restart gains.
_MIN_FREE_BYTES = 2 << 30
_EXIT_WAIT_S = 0.2  # Some releases of torch make a temporary folder on import, and remove it at exit.


@dataclass(frozen=True)
class ChildProcess:
    """A trainer or a standby, with the supervisor's ends of its sockets."""

    config: RunConfig
    process: "subprocess.Popen[bytes]"
    outputs: list[Output]
    stack_socket: socket.socket
    standby_socket: socket.socket
    mark: str  # in its environment, and in that of its descendants


def standby_delay_s() -> float:
    """Return how long a trainer runs before it gets a standby. Raises RecordError for a wrong setting."""
    text = os.environ.get(_DELAY_VARIABLE, "").strip()
    with contextlib.suppress(ValueError):
        if (seconds := float(text or _DELAY_S)) >= 0:
            return min(seconds, threading.TIMEOUT_MAX)
    raise RecordError(f"{_DELAY_VARIABLE} must be a number of seconds, or inf for no spare, and not {text!r}")


class StandbyPool:
    """Holds at most one standby: starts it when a trainer asks, and hands it out for the next attempt."""

    def __init__(self) -> None:
        self._waiting: ChildProcess | None = None
        # A standby has the signals blocked, and would act on one long after it was meant. It is then not used.
        self._signalled = False

    @contextlib.contextmanager
    def beside(self, trainer: ChildProcess, start: Callable[[], ChildProcess]) -> Iterator[None]:
        """Call `start` if the trainer asks for a standby during the block. It inherits the caller's signal mask."""
        ended = threading.Event()

        def start_when_asked() -> None:
            with contextlib.suppress(OSError), trainer.standby_socket.makefile("rb") as requests:
                imports = requests.readline()
                if imports and not ended.wait(standby_delay_s()) and free_host_memory() >= _MIN_FREE_BYTES:
                    self._signalled = False
                    self._waiting = start()
                    self._waiting.standby_socket.sendall(imports)

        (thread := threading.Thread(target=start_when_asked, daemon=True)).start()
        try:
            yield
        finally:
            ended.set()
            trainer.standby_socket.shutdown(socket.SHUT_RDWR)  # The trainer's workers may still hold the other end.
            thread.join()

    def take(self, config: RunConfig) -> ChildProcess | None:
        """Tell the standby to run the script, and return it. If it cannot serve `config`, end it and return None."""
        if (standby := self._waiting) and standby.config == config and not self._signalled:
            with contextlib.suppress(OSError):
                standby.outputs[0].begin()
                standby.standby_socket.sendall(b"\n")
                self._waiting = None
                return standby
        self.dismiss()
        return None

    def note_signal(self) -> None:
        self._signalled = True

    def dismiss(self) -> None:
        """End the standby, if there is one."""
        if standby := self._waiting:
            self._waiting = None
            standby.stack_socket.close()
            standby.standby_socket.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                standby.process.wait(_EXIT_WAIT_S)
            standby.process.kill()
            standby.process.wait()
            standby.outputs[0].drain()
