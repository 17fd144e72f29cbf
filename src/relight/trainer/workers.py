"""A loader's worker processes, when the trainer is stopped or fails."""

import _thread
import functools
import multiprocessing.util
import os
import shutil
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any

from relight.record.process import die_with_parent
from relight.trainer.stopping import REQUESTS


@contextmanager
def workers_may_die() -> Iterator[None]:
    """torch answers a worker's death with an exception wherever the main thread is, and that would end a rescue."""
    handler = signal.getsignal(signal.SIGCHLD)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def quietly(number: int, frame: FrameType | None) -> None:
        with suppress(RuntimeError):
            handler(number, frame)

    signal.signal(signal.SIGCHLD, quietly)
    try:
        yield
    finally:
        signal.signal(signal.SIGCHLD, handler)


def tie_worker_to_trainer(trainer: int) -> None:
    """In a loader's worker that has just been forked.

    A batch system signals every process of a job. The worker has to outlast that, or the trainer could not finish its
    step. And it must not outlast the trainer, as it would for seconds or for good after a SIGKILL.
    """
    from relight.guard.patches import wrap  # It imports torch, which by now the script has.

    orphaned = signal.SIGRTMAX
    waited_for = {orphaned, *(number for number in REQUESTS if signal.getsignal(number) is signal.SIG_DFL)}

    def wait() -> None:
        while (received := signal.sigwaitinfo(waited_for)).si_pid != trainer and os.getppid() == trainer:
            pass
        if received.si_signo == orphaned or os.getppid() != trainer:
            shutil.rmtree(multiprocessing.util.get_temp_dir(), ignore_errors=True)
        os._exit(0)

    def starting_a_program(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, waited_for)  # It would inherit the block.
        try:
            original(*args, **kwargs)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    wrap(ExitStack(), subprocess.Popen, "__init__", starting_a_program)
    signal.pthread_sigmask(signal.SIG_BLOCK, waited_for)
    die_with_parent(trainer, orphaned)
    _thread.start_new_thread(wait, ())


def around_process_start(original: Callable[..., None], process: Any) -> None:
    """A worker that is not forked, as by default from Python 3.14 on, may never notice the trainer's death."""
    from relight.guard.torch_private import is_worker_loop

    is_worker = is_worker_loop(getattr(process, "_target", None))
    if is_worker and (process._start_method or multiprocessing.get_start_method()) != "fork":
        process._target = functools.partial(_work_while_trainer_lives, process._target)
    original(process)


def _work_while_trainer_lives(work: Callable[..., None], *args: Any) -> None:
    def wait() -> None:
        if trainer := multiprocessing.parent_process():
            trainer.join()
            os._exit(0)

    _thread.start_new_thread(wait, ())
    work(*args)
