"""A line between a client and a server on loopback, which can stall or damage what the server sends."""

import math
import socket
import threading
from contextlib import suppress


class Line:
    def __init__(self, server_port):
        self.passed_bytes = 0
        self.stall_after_bytes = math.inf
        self.alter = lambda data: data
        self.requests = []  # what the clients have sent, in pieces
        self.is_down = False
        self.stalled, self.go_on = threading.Event(), threading.Event()
        self._server_port, self._listener = server_port, socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self.go_on.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while client := self._listener.accept()[0]:
                if self.is_down:
                    client.close()
                    continue
                try:
                    server = socket.create_connection(("127.0.0.1", self._server_port))
                except OSError:
                    client.close()
                    continue
                threading.Thread(target=_copy, args=(client, server, self._to_server), daemon=True).start()
                threading.Thread(target=_copy, args=(server, client, self._from_server), daemon=True).start()

    def _to_server(self, data):
        self.requests.append(data)
        return data

    def _from_server(self, data):
        if self.passed_bytes >= self.stall_after_bytes:
            self.stalled.set()
            self.go_on.wait()
        self.passed_bytes += len(data)
        return self.alter(data)


def _copy(source, target, through):
    with source, suppress(OSError):
        try:
            while data := source.recv(1 << 18):
                target.sendall(through(data))
        finally:
            target.shutdown(socket.SHUT_RDWR)
