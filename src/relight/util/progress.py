"""Shows the progress of a long command."""

import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

from relight.util.console import say

_LOG_EVERY_S = 15.0
_POLL_S = 0.5
_BAR_WIDTH = 20


class Progress(Protocol):
    def __call__(self, text: str, share: float | None = None, /) -> None:
        """Tell what is being done, and which share of it is done if that is known."""


class ProgressLine:
    """Rewrites one line on a terminal, with a bar if the share is known. To a log it prints a line now and then."""

    def __init__(self) -> None:
        self._is_terminal = sys.stderr.isatty()
        self._last = time.monotonic()
        self._shown = ""

    def __enter__(self) -> "ProgressLine":
        return self

    def __exit__(self, *_: object) -> None:
        self._rewrite("")

    def __call__(self, text: str, share: float | None = None) -> None:
        if self._is_terminal:
            bar = "" if share is None else f"[{'#' * int(min(share, 1) * _BAR_WIDTH):-<{_BAR_WIDTH}}] {share:4.0%} "
            room = max(1, (shutil.get_terminal_size().columns or 80) - 1 - len(bar))
            self._rewrite(bar + text[-room:])
        elif time.monotonic() - self._last >= _LOG_EVERY_S:
            self._last = time.monotonic()
            say(f"relight: {text}")

    def _rewrite(self, line: str) -> None:
        if line != self._shown:
            self._shown = line
            sys.stderr.write(f"\r\x1b[K{line}")
            sys.stderr.flush()


@contextmanager
def polled_progress(text: str, share: Callable[[], float | None]) -> Iterator[None]:
    """Show on a terminal how far the block's work is, if it takes long. A thread asks for the share."""
    done = threading.Event()

    def draw() -> None:
        with ProgressLine() as progress:
            while sys.stderr.isatty() and not done.wait(_POLL_S):
                progress(text, share())

    (thread := threading.Thread(target=draw, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
