"""Setting up a loader's workers: they live exactly as long as the trainer, and tell it where they fail or stall."""

import _thread
import functools
import multiprocessing.util
import operator
import os
import shutil
import signal
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.process import BaseProcess
from typing import Any

from relight.loop.data.failures import send_failures_along
from relight.loop.data.worker_stacks import ASKING_SIGNALS, answer_for_stack
from relight.runtime.signals import DEFERRED_SIGNALS
from relight.torch_utils import cuda
from relight.torch_utils.loader_compat import is_worker_loop
from relight.torch_utils.patching import wrap
from relight.util.gpu_files import gpu_descriptors
from relight.util.patches import Patch
from relight.util.process import die_with_parent

_ORPHANED = signal.SIGRTMAX
_OUTLASTED = (*DEFERRED_SIGNALS, signal.SIGINT)


def tie_worker_to_trainer(trainer: int) -> None:
    """Make a loader's worker, which has just been forked, end with the trainer and not before.

    A batch system signals every process of a job. The worker has to outlast that, or the trainer could not finish its
    step. And it must not outlast the trainer, as it would for seconds or for good after a SIGKILL.
    """
    _outlast_signals(trainer, lambda: os.getppid() != trainer)
    die_with_parent(trainer, _ORPHANED)
    _report_to_trainer()


def let_go_of_gpus() -> None:
    """Close a forked worker's copies of the GPU's files. It cannot use them, and would keep the trainer's memory."""
    if cuda.was_forked_after_start():
        with open(os.devnull) as nothing:
            for descriptor in gpu_descriptors(os.getpid()):
                os.dup2(nothing.fileno(), descriptor, inheritable=False)  # The driver may yet close that number.


def around_process_start(original: Callable[..., None], process: Any) -> None:
    """Do the same for a loader's worker that is not forked, as by default from Python 3.14 on."""
    is_worker = is_worker_loop(getattr(process, "_target", None))
    if is_worker and (process._start_method or multiprocessing.get_start_method()) != "fork":
        process._target = functools.partial(_work_while_trainer_lives, process._target)
        process.name = _BlockingName(process.name)
    original(process)


class _BlockingName(str):
    """A name that blocks the signals in the process that unpickles it.

    A new process does that before it imports the script, whose libraries start threads. Those inherit the block.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((_Block(), str(self)), 1)


class _Block:
    def __reduce__(self) -> tuple[Any, ...]:
        return signal.pthread_sigmask, (signal.SIG_BLOCK, (_ORPHANED, *_OUTLASTED, *ASKING_SIGNALS))


def _work_while_trainer_lives(work: Callable[..., None], *args: Any) -> None:
    def wait(trainer: BaseProcess) -> None:
        trainer.join()
        os.kill(os.getpid(), _ORPHANED)

    if (trainer := multiprocessing.parent_process()) and trainer.pid:
        _outlast_signals(trainer.pid, lambda: not trainer.is_alive())
        _thread.start_new_thread(wait, (trainer,))
        wrap(ExitStack(), Patch.WORKER_WATCHDOG, lambda *_: True)  # It would take the fork server for the trainer.
        _report_to_trainer()
    work(*args)


def _report_to_trainer() -> None:
    send_failures_along()
    answer_for_stack()


def _outlast_signals(trainer: int, is_orphaned: Callable[[], bool]) -> None:
    """End this worker at a signal from the trainer, or at `_ORPHANED` once that is gone, and at no other."""
    defaults = (signal.SIG_DFL, signal.default_int_handler)
    waited_for = {_ORPHANED, *(number for number in _OUTLASTED if signal.getsignal(number) in defaults)}
    blocked = {*waited_for, *ASKING_SIGNALS}

    def ends_worker(received: signal.struct_siginfo) -> bool:
        return received.si_pid == trainer and received.si_signo != signal.SIGINT  # The trainer puts that one off too.

    def wait() -> None:
        while not (ends_worker(received := signal.sigwaitinfo(waited_for)) or is_orphaned()):
            pass
        if received.si_signo == _ORPHANED or is_orphaned():
            shutil.rmtree(multiprocessing.util.get_temp_dir(), ignore_errors=True)
        os._exit(0)

    def starting_a_program(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, blocked)  # It would inherit the block.
        try:
            original(*args, **kwargs)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    wrap(ExitStack(), Patch.POPEN, starting_a_program)
    signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, set(_OUTLASTED) - waited_for)  # The script's own handlers
    _thread.start_new_thread(wait, ())
