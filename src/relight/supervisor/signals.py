"""The signals that ask a run to stop, and those that the supervisor passes on."""

import signal

REQUESTS_TO_STOP = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
PASSED_ON = (*REQUESTS_TO_STOP, signal.SIGQUIT)
