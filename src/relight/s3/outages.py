"""Waits for a server that is down. A job that gave up at once would have waited in the queue for nothing."""

import time
from collections.abc import Callable
from typing import TypeVar

from relight.s3.failures import Unreachable
from relight.s3.settings import find_settings
from relight.util.errors import CommandError

_LONGEST_OUTAGE_S = 300.0
_PAUSE_S = 2.0
_Result = TypeVar("_Result")


def outlasting_outages(transfer: Callable[[], _Result], progress: Callable[[str], None]) -> _Result:
    """Call `transfer` again while the server cannot be reached, for some minutes. It must go on where it was."""
    down_since = None
    while True:
        began = time.monotonic()
        try:
            return transfer()
        except Unreachable as error:
            if find_settings().attempts == 1:  # AWS_MAX_ATTEMPTS forbids it.
                raise
            now = time.monotonic()
            if down_since is None or now - began > _LONGEST_OUTAGE_S:  # No failure takes so long: it was up meanwhile.
                down_since = now
            if now - down_since >= _LONGEST_OUTAGE_S:
                raise CommandError(f"{error}, for {_LONGEST_OUTAGE_S / 60:.0f} minutes") from error
            progress(f"{error}; trying again")
        time.sleep(_PAUSE_S)
