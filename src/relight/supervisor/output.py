"""Keeping a copy of the trainer's output, in a way that the trainer cannot tell."""

import contextlib
import fcntl
import os
import select
import signal
import subprocess
import sys
import termios
import threading
import time
import tty
from collections.abc import Collection
from pathlib import Path

import psutil

from relight.record.secrets import REMOVED
from relight.supervisor import relay
from relight.supervisor.signals import PASSED_ON

_WITNESS_WAIT_S = 0.2
_LINGER_S = 0.1
_DRAIN_POLL_S = 0.05
_DRAIN_LIMIT_S = 5.0
_TAIL_BYTES = 64 << 10


class Output:
    """Standard error goes through the relay: by a pseudo-terminal if it is a terminal, else by a pipe.

    Standard output goes with it when both lead to the same place, which keeps their order. Otherwise it is untouched.
    `PASSED_ON` must be blocked while this is made, so that the relay cannot die of one of them as it starts.
    """

    def __init__(self, log: Path, secrets: Collection[str], *, stream: int = 2, by_line: bool = False) -> None:
        """With `stream=1`, standard output takes the place of standard error."""
        self._log, self._secrets, self._stream, self._by_line = log, secrets, stream, by_line
        self._is_terminal = os.isatty(stream)
        self._source, self.stderr = os.openpty() if self._is_terminal else os.pipe()
        self.stdout = self.stderr if _same_place(1, 2) else None
        if self._is_terminal:
            tty.setraw(self.stderr)  # The real terminal translates newlines; twice would double them.
        self.begin()
        self._witnessed, self._witness = os.pipe()
        self._relay = self._start_relay()
        self._tending = threading.Thread(target=self._keep_relay_alive, daemon=True)

    def begin(self) -> None:
        """Call again for a trainer that has waited: the log so far is another's."""
        self._log_start = self._log_size()
        self.copy_window_size()

    def hand_over(self) -> None:
        """Call once the trainer holds its ends, so that the relay sees them close, and with `PASSED_ON` blocked."""
        os.close(self.stderr)
        self._tending.start()

    def copy_window_size(self) -> None:
        if self._is_terminal:
            with contextlib.suppress(OSError):
                fcntl.ioctl(self._source, termios.TIOCSWINSZ, fcntl.ioctl(self._stream, termios.TIOCGWINSZ, bytes(8)))

    def group_received(self, number: int) -> bool:
        """Whether a signal that the supervisor has just had went to the whole process group, as Ctrl-C does."""
        while select.select([self._witnessed], [], [], _WITNESS_WAIT_S)[0]:
            witnessed = os.read(self._witnessed, 1)
            if not witnessed or witnessed[0] == number:
                return bool(witnessed)
        return False

    def drain(self) -> None:
        """Wait for the last output. A background process of the script's may keep the relay going, and is left to."""
        deadline = time.monotonic() + _DRAIN_LIMIT_S
        while time.monotonic() < deadline:
            written = self._log_size()
            self._tending.join(_DRAIN_POLL_S)
            if not self._tending.is_alive() or (self._log_size() == written and self._relay_is_reading()):
                return

    def tail(self) -> str:
        try:
            with self._log.open("rb") as file:
                size = self._log_size()
                file.seek(max(self._log_start if self._log_start <= size else 0, size - _TAIL_BYTES))
                return file.read().decode(errors="replace")
        except OSError:
            return ""

    def _start_relay(self) -> "subprocess.Popen[bytes]":
        arguments = [self._log, _LINGER_S * self._by_line, self._witness, *map(int, PASSED_ON)]
        secrets = " ".join(os.fsencode(each).hex() for each in (REMOVED, *self._secrets))
        return subprocess.Popen(
            [sys.executable, "-I", "-S", relay.__file__, *map(str, arguments)],
            stdin=self._source,
            stdout=subprocess.DEVNULL,
            stderr=self._stream,
            pass_fds=[self._witness],
            env=os.environ | {relay.SECRETS_VARIABLE: secrets},
        )

    def _keep_relay_alive(self) -> None:
        """One that is killed is replaced. One that ends has lost its reader, and the trainer is to find that too."""
        with contextlib.suppress(OSError):
            while self._relay.wait() == -signal.SIGKILL:
                self._relay = self._start_relay()
        os.close(self._witness)
        if not self._is_terminal:
            os.close(self._source)

    def _log_size(self) -> int:
        try:
            return self._log.stat().st_size
        except OSError:
            return 0

    def _relay_is_reading(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self._relay.pid).status() == psutil.STATUS_SLEEPING
        return True


def _same_place(first: int, second: int) -> bool:
    try:
        return os.path.sameopenfile(first, second)
    except OSError:
        return False
