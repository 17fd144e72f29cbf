"""Parsing Python's tracebacks in a log, as the interpreter, IPython and rich print them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter

from relight.diagnose.logs.lines import Line

_FRAME = r'File ["“]([^"”]{1,300})["”], line (\d{1,7})'
_NUMBERED_FRAME = (  # its source follows as numbered lines
    r"^[\s`\[]*(?:Cell|Input) (In ?\[\d*\])(?:, \[?line (\d{1,7}))?"
    r"|^[\s`\[]*(?:File \[?)?(<ipython-input-[\w-]+>|[\w~./\\:@+-]{1,300}\.py)(?::(\d{1,7}))?"
    r"(?:\]\(\S*\))?,? in \S"
)
_NUMBERED_SOURCE = r"\s*(-+>|❱)?\s*\[?(\d{1,7})(?:\]\(\S*\))?(?: |$)[│ ]*(.*)"  # editors make the number a link
_CODE = r"""\s*(?:raise [\w.]+\(|warnings\.warn\(|(?:el)?if .*\bin (?:str\()?\w+\)?:$|except\b.*:$|print\(f?["'])"""
_ERROR = (
    r"[\s`*\"']*(?:E\s+)?(?:\w+\.)*\w*(?:[a-z]Error|[A-Z]Error|Exception)(?:\(\w+\))?"
    r"(?::(?! *-?\d+\.\d+\b(?!\.))|\s*$)"  # "MeanSquaredError: 0.12" is a metric
    r"|\s*(?:what\(\)|(?:[a-z]\w*\.)+(?:Error\w*|\w+Error_\w+|[a-z]*error|Timeout)): "
    r"|\s*(?:\w+\.)+(?:errors?|exceptions)\.[A-Z]\w+: "
    r"|[A-Z]\w+Error\([\"']"  # Hydra prints the repr of what it caught
)
_ANY_NAME = r"(?:\w+\.)*[A-Z]\w*[a-z]\w*(?:: |$)"
_CHAIN = r"During handling of the above exception|The above exception was the direct cause"
_HARMLESS = r"Exception ignored |--- Logging error ---|Error in atexit|Exception in thread Thread-auto_conversion"
_GLOG_WARNING = r"\bW\d{4} \d\d:"  # torch.compile logs a traceback like this when it falls back to eager mode
_LIBRARY = (
    r"-packages[/\\]|[/\\]lib[/\\]python\d|[/\\]Lib[/\\]|[/\\]torch[/\\]|[/\\]bin[/\\][\w-]+$|pydev|^<(?!ipython|stdin)"
)
_MAX_GAP = 12  # lines between a frame and its error


@dataclass(frozen=True)
class Frame:
    """One frame of a printed traceback."""

    file: str
    line: int | None
    source: str | None = None
    function: str = field(default="", compare=False)


@dataclass(kw_only=True)
class ParsedException:
    """An exception, or a traceback that breaks off before it names one."""

    index: int  # of the line that names it, or else of the last frame
    named: bool = False
    frames: list[Frame] = field(default_factory=list)
    earlier: "ParsedException | None" = None  # the one that was being handled when this was raised
    superseded: bool = False  # another was raised while it was being handled
    harmless: bool = False  # Python printed it and went on
    in_notebook: bool = False

    @property
    def user_frame(self) -> Frame | None:
        return next((frame for frame in reversed(self.frames) if not re.search(_LIBRARY, frame.file)), None)


@dataclass
class Tracebacks:
    """The exceptions in a log, and the indices of the lines that their tracebacks take up."""

    raised: list[ParsedException] = field(default_factory=list)
    code: set[int] = field(default_factory=set)  # the lines that quote source code, which is no evidence
    frames: set[int] = field(default_factory=set)  # the lines that name a frame


def tracebacks_in(lines: Sequence[Line]) -> Tracebacks:
    found = Tracebacks()
    # Ranks write at the same time, so their tracebacks interleave.
    parsers: dict[int | None, _RankParser] = defaultdict(lambda: _RankParser(found))
    for index, line in enumerate(lines):
        parsers[line.rank].read(index, line)
    found.raised = sorted((raised for raised in found.raised if raised.named or raised.frames), key=attrgetter("index"))
    return found


class _RankParser:
    """Parses the output of one rank, a line at a time."""

    def __init__(self, found: Tracebacks) -> None:
        self._found = found
        self._open: ParsedException | None = None
        self._last: ParsedException | None = None
        self._chained_to: ParsedException | None = None
        self._gap = 0
        self._frame_indent = 0
        self._numbered = False

    def read(self, index: int, line: Line) -> None:
        body = line.body
        self._gap += 1
        if self._gap > _MAX_GAP:
            self._open = None
        if re.search(_HARMLESS, body):
            self._begin(index).harmless = True
        elif re.search(_CHAIN, body):
            self._chained_to = self._last
        elif "most recent call last" in body:
            opened = self._open if self._open and not self._open.frames else self._begin(index)
            opened.in_notebook = re.match(r"\s*\w+ {2,}Traceback", body) is not None
            opened.harmless |= re.search(_GLOG_WARNING, line.text) is not None
        elif frame := re.search(_FRAME, body):
            self._add_frame(index, Frame(frame[1], int(frame[2]), function=_function(body)), numbered=False)
            self._frame_indent = _indent(body)
        elif frame := re.match(_NUMBERED_FRAME, body):
            number = frame[2] or frame[4]
            place = Frame(frame[1] or frame[3], int(number) if number else None, function=_function(body))
            self._add_frame(index, place, numbered=True)
        else:
            self._read_other(index, body)

    def _read_other(self, index: int, body: str) -> None:
        frames = self._open.frames if self._open else []
        if frames and self._numbered and (source := re.match(_NUMBERED_SOURCE, body)):
            if source[1]:
                frames[-1] = replace(frames[-1], line=int(source[2]), source=source[3].strip(" │"))
            self._found.code.add(index)
            self._gap = 0
        elif re.match(_ERROR, body) or (frames and self._gap <= 2 and re.match(_ANY_NAME, body)):
            self._name(index)
        elif frames and not self._numbered and self._gap == 1 and self._is_source(body):
            frames[-1] = replace(frames[-1], source=frames[-1].source or body.strip())
            self._found.code.add(index)
        elif re.match(_CODE, body):
            self._found.code.add(index)

    def _is_source(self, body: str) -> bool:
        # In a log that was joined and wrapped again, the error itself can stand here.
        return _indent(body) > self._frame_indent + 1 and not re.search(r"\s[\w.]*[Ee]rror: ", body)

    def _begin(self, index: int) -> ParsedException:
        self._open, self._gap = ParsedException(index=index), 0
        self._found.raised.append(self._open)
        return self._open

    def _add_frame(self, index: int, frame: Frame, *, numbered: bool) -> None:
        raised = self._open or self._begin(index)
        raised.frames.append(frame)
        raised.index, self._numbered, self._gap = index, numbered, 0
        self._found.frames.add(index)

    def _name(self, index: int) -> None:
        raised = self._open or self._begin(index)
        raised.index, raised.named = index, True
        if self._chained_to:
            raised.earlier, self._chained_to.superseded = self._chained_to, True
            raised.harmless |= self._chained_to.harmless
        self._open, self._last, self._chained_to = None, raised, None


def _function(body: str) -> str:
    match = re.search(r" in (?:\w+\.)*(\w+|<module>)", body)
    return match[1] if match else ""


def _indent(body: str) -> int:
    return len(body) - len(body.lstrip())
