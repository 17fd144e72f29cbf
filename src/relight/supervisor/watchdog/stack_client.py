"""Asking a trainer where it is. A thread in runtime/stack_server.py answers, also if the training thread is stuck."""

import contextlib
import json
import select
import signal
import socket

from relight.record.heartbeat import StackSample

WHERE, GIVE_UP = b"?", b"x"
# For a trainer that is stuck with the interpreter's lock. faulthandler then writes its stacks to the socket.
DUMP_SIGNAL = getattr(signal, "SIGRTMAX", 0) - 1
THREAD_NAME = "relight-answers"
ANSWER_WAIT_S = 2.0
_CHUNK_BYTES = 1 << 16
_DUMP_PAUSE_S = 0.2


class StackClient:
    """The watchdog's end of the socket. A request is one byte, and an answer is one line of JSON."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._received, self._unanswered = connection, b"", 0

    @staticmethod
    def pair() -> tuple[int, int]:
        """Return the descriptors of a new connection's two ends."""
        near, far = socket.socketpair()
        return near.detach(), far.detach()

    def ask(self, request: bytes = WHERE) -> StackSample | None:
        """Return the trainer's answer, or None if it is late. A late answer goes to the next call."""
        with contextlib.suppress(OSError):
            if request != WHERE or not self._unanswered:
                self._socket.sendall(request)
                self._unanswered += 1
        while b"\n" not in self._received:
            if not self._receive(ANSWER_WAIT_S):
                return None
        answer, _, self._received = self._received.partition(b"\n")
        self._unanswered = max(0, self._unanswered - 1)
        with contextlib.suppress(ValueError, TypeError):
            return StackSample(**json.loads(answer))
        return None

    def read_dump(self) -> str:
        """Return the stacks that faulthandler writes after `DUMP_SIGNAL`."""
        while self._receive(_DUMP_PAUSE_S):
            pass
        dump, self._received = self._received, b""
        return dump.decode(errors="replace")

    def close(self) -> None:
        self._socket.close()

    def _receive(self, timeout_s: float) -> bool:
        chunk = b""
        with contextlib.suppress(OSError):
            if select.select([self._socket], [], [], timeout_s)[0]:
                chunk = self._socket.recv(_CHUNK_BYTES)
        self._received += chunk
        return bool(chunk)
