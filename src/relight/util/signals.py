"""The signals that ask a run to stop, and those that the supervisor passes on."""

import ctypes
import os
import signal

ORDERS_TO_STOP = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
REQUESTS_TO_STOP = (*ORDERS_TO_STOP, signal.SIGUSR1, signal.SIGUSR2)  # A script may use these two for itself.
PASSED_ON = (*REQUESTS_TO_STOP, signal.SIGQUIT)


def exit_by_signal(number: int) -> None:
    """End this process by the signal's default action. Unlike `signal.signal`, this works from any thread."""
    ctypes.CDLL(None).signal(number, None)
    os.kill(os.getpid(), number)
