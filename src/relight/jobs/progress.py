"""Shows the progress of a long command."""

import shutil
import sys
import time

from relight.util.console import say

_LOG_EVERY_S = 15.0


class ProgressLine:
    """Rewrites one line on a terminal, and prints a line now and then to a log."""

    def __init__(self) -> None:
        self._is_terminal = sys.stderr.isatty()
        self._last = time.monotonic()

    def __enter__(self) -> "ProgressLine":
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_terminal:
            self._rewrite("")

    def __call__(self, text: str) -> None:
        if self._is_terminal:
            self._rewrite(text[-(shutil.get_terminal_size().columns - 1) :])
        elif time.monotonic() - self._last >= _LOG_EVERY_S:
            self._last = time.monotonic()
            say(f"relight: {text}")

    def _rewrite(self, text: str) -> None:
        sys.stderr.write(f"\r\x1b[K{text}")
        sys.stderr.flush()
