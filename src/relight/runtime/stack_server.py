"""The thread that tells the watchdog where the script is, also while the training thread is stuck. Imports no torch.

Reading another process's stack from outside needs ptrace, which clusters forbid.
"""

import _thread
import contextlib
import faulthandler
import json
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import FrameType, ModuleType
from typing import TYPE_CHECKING

from relight.record.heartbeat import Doing, StackSample
from relight.runtime.tracebacks import OWN_FILES
from relight.supervisor.watchdog.stack_client import DUMP_SIGNAL, GIVE_UP, THREAD_NAME
from relight.util.descriptors import moved_up
from relight.util.files import display_path

if TYPE_CHECKING:
    from relight.loop.tracker import LoopTracker

_COLLECTIVES = "/torch/distributed/distributed_c10d.py"
_LOADER = "/torch/utils/data/dataloader.py"
_PARTS_OF_A_STEP = ("/torch/nn/modules/module.py", "/torch/autograd/graph.py", "/torch/optim/optimizer.py")
_COMPILERS = (
    "/torch/_dynamo/convert_frame.py",
    "/torch/_inductor/compile_fx.py",
    "/cpp_extension.py",
    "/subprocess.py",
)
_SOCKETS = ("/socket.py", "/ssl.py")

Frames = Sequence[tuple[FrameType, int]]


class StackServer:
    """Answers each of the watchdog's requests with a sample of the stacks, and calls `abort` when it gives up."""

    def __init__(self, descriptor: int, abort: Callable[[], None]) -> None:
        self._loop: LoopTracker | None = None  # once the script has imported torch
        descriptor = moved_up(descriptor)
        self._socket, self._abort = socket.socket(fileno=descriptor), abort
        self._socket.set_inheritable(False)
        self._socket.setblocking(True)
        if DUMP_SIGNAL > 0:
            faulthandler.register(DUMP_SIGNAL, descriptor, all_threads=True)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        _thread.start_new_thread(self._serve, ())  # `threading` would list it among the script's own.
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def follow(self, loop: "LoopTracker") -> None:
        self._loop = loop

    def _serve(self) -> None:
        with contextlib.suppress(OSError), open("/proc/thread-self/comm", "w") as name:
            name.write(THREAD_NAME)  # So that the watchdog does not take these answers for the script's work.
        with contextlib.suppress(OSError):
            while request := self._socket.recv(1):
                sample = StackSample()
                with contextlib.suppress(Exception):
                    sample = self._sample()
                self._socket.sendall(json.dumps(vars(sample)).encode() + b"\n")
                if request == GIVE_UP:
                    self._abort()

    def _sample(self) -> StackSample:
        innermost = sys._current_frames()
        del innermost[threading.get_ident()]
        training = self._loop.thread if self._loop and self._loop.thread in innermost else threading.main_thread().ident
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        stacks = {ident: _frames(innermost[ident]) for ident in sorted(innermost, key=lambda key: key != training)}
        frames = next(iter(stacks.values()))
        own = [(frame, line) for frame, line in frames if self._is_script(frame)]
        own = own or [(frame, line) for frame, line in frames if self._is_users(frame)]
        pending, last, count = self._collectives()
        doing, called = _doing(frames)
        collective = None if doing == "loader" else called or pending
        sample = StackSample(
            stacks={str(names.get(ident, ident)): _locations(stack) for ident, stack in stacks.items()},
            file=display_path(own[-1][0].f_code.co_filename) if own else None,
            line=own[-1][1] if own else None,
            doing="collective" if collective else doing,
            collective=collective,
            in_step=any(frame.f_code.co_filename.endswith(_PARTS_OF_A_STEP) for frame, _ in frames),
            last_collective=last,
            collectives=count,
            mark=hash((count, *((id(frame.f_code), line, self._values(frame)) for frame, line in frames))),
        )
        with contextlib.suppress(Exception):
            return self._with_loader(sample, frames) if doing == "loader" else sample
        return sample

    def _with_loader(self, sample: StackSample, frames: Frames) -> StackSample:
        """Add what the loader is at. Going on to another sample is progress."""
        if self._loop is None or (batch := self._loop.batches.fetching) is None:
            return sample
        from relight.loop.data.waiting import wait_for

        wait = wait_for(batch, [frame for frame, _ in frames])
        stacks = {f"of the loader's worker {wait.worker}": wait.stack.frames} if wait.stack else {}
        sample = replace(sample, stacks=sample.stacks | stacks, samples=wait.samples, worker=wait.worker)
        if wait.place:
            sample = replace(sample, worker_file=display_path(wait.place[0]), worker_line=wait.place[1])
        return replace(sample, mark=hash((sample.mark, *(wait.samples or ()))))

    def _is_script(self, frame: FrameType) -> bool:
        if self._loop is None:
            return frame.f_globals.get("__name__") == "__main__"
        from relight.torch_utils.callsite import is_script

        return is_script(frame)

    def _is_users(self, frame: FrameType) -> bool:
        if self._loop is None:
            return self._is_script(frame)
        from relight.torch_utils.callsite import is_users

        return is_users(frame)

    def _values(self, frame: FrameType) -> tuple[int, ...]:
        """Return a digest of a user's variables. A loop that spends its time on one line shows its progress there."""
        if not self._is_users(frame):
            return ()
        if self._loop is None:
            variables = list(frame.f_locals.items())
        else:
            from relight.torch_utils.variables import variables_of

            variables = variables_of(frame)
        return tuple(hash(repr(value)) if type(value) in (int, float) else id(value) for _, value in variables)

    def _collectives(self) -> tuple[str | None, str | None, int | None]:
        """Return the oldest pending collective, the last collective, and the last one's number."""
        if self._loop is None:
            return None, None, None
        from relight.torch_utils.dist_compat import recorded_collectives

        recorded = recorded_collectives()
        pending = [collective for collective in recorded if collective.pending]
        if not recorded:
            return None, None, None
        return pending[0].name if pending else None, recorded[-1].name, recorded[-1].number


def _frames(innermost: FrameType) -> Frames:
    """Return a thread's frames and their lines, outermost first, without relight's own."""
    frames = reversed(list(traceback.walk_stack(innermost)))
    return [(frame, line or 0) for frame, line in frames if not frame.f_code.co_filename.startswith(OWN_FILES)]


def _locations(frames: Frames) -> list[tuple[str, int, str]]:
    return [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames]


def _doing(frames: Frames) -> tuple[Doing, str | None]:
    """Return what the thread is doing, and the function of torch.distributed that it has called, if any."""
    codes = [frame.f_code for frame, _ in frames]
    called = next((code.co_name for code in codes if code.co_filename.endswith(_COLLECTIVES)), None)
    if not called and any(code.co_filename.endswith(_LOADER) for code in codes):
        return "loader", None
    if any(code.co_filename.endswith(_COMPILERS) for code in codes):
        return "compiling", called
    return "receiving" if codes and codes[-1].co_filename.endswith(_SOCKETS) else "other", called


def switch_on_flight_recorder(torch: ModuleType) -> None:
    """Have torch record its collectives, as newer releases do anyway. Call it before the first process group."""
    if hasattr(torch, "Tensor") and torch.__version__ < "2.13" and "TORCH_NCCL_TRACE_BUFFER_SIZE" not in os.environ:
        os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "2000")
