"""A process of its own that passes the trainer's output on and keeps a copy.

It is not part of the supervisor because a trainer whose output pipe closes dies of it. It shares the trainer's
process group, and writes each signal that it gets to a pipe. That tells the supervisor that the trainer has had the
signal too.

Run as a script with only the standard library, so that it starts in a few milliseconds:
    relay.py LOG LINGER_S SIGNAL_PIPE SIGNAL...    with the trainer's output on standard input
"""

import contextlib
import os
import runpy
import select
import signal
import sys
import time
from collections.abc import Callable

SECRETS_VARIABLE = "_RELIGHT_SECRETS"  # in hex: the replacement, then the secrets
IN_JOB_VARIABLE = "_RELIGHT_IN_JOB"  # A job keeps what is passed on, so that is redacted too.
_LOG_LIMIT_BYTES = 8 << 20
_CHUNK_BYTES = 1 << 16
_LINE_WAIT_S = 0.2
_SECRETS_FILE = os.path.join(os.path.dirname(__file__), "..", "..", "util", "secrets.py")


class RotatingLog:
    """Keeps the newest output. A full file is renamed to `.1`, and replaces the one before."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor: int | None = None

    def write(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # The event writer reports a full disk.
            if self._descriptor is not None and not os.fstat(self._descriptor).st_nlink:  # The script has deleted it.
                os.close(self._descriptor)
                self._descriptor = None
            if self._descriptor is None:
                self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            os.write(self._descriptor, data)
            if os.fstat(self._descriptor).st_size > _LOG_LIMIT_BYTES:
                os.replace(self._path, self._path + ".1")
                os.close(self._descriptor)
                self._descriptor = None


class Redactor:
    """Replaces known secrets in a stream. What may be the start of one is held back until the next read."""

    def __init__(self, replacement: bytes, *secrets: bytes) -> None:
        self._replacement, self._secrets = replacement, secrets
        self.held = b""

    def cleaned(self, data: bytes) -> bytes:
        data = self.held + data
        for secret in self._secrets:
            data = data.replace(secret, self._replacement)
        end = min((_start_of_unfinished(secret, data) for secret in self._secrets), default=len(data))
        self.held = data[end:]
        return data[:end]


class LineScrubber:
    """Removes what looks like a credential. That takes whole lines, so an unfinished one is held back."""

    def __init__(self, scrubbed: Callable[[str], str]) -> None:
        self._scrubbed = scrubbed
        self.held = b""

    def cleaned(self, data: bytes, *, flush: bool = False) -> bytes:
        data = self.held + data
        end = len(data) if flush or len(data) > 2 * _CHUNK_BYTES else max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        self.held = data[end:]
        return os.fsencode(self._scrubbed(os.fsdecode(data[:end])))


def _start_of_unfinished(secret: bytes, data: bytes) -> int:
    """Return where an ending of `data` begins that is the start of the secret, or the length of `data`."""
    start = data.find(secret[0], max(0, len(data) - len(secret) + 1))
    while start >= 0 and not secret.startswith(data[start:]):
        start = data.find(secret[0], start + 1)
    return len(data) if start < 0 else start


def _pass_on(data: bytes) -> None:
    while data:
        try:
            data = data[os.write(2, data) :]
        except BlockingIOError:
            select.select([], [2], [])
        except BrokenPipeError:
            sys.exit()  # The trainer then finds its pipe closed, as it would without relight.
        except OSError:
            return  # A terminal that is gone is no reason to stop training.


def _report_signals(descriptor: int, signals: list[int]) -> None:
    os.set_blocking(descriptor, False)

    def note(number: int, _frame: object) -> None:
        with contextlib.suppress(OSError):
            os.write(descriptor, bytes([number]))

    for number in signals:
        signal.signal(number, note)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)


def _read(linger_s: float) -> bytes:
    """Read what has come, and wait up to `linger_s` for the end of its line.

    An unbuffered `print` makes several writes, and another rank's output would land between them.
    """
    data = os.read(0, _CHUNK_BYTES)
    deadline = time.monotonic() + linger_s
    with contextlib.suppress(OSError):
        while linger_s and data[-1:] not in b"\r\n" and time.monotonic() < deadline:
            if not select.select([0], [], [], linger_s)[0] or not (more := os.read(0, _CHUNK_BYTES)):
                break
            data += more
    return data


def main() -> None:
    log, redactor = RotatingLog(sys.argv[1]), Redactor(*map(bytes.fromhex, os.environ[SECRETS_VARIABLE].split()))
    in_job = IN_JOB_VARIABLE in os.environ
    _report_signals(int(sys.argv[3]), [int(number) for number in sys.argv[4:]])
    scrubber = LineScrubber(runpy.run_path(_SECRETS_FILE)["scrubbed"])

    def keep(data: bytes, *, flush: bool = False) -> None:
        if cleaned := scrubber.cleaned(data, flush=flush):
            log.write(cleaned)
            _pass_on(cleaned if in_job else b"")

    with contextlib.suppress(OSError):  # A pseudo-terminal ends with EIO instead of an empty read.
        while data := _read(float(sys.argv[2])):
            keep(redactor.cleaned(data))
            _pass_on(b"" if in_job else data)
            if scrubber.held and not select.select([0], [], [], _LINE_WAIT_S)[0]:
                keep(b"", flush=True)
    keep(redactor.held, flush=True)


if __name__ == "__main__":
    main()
