"""relight's own messages, which go to standard error, and their colour on a terminal."""

import contextlib
import functools
import os
import re
import sys
from typing import TextIO

BOLD, RED, GREEN, YELLOW = "1", "31", "32", "33"
# What a line begins with, and how that is shown.
_LABELS = {"relight:": BOLD, "Saved:": GREEN, "Not saved:": RED, "Not covered:": YELLOW, "Next:": BOLD}


def say(message: str) -> None:
    """Print a message. Never raises: a closed or full stream must not cost the user a rescue."""
    with contextlib.suppress(Exception):
        sys.stdout.flush()
    with contextlib.suppress(Exception):
        sys.stderr.write(highlighted(message, sys.stderr) + "\n")
        sys.stderr.flush()


say_once = functools.cache(say)


def highlighted(text: str, stream: TextIO) -> str:
    """Return the text with its labels in colour, if the stream takes colour."""
    return re.sub(f"(?m)^({'|'.join(_LABELS)})", lambda label: painted(label[0], _LABELS[label[0]], stream), text)


def painted(text: str, style: str, stream: TextIO) -> str:
    """Return the text in that style if the stream is a terminal, unless NO_COLOR is set."""
    # A script may have replaced the stream with an object that can only write.
    is_terminal = hasattr(stream, "isatty") and stream.isatty() and os.environ.get("TERM", "dumb") != "dumb"
    return f"\x1b[{style}m{text}\x1b[0m" if style and is_terminal and not os.environ.get("NO_COLOR") else text
