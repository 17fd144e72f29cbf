"""relight's own messages, which go to standard error."""

import contextlib
import functools
import sys


def say(message: str) -> None:
    """Print a message. Never raises: a closed or full stream must not cost the user a rescue."""
    with contextlib.suppress(Exception):
        sys.stdout.flush()
    with contextlib.suppress(Exception):
        sys.stderr.write(message + "\n")
        sys.stderr.flush()


say_once = functools.cache(say)
