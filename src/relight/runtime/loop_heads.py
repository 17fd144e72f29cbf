"""Waiting for the top of an iteration of the script's training loop, where a resume can come in again."""

import ast
import dis
import inspect
import os
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from types import FrameType
from typing import Any

import psutil

from relight.record.loops import Loop, LoopSite, Source, contains, is_header
from relight.runtime.signals import in_main_thread
from relight.torch_utils.callsite import is_script, is_users, running_frames
from relight.torch_utils.compat import dynamo_skip
from relight.torch_utils.tracing import ignore_frames
from relight.torch_utils.variables import variables_of
from relight.util.files import display_path

_SUSPENDABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_FRAMEWORKS = (
    "transformers.trainer.",
    "lightning.pytorch.",
    "pytorch_lightning.",
)  # Their callbacks keep the position.
_POOLS = ("multiprocessing.pool.", "concurrent.futures.process.", "joblib.externals.loky.")
_FOR_ITER = dis.opmap["FOR_ITER"]
_JUMPS_BACK = {dis.opmap[name] for name in ("FOR_ITER", "JUMP_BACKWARD", "JUMP_ABSOLUTE") if name in dis.opmap}
_CLOCK_SLACK_S = 2.0  # A process's start is known only roughly.


class NoPosition(Exception):
    """The script's position cannot be told here. The message has the reason."""


class InFramework(NoPosition):
    """The loop is a framework's, whose position only a callback can keep."""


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
        """Return the script's frames, outermost first, as far as a resume could make them again. Raises NoPosition."""
        if not in_main_thread():
            raise NoPosition("it trains in a thread of its own")
        found: list[Level] = []
        for frame in _frames_of_process():
            code, module = frame.f_code, _module_of(frame)
            if module.startswith(_FRAMEWORKS):
                raise InFramework
            if module.startswith(_POOLS):
                raise NoPosition("it trains in a pool's worker, whose tasks cannot be told apart")
            if not is_users(frame):
                continue
            if code.co_flags & _SUSPENDABLE:
                break
            may_loop = not _JUMPS_BACK.isdisjoint(code.co_code[::2]) or is_script(frame)
            if (source := self._source(code.co_filename) if may_loop else None) is None and may_loop:
                raise NoPosition(f"{display_path(code.co_filename)} has been edited since the start, or cannot be read")
            found.append(Level(frame, source, *(source.around(code, frame.f_lineno) if source else ("", []))))
            if found[-1].loops and _is_fetching(found[-1]):
                break
        return found

    def interrupt_handlers(self) -> list[ast.AST]:
        """Return the script's open `try` statements that would catch a KeyboardInterrupt."""
        frames = [(frame, self._source(frame.f_code.co_filename)) for frame in own_frames() if is_script(frame)]
        return [each for frame, source in frames if source for each in source.interrupt_handlers(frame.f_lineno)]

    def _source(self, file: str) -> Source | None:
        if file not in self._sources:
            try:
                is_edited = os.stat(file).st_mtime > psutil.Process().create_time() + _CLOCK_SLACK_S
                self._sources[file] = None if is_edited else Source(os.path.abspath(file))
            except (OSError, SyntaxError, ValueError, RecursionError):
                self._sources[file] = None
        return self._sources[file]


def own_frames() -> list[FrameType]:
    """Return the running frames of the script and its libraries, outermost first."""
    return list(filter(is_users, _frames_of_process()))


def frames_outside_frameworks() -> list[FrameType]:
    """Return the frames that have called Lightning or the Trainer, outermost first."""
    return list(takewhile(lambda frame: not _module_of(frame).startswith(_FRAMEWORKS), own_frames()))


def _module_of(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}."


def _frames_of_process() -> list[FrameType]:
    """Return the running frames, outermost first, without those that a fork has inherited from its parent."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return list(takewhile(lambda frame: frame.f_globals.get("__name__") != "multiprocessing.process", frames))[::-1]


def is_still_in(frame: FrameType, loop: Loop) -> bool:
    """Return whether the main thread is still running the frame, inside that loop. For another thread."""
    running = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
    return any(each is frame and contains(loop, line or loop.lineno) for each, line in running)


def is_in_generator() -> bool:
    """Return whether a generator of the script's is running. A resume cannot pass over the steps that it takes."""
    return any(frame.f_code.co_flags & _SUSPENDABLE for frame in own_frames())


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
        sys.settrace(ignore_frames)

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
        if sys.gettrace() is ignore_frames:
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
