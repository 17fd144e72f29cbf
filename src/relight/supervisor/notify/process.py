"""The supervisor's side of the notifier, which is a process of its own so that it outlives a kill of all others."""

import json
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from relight.record.events.reader import run_state_if_readable
from relight.record.folder import RunFolder
from relight.util.console import say
from relight.util.entrypoints import EntryPoint
from relight.util.signals import PASSED_ON

_LAST_MESSAGE_WAIT_S = 10.0


@contextmanager
def notifying(folder: RunFolder, urls: Sequence[str]) -> Iterator[None]:
    """Have the URLs told what happens to the run. Waits briefly for the last message: a job ends with this process."""
    if not urls:
        yield
        return
    # A batch system signals every process of a job. The notifier inherits the mask, and ends when the run has.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)
    command = EntryPoint.NOTIFIER.command()
    notifier = subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    assert notifier.stdin
    with suppress(OSError):
        notifier.stdin.write(json.dumps([str(folder.path), time.time(), urls]).encode() + b"\n")
    try:
        yield
    finally:
        with suppress(subprocess.TimeoutExpired):
            notifier.communicate(timeout=_LAST_MESSAGE_WAIT_S)
        if notifier.poll() is None and not run_state_if_readable(folder.followed()).live:  # Other ranks may go on.
            notifier.kill()
            say(f"relight: the last notification was not sent within {_LAST_MESSAGE_WAIT_S:.0f} seconds.")
