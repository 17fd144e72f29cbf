"""Starts the Python processes of slow tests as forks of a server that has imported torch.

conftest.py turns this on for each test marked `slow`, unless it is also marked `cold`. Such a test uses `subprocess` or
`Project` as ever, and gets real child processes. `@pytest.mark.preload(...)` gives it a server with more modules.
With COLD_STARTS=1, or where `is_possible` says no, nothing is forked.

A real interpreter still starts for a command that goes through another program (a shell, Slurm), that has options for
Python other than -u, or that differs from the server in a setting which is read at the start: see server.py.

A test has to be `cold` if it depends on what a fork does not have of its own:
- its command line in /proc, and its seed for the hashes of strings;
- what torch reads as it is imported, such as TORCH_LOGS, and the time which that import takes;
- the teardown of the preloaded libraries at exit.
"""

import contextlib
import ctypes
import functools
import importlib.util
import os
import pickle
import socket
import subprocess
import sys

from support import cuda_host
from support.forks import server

# Making an optimizer imports torch._dynamo. The last three are what each of relight's processes imports.
_PRELOADED = ("torch", "torch._dynamo", "torch.distributed.launcher", "torch.distributed.fsdp", "numpy.random")
_PRELOADED += ("click", "psutil", "safetensors")
# relight takes a frame whose file is named like <this> for none of the user's.
_BOOT = "import sys; exec(compile(open(sys.argv.pop(1)).read(), '<fork server>', 'exec'))"
_PR_SET_CHILD_SUBREAPER = 36
_servers = {}


@functools.cache
def is_possible():
    """Return whether the tests may fork. A process that has loaded torch for a GPU is not safe to fork.

    The Triton of torch's newest CUDA builds lists its objects as leaked when a fork exits. The CUDA stand-in has an
    older one, and no driver.
    """
    if os.environ.get("COLD_STARTS") or sys.platform != "linux":
        return False
    return cuda_host.is_loaded() or not importlib.util.find_spec("triton")


@contextlib.contextmanager
def forking(also_preloaded=()):
    """Make `subprocess` start this environment's Python, and the commands of relight that train, as forks."""
    variables = dict(os.environ)

    def fork(start):
        if start.preexec_fn or start.passed or not start.close_fds or _needs_no_torch(start.words):
            return None
        if also_preloaded not in _servers:
            _servers[also_preloaded] = _Server([*_PRELOADED, *also_preloaded], variables)
        return _servers[also_preloaded].fork(start)

    original = subprocess.Popen._execute_child
    subprocess.Popen._execute_child = server.forking_execute_child(fork, server.startup_settings(variables))
    try:
        yield
    finally:
        subprocess.Popen._execute_child = original


def stop_servers():
    while _servers:
        _servers.popitem()[1].stop()


def _needs_no_torch(words):
    return os.path.basename(words[0]) == "relight" and words[1:2] not in (["run"], ["resume"], ["replay"], ["job"])


class _Server:
    def __init__(self, preloaded, variables):
        self._line, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, server.__file__, str(theirs.fileno()), *preloaded],
                env=variables,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        assert self._line.recv(16), "the fork server did not start: see its error above"

    def fork(self, start):
        """Return the id of a new child of this process. The server orphans it, and this process adopts it."""
        answer, ready = os.pipe()
        with open(answer, "rb") as pipe, _adopting_orphans():
            socket.send_fds(self._line, [pickle.dumps(start)], [*start.streams, ready])
            os.close(ready)
            return int(pipe.read())

    def stop(self):
        self._line.close()
        self._process.wait()


@contextlib.contextmanager
def _adopting_orphans():
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0))
