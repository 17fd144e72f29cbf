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

from relight.supervisor.output import relay
from relight.util.files import read_tail
from relight.util.secrets import REMOVED
from relight.util.signals import PASSED_ON

_SIGNAL_WAIT_S = 0.2
_LINGER_S = 0.1
_DRAIN_POLL_S = 0.05
_DRAIN_LIMIT_S = 5.0
_TAIL_BYTES = 64 << 10


class Output:
    """Leads one stream of a child through a relay: by a pseudo-terminal if it is a terminal, else by a pipe.

    The child writes to `write_end`. Standard output shares it when both streams lead to the same place, which keeps
    their order. Create this with `PASSED_ON` blocked, so that the relay cannot die of such a signal as it starts.
    """

    def __init__(self, log: Path, secrets: Collection[str], *, stream: int = 2, by_line: bool = False) -> None:
        """`by_line` passes whole lines on where it can, so that the lines of several ranks do not mix."""
        self._log, self._secrets, self._stream, self._by_line = log, secrets, stream, by_line
        self._is_terminal = os.isatty(stream)
        self._read_end, self.write_end = os.openpty() if self._is_terminal else os.pipe()
        self.carries_stdout = False
        with contextlib.suppress(OSError):
            self.carries_stdout = os.path.sameopenfile(1, 2)
        if self._is_terminal:
            tty.setraw(self.write_end)  # The real terminal translates newlines; twice would double them.
        self.begin()
        self._signals_read_end, self._signals_write_end = os.pipe()
        self._relay = self._start_relay()
        self._relay_watcher = threading.Thread(target=self._keep_relay_alive, daemon=True)

    def begin(self) -> None:
        """Note where the child's output starts in the log. Call this again when a standby becomes the trainer."""
        self._log_start = self._log_size()
        self.copy_window_size()

    def hand_over(self) -> None:
        """Leave `write_end` to the child, so that the relay sees it close. Call this with `PASSED_ON` blocked."""
        os.close(self.write_end)
        self._relay_watcher.start()

    def copy_window_size(self) -> None:
        if self._is_terminal:
            with contextlib.suppress(OSError):
                fcntl.ioctl(self._read_end, termios.TIOCSWINSZ, fcntl.ioctl(self._stream, termios.TIOCGWINSZ, bytes(8)))

    def group_received(self, number: int) -> bool:
        """Return whether a signal that the supervisor has just had went to the whole process group, as Ctrl-C does."""
        while select.select([self._signals_read_end], [], [], _SIGNAL_WAIT_S)[0]:
            if (seen := os.read(self._signals_read_end, 1)) in (b"", bytes([number])):
                return bool(seen)
        return False

    def drain(self) -> None:
        """Wait for the last output. A background process of the script's may keep the relay going, and is left to."""
        deadline = time.monotonic() + _DRAIN_LIMIT_S
        while time.monotonic() < deadline:
            written = self._log_size()
            self._relay_watcher.join(_DRAIN_POLL_S)
            if not self._relay_watcher.is_alive() or (self._log_size() == written and self._relay_is_reading()):
                return

    def tail(self) -> str:
        """Return the child's last output."""
        return read_tail(self._log, _TAIL_BYTES, self._log_start).decode(errors="replace")

    def _start_relay(self) -> "subprocess.Popen[bytes]":
        arguments = [self._log, _LINGER_S if self._by_line else 0.0, self._signals_write_end, *map(int, PASSED_ON)]
        secrets = " ".join(os.fsencode(text).hex() for text in (REMOVED, *self._secrets))
        return subprocess.Popen(
            [sys.executable, "-I", "-S", relay.__file__, *map(str, arguments)],
            stdin=self._read_end,
            stdout=subprocess.DEVNULL,
            stderr=self._stream,
            pass_fds=[self._signals_write_end],
            env=os.environ | {relay.SECRETS_VARIABLE: secrets},
        )

    def _keep_relay_alive(self) -> None:
        """Replace a relay that is killed. A relay that exits has lost its reader, and the child is to find that too."""
        with contextlib.suppress(OSError):
            while self._relay.wait() == -signal.SIGKILL:
                self._relay = self._start_relay()
        os.close(self._signals_write_end)
        if not self._is_terminal:
            os.close(self._read_end)

    def _log_size(self) -> int:
        with contextlib.suppress(OSError):
            return self._log.stat().st_size
        return 0

    def _relay_is_reading(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self._relay.pid).status() == psutil.STATUS_SLEEPING
        return True
