"""A network namespace that has nothing but loopback. torch's store listens on every address, whatever it is told."""

import ctypes
import os
import shutil
import subprocess
from contextlib import contextmanager

_CLONE_NEWNET = 0x40000000
_OWN = "/proc/thread-self/ns/net"


class Network:
    """Without the right to make a namespace, `is_private` is false and the machine's own loopback serves."""

    def __init__(self, of_process=None):
        self._libc = ctypes.CDLL(None, use_errno=True)
        self.is_private = of_process is not None
        if of_process:  # It has made one for itself.
            self._inside = os.open(f"/proc/{of_process}/ns/net", os.O_RDONLY)
            return
        if shutil.which("ip") and os.path.exists(_OWN):
            self._outside = os.open(_OWN, os.O_RDONLY)
            self.is_private = self._libc.unshare(_CLONE_NEWNET) == 0
        if self.is_private:
            self._inside = os.open(_OWN, os.O_RDONLY)
            try:
                subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
                # With 127.0.0.1 alone, getaddrinfo takes IPv4 to be absent, and Slurm resolves nothing.
                subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
            finally:
                self._enter(self._outside)

    @contextmanager
    def entered(self):
        """For this thread, and for the threads and processes that it starts meanwhile."""
        if not self.is_private:
            yield
            return
        before = os.open(_OWN, os.O_RDONLY)
        self._enter(self._inside)
        try:
            yield
        finally:
            self._enter(before)
            os.close(before)

    def _enter(self, descriptor):
        if self._libc.setns(descriptor, _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "setns")
