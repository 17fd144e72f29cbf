"""Telling a fault of relight's own from an error that is the script's to see."""

import dis
import signal
import traceback
from pathlib import Path

from relight.util.entrypoints import PACKAGE

_MARK = "_relight_for_script"
_MISTAKES = (TypeError, AttributeError, LookupError, NameError, ArithmeticError, AssertionError)
_PASSING_ON = ("RAISE_VARARGS", "CALL_FUNCTION_EX")  # a `raise`, and a call with the script's own *args


def mark_for_script(error: BaseException) -> None:
    """Let an error that comes up in one of relight's hooks through to the script."""
    setattr(error, _MARK, True)


def is_for_script(error: BaseException) -> bool:
    """Return whether an error was marked, or was raised by a signal's handler, which runs wherever the thread is."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    codes = [getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers]
    codes = [code for code in codes if code and not _is_own_file(code.co_filename)]
    return _MARK in vars(error) or any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def is_own_mistake(error: BaseException) -> bool:
    """Return whether an uncaught error looks like a bug in relight: it arose in relight's code, and was not meant."""
    entry = error.__traceback__
    while entry and entry.tb_next:
        entry = entry.tb_next
    if entry is None or not isinstance(error, _MISTAKES) or not _is_own_file(entry.tb_frame.f_code.co_filename):
        return False
    return dis.opname[entry.tb_frame.f_code.co_code[entry.tb_lasti]] not in _PASSING_ON


def own_line(error: BaseException) -> str | None:
    """Return the innermost line of relight's that the error has passed, such as "relight/loop/models.py:105"."""
    lines = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    own = [f"{Path(file).relative_to(PACKAGE.parent)}:{line}" for file, line in lines if _is_own_file(file)]
    return own[-1] if own else None


def _is_own_file(filename: str) -> bool:
    return Path(filename).is_relative_to(PACKAGE)
