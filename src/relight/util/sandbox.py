"""Running the script's code once more in a fork that changes nothing outside itself, and that has a time limit."""

import ctypes
import fcntl
import gc
import io
import math
import mmap
import os
import pickle
import resource
import select
import signal
import stat
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from relight.util.linux import forbid_writing_files
from relight.util.patches import Function, Patch
from relight.util.process import die_with_parent

Result = TypeVar("Result")

_POLL_S = 0.2
_CHUNK_BYTES = 1 << 16
_MAX_COPIED_BYTES = 16 << 20
_MAP_FIXED = 0x10
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Python's audit events
_CHANGES = frozenset(
    f"os.{name}"
    for name in "chmod chown link mkdir remove rename rmdir setxattr symlink truncate utime exec kill killpg".split()  # noqa: SIM905
) | {"os.posix_spawn", "os.system", "subprocess.Popen"}
_NETWORK = frozenset({"socket.bind", "socket.connect", "socket.sendmsg", "socket.sendto"})

_thread = threading.local()


def is_sandbox() -> bool:
    """Return whether this process is one of the forks made here. A hook that runs at a fork may ask already."""
    return getattr(_thread, "is_forking", False)


def in_sandbox(work: Callable[[], Iterable[Result]], limit_s: float) -> Result | None:
    """Return the last result that `work` gives in an isolated fork before it ends, fails or runs out of time.

    The fork reads files and may open connections. What it writes is dropped or refused.
    """

    def isolated() -> Iterable[Result]:
        _isolate()
        return work()

    return in_fork(isolated, limit_s)


def in_fork(work: Callable[[], Iterable[Result]], limit_s: float = math.inf, idle_s: float = math.inf) -> Result | None:
    """Do as `in_sandbox` inside one, so that each piece of work starts from the same state.

    It is also given up once it has slept for `idle_s`.
    """
    reader, writer = os.pipe()
    parent, was_forking, _thread.is_forking = os.getpid(), is_sandbox(), True
    with ExitStack() as cleanup:
        cleanup.callback(os.close, reader)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # about threads, which the time limit answers
                child = os.fork()
            if not child:
                _answer(work, writer, parent)
        finally:
            _thread.is_forking = was_forking
            os.close(writer)
        cleanup.callback(_end, child)
        answers = _read(reader, child, time.monotonic() + limit_s, idle_s)
    last = None
    with suppress(EOFError, pickle.UnpicklingError), io.BytesIO(answers) as stream:
        while True:
            last = pickle.load(stream)
    return last


def cut_off() -> None:
    """Refuse connections and forks too from now on, as before code that may log or start workers."""
    _refuse(_NETWORK | {"os.fork"})


def _answer(work: Callable[[], Iterable[object]], writer: int, parent: int) -> NoReturn:
    try:
        _thread.writer = writer
        gc.freeze()  # The finalizers of the parent's garbage are the parent's to run.
        die_with_parent(parent, signal.SIGKILL)
        pipe = os.fdopen(writer, "wb")
        for result in work():
            pipe.write(pickle.dumps(result))
            pipe.flush()
    finally:
        os._exit(0)


def _read(reader: int, child: int, deadline: float, idle_s: float) -> bytes:
    poller, received, slept_s = select.poll(), b"", 0.0
    poller.register(reader, select.POLLIN)
    while time.monotonic() < deadline and slept_s < idle_s:
        if not poller.poll(_POLL_S * 1000):
            # The watchdog takes this reading for a sign of work, and so the wait for no hang.
            slept_s = slept_s + _POLL_S if _sleeps(child) else 0.0
        elif chunk := os.read(reader, _CHUNK_BYTES):
            received += chunk
        else:
            break
    return received


def _sleeps(pid: int) -> bool:
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] == b"S"
    return False


def _end(child: int) -> None:
    with suppress(OSError):  # A script may ignore SIGCHLD. The forks of the child die with it.
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def _isolate() -> None:
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _detach_descriptors(kept=_thread.writer)
    _detach_shared_memory()
    with suppress(OSError):  # Without it, only libraries that open their files in native code could write.
        forbid_writing_files()
    Patch.OPEN.install(ExitStack(), _opening)
    Patch.SAVE.install(ExitStack(), lambda *_, **__: None)
    _refuse(_CHANGES)


def _opening(original: Function, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    is_written = not isinstance(file, int) and set(mode) & set("wax+")
    return (
        original(os.devnull, mode.replace("x", "w"), *args, **kwargs)
        if is_written
        else original(file, mode, *args, **kwargs)
    )


def _refuse(events: frozenset[str]) -> None:
    def audit(event: str, args: tuple[Any, ...]) -> None:
        writes = event == "open" and args[2] & _WRITING and args[0] != os.devnull and not isinstance(args[0], int)
        is_own = event == "os.kill" and sys._getframe(1).f_globals is globals()
        if (event in events and not is_own) or writes:
            raise PermissionError(f"{event} is refused in relight's sandbox")

    sys.addaudithook(audit)


def _detach_descriptors(kept: int) -> None:
    """Open each readable file anew, with an offset of its own, and point every other descriptor at nothing."""
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {kept}:
        try:
            mode, flags = os.fstat(descriptor).st_mode, fcntl.fcntl(descriptor, fcntl.F_GETFL)
        except OSError:  # that of the listing
            continue
        other = None
        if stat.S_ISREG(mode) and flags & os.O_ACCMODE != os.O_WRONLY and descriptor > 2:
            with suppress(OSError):
                other = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
                os.lseek(other, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
        other = os.open(os.devnull, os.O_RDWR) if other is None else other
        os.dup2(other, descriptor)
        os.close(other)


def _detach_shared_memory() -> None:
    """Replace small shared mappings, such as locks and counters, by copies, and make the others read-only."""
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        span, rights, *rest = line.split()
        if rights[1] != "w" or rights[3] != "s":
            continue
        start, end = (int(address, 16) for address in span.split("-"))
        place = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
        is_device = any(word.startswith("/dev/") and not word.startswith(("/dev/shm", "/dev/zero")) for word in rest)
        if is_device or end - start > _MAX_COPIED_BYTES:
            libc.mprotect(*place, mmap.PROT_READ)
            continue
        content = ctypes.string_at(start, end - start)
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        if libc.mmap(*place, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, ctypes.c_long(0)) != start:
            raise MemoryError
        ctypes.memmove(start, content, len(content))
