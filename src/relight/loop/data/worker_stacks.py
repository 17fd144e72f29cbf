"""Asking a loader's worker where it is. It answers in a file in memory, which the trainer reads in /proc.

That needs no pipe to each worker, and faulthandler answers even for one that holds the interpreter's lock.
"""

import _thread
import faulthandler
import fcntl
import os
import re
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from relight.loop.data.failures import sample_being_loaded
from relight.torch_utils.callsite import is_script_file
from relight.torch_utils.loader_compat import WORKER_LOOP
from relight.util.descriptors import moved_up
from relight.util.entrypoints import PACKAGE
from relight.util.linux import memfd_create

Frame = tuple[str, int, str]  # the file, the line and the function

# A thread of Python's answers the first. The second is for a worker that is stuck with the interpreter's lock.
_ASK, _DUMP = ASKING_SIGNALS = signal.SIGRTMAX - 2, signal.SIGRTMAX - 1
_NAME = "relight-stacks"
_ANSWER_WAIT_S = 0.4
_POLL_S = 0.01


class WorkerStack(NamedTuple):
    """A worker's answer."""

    frames: list[Frame]  # from the worker's loop inwards
    sample: int | None  # the one that it is loading

    @property
    def place(self) -> tuple[str, int] | None:
        """The script's innermost line, or else the innermost of all."""
        own = [frame for frame in self.frames if is_script_file(frame[0])]
        return (own or self.frames)[-1][:2] if self.frames else None


def answer_for_stack() -> None:
    """Start the thread that answers for this worker. `ASKING_SIGNALS` must be blocked, so as to reach no other."""
    with suppress(OSError):
        descriptor, working = moved_up(memfd_create(_NAME)), threading.get_ident()
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)  # The trainer empties the file.
        faulthandler.register(_DUMP, descriptor, all_threads=True)
        _thread.start_new_thread(_serve, (descriptor, working))


def stack_of(pid: int) -> WorkerStack | None:
    """Return a worker's stack, or None if it has not answered within a second."""
    with suppress(OSError):
        file = _file_of(pid)
        for request, last_words in ((_ASK, "\nsample "), (_DUMP, f" in {WORKER_LOOP}\n")) if file else ():
            os.truncate(file, 0)
            os.kill(pid, request)
            deadline = time.monotonic() + _ANSWER_WAIT_S
            while time.monotonic() < deadline:
                time.sleep(_POLL_S)
                if last_words in (text := Path(file).read_bytes().decode("unicode_escape", "replace")):
                    return _parsed(text)
    return None


def _serve(descriptor: int, working: int) -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [_DUMP])
    while signal.sigwaitinfo([_ASK]):
        sample = None
        with suppress(Exception):
            frames = [frame for frame, _ in traceback.walk_stack(sys._current_frames()[working])]
            sample = sample_being_loaded(frames[::-1])
        with suppress(OSError):
            if _NAME in os.readlink(f"/proc/self/fd/{descriptor}"):  # The script may have closed it.
                faulthandler.dump_traceback(descriptor, all_threads=True)
                os.write(descriptor, f"sample {sample}\n".encode())


def _file_of(pid: int) -> str:
    """Return the path of the worker's answers, or nothing if it has no thread for that, and so must get no signal."""
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            if _NAME in os.readlink(link):
                return str(link)
    return ""


def _parsed(dump: str) -> WorkerStack:
    """Read faulthandler's text. A forked worker has the trainer's frames beneath its own, and those are left out."""
    thread = next((text for text in dump.split("\n\n") if f" in {WORKER_LOOP}\n" in text), "")
    frames: list[Frame] = []
    for file, line, function in re.findall(r'(?m)^  File "(.+)", line (\d+) in (.+)$', thread):
        if not Path(file).is_relative_to(PACKAGE):
            frames.insert(0, (file, int(line), function))
        if function == WORKER_LOOP:
            break
    sample = re.search(r"(?m)^sample (\d+)$", dump)
    return WorkerStack(frames, int(sample[1]) if sample else None)
