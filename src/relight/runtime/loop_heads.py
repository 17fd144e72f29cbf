"""Waiting for the top of an iteration of the script's training loop, where a resume can come in again."""

import dis
import inspect
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import psutil

from relight.record.loops import Loop, LoopSite, Source, contains, is_header
from relight.torch_utils.callsite import is_script, running_frames
from relight.torch_utils.compat import dynamo_skip
from relight.torch_utils.variables import variables_of

_SUSPENDABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_FRAMEWORKS = ("transformers", "lightning", "pytorch_lightning")  # They keep their place in their own state.
_FOR_ITER = dis.opmap["FOR_ITER"]
_JUMPS_BACK = {dis.opmap[name] for name in ("FOR_ITER", "JUMP_BACKWARD", "JUMP_ABSOLUTE") if name in dis.opmap}
_CLOCK_SLACK_S = 2.0  # A process's start is known only roughly.


@dataclass(frozen=True)
class Level:
    """A running function, and its open loops."""

    frame: FrameType
    source: Source | None
    scope: str
    loops: list[tuple[Loop, LoopSite]]


class Stack:
    """Reads the open loops off the running frames and their files. Each file is parsed once."""

    def __init__(self) -> None:
        self._sources: dict[str, Source | None] = {}

    def levels(self) -> list[Level]:
        """Return the script's frames, outermost first, as far as a resume could make them again."""
        found: list[Level] = []
        for frame in running_frames() if threading.current_thread() is threading.main_thread() else ():
            code, package = frame.f_code, str(frame.f_globals.get("__name__")).partition(".")[0]
            if package in _FRAMEWORKS:
                return []
            if code.co_flags & _SUSPENDABLE:
                break
            may_loop = not _JUMPS_BACK.isdisjoint(code.co_code[::2]) or is_script(frame)
            if (source := self._source(code.co_filename) if may_loop else None) is None and may_loop:
                return []
            found.append(Level(frame, source, *(source.around(code, frame.f_lineno) if source else ("", []))))
            if found[-1].loops and _is_fetching(found[-1]):
                break
        return found

    def _source(self, file: str) -> Source | None:
        if file not in self._sources:
            try:
                is_edited = os.stat(file).st_mtime > psutil.Process().create_time() + _CLOCK_SLACK_S
                self._sources[file] = None if is_edited else Source(os.path.abspath(file))
            except (OSError, SyntaxError, ValueError, RecursionError):
                self._sources[file] = None
        return self._sources[file]


def is_in_generator() -> bool:
    """Return whether a generator of the script's is running. A resume cannot pass over the steps that it takes."""
    return any(frame.f_code.co_flags & _SUSPENDABLE for frame in running_frames())


def is_at_head(levels: list[Level]) -> bool:
    """Return whether the innermost of these frames is asking its loop's iterator for the next item."""
    return bool(levels and levels[-1].loops) and _is_fetching(levels[-1])


def _is_fetching(level: Level) -> bool:
    frame, loops = level.frame, level.loops
    operations = frame.f_code.co_code[: frame.f_lasti + 1 : 2].rstrip(b"\0")  # An operation's caches follow it.
    return operations[-1:] == bytes([_FOR_ITER]) and is_header(loops[-1][0], frame.f_lineno)


class HeadTrace:
    """Traces the frames with open loops until one of those loops begins its next iteration.

    The script's code is not rewritten, so only a trace sees that. It lasts for the rest of one iteration at most.
    """

    def __init__(
        self, levels: list[Level], on_head: Callable[[list[Level]], bool], on_miss: Callable[[], None]
    ) -> None:
        # `on_head` returns whether that head will do.
        self._levels, self._on_head, self._on_miss = levels, on_head, on_miss
        for level in levels:
            level.frame.f_trace = self._trace
        sys.settrace(_ignore)

    @staticmethod
    def is_possible(levels: list[Level]) -> bool:
        return sys.gettrace() is None and any(level.loops for level in levels)  # A debugger or coverage comes first.

    @property
    def is_waiting(self) -> bool:
        return bool(self._levels)

    def stop(self) -> None:
        for level in self._levels:
            level.frame.f_trace = None
        self._levels = []
        if sys.gettrace() is _ignore:
            sys.settrace(None)

    @dynamo_skip
    def _trace(self, frame: FrameType, event: str, _argument: object) -> Any:
        depth = next((at for at, level in enumerate(self._levels) if level.frame is frame), None)
        if depth is None or event == "exception" or (event == "line" and not self._levels[depth].loops):
            return None if depth is None else self._trace
        level, line = self._levels[depth], frame.f_lineno or 0
        still_open = [each for each in level.loops if event == "line" and contains(each[0], line)]
        self._levels[depth:] = [Level(frame, level.source, level.scope, still_open)]
        if still_open and is_header(still_open[-1][0], line):
            if self._on_head(self._levels):
                self.stop()
                _release_own_variables(frame)
                return None
            still_open.pop()
        if not still_open:  # The function may now return, and must take its variables along.
            del self._levels[depth:]
            frame.f_trace = None
        if not any(each.loops for each in self._levels):
            try:
                self._on_miss()
            finally:
                self.stop()
        return self._trace if still_open else None


def _release_own_variables(frame: FrameType) -> None:
    """Drop the copy of its variables that a traced frame has, with the last iteration's tensors.

    Python writes that copy back after the trace function, unless that has been done. Python 3.10 always does.
    """
    if (3, 11) <= sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        variables_of(frame, write_back=True)


def release_traced_variables() -> None:
    """Drop the copies of their variables that the other frames keep after a trace, before Python 3.13."""
    for frame in running_frames():
        variables_of(frame)


@dynamo_skip
def _ignore(*_: object) -> None:
    return None
