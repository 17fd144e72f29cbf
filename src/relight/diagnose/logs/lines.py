"""Undoing what terminals, launchers and pasting do to the lines of a log."""

import html
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from relight.diagnose.logs.records import json_message
from relight.util.ansi import ANSI_ESCAPE, CONTROL_SEQUENCE

_MAX_LINE_CHARACTERS = 4000

# Pasting often spells out the escape character, or loses it.
_COLOUR = (
    rf"{ANSI_ESCAPE}|(?:\^\[|\\x1b|\\u001b|\\033|#033|[␛←\ufffd]){CONTROL_SEQUENCE}"
    r"|\[\d{1,2}(?:;\d{1,3}){0,8}m(?!s\b|in\b|\s?\d+s|\])"
)
_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d+)?"
_PREFIX = (
    r"(?:[ \t]{0,4}(?:"
    # [rank0]:, [1,0]<stderr>:, a time or a level, but not a frame that Colab has made into a link
    r"\[(?!Errno|WinError)[^\[\]]{0,70}\](?!\((?:https?|file|vscode[\w-]*):)(?:<std\w+>)?:?"
    r"|\([\w .]{0,60}pid=[^()]{0,60}\)"  # Ray, vLLM
    rf"|(?:[A-Z]{{4,8}} |[IWEF])\d\d-?\d\d {_CLOCK} [^\]]{{0,100}}\]"  # glog and its like
    rf"|(?:\d{{4}}[-/]\d\d[-/]\d\d[T ]|[A-Z][a-z]{{2}} [ \d]\d )?{_CLOCK}(?:Z|[+-]\d\d:?\d\d)?:?"
    # srun --label, pdsh and docker compose, but not cv2.error:
    r"|(?=[\w.-]{0,60}\d)[\w.-]{1,60}(?:(?<![Ee]rror)(?<!Exception):(?= |$)| +\|(?= ))"
    r"|[\w.-]{1,60} {2,}\|(?= |$)|[\w.-]{1,60} [\w./-]{1,60}\[\d{1,8}\]:"  # docker compose, journald
    r"|\{\w{1,60}\.py:\d{1,6}\} [A-Z]{4,8} -"  # Airflow
    r"|std(?:err|out)(?::| [FP]\b)|[>│┃|]"
    r") ?){0,12}"
)
_RANK = r"(?i)\[(?:rank|default)[ :=]{0,2}(\d{1,6})\]|^\s*(\d{1,5}): |\[\d+,(\d{1,6})\]<std|\brank[ =]?(\d{1,6})[\]|:)]"
_TRACEBACK = "Traceback (most recent call last):"
_MAX_LEARNT_PREFIXES = 20
# Where a line began before the log was joined into one, or glued to a progress bar.
_SEAM = r"(?<=\S)\s*(?=\[rank\d+\]:)|(?<=[^\s:]) *(?=Traceback \(most recent call last\):)|(?<=it/s\]|s/it\])(?=\S)"
_FRAME_SEAM = r'\s*(?=File ["“][^"”]{1,300}["”], line \d)|\s+(?=`?[\w.]{0,80}(?:Error|Exception): )'


class Excerpt(NamedTuple):
    """A stretch of a log, with the number of its first line."""

    first_line: int
    text: str


@dataclass(frozen=True, slots=True)
class Line:
    """One line as the program printed it."""

    number: int  # in the log; the parts of one joined line share it
    text: str
    body: str  # the text without the prefixes of launchers and loggers
    rank: int | None


def without_colour(text: str) -> str:
    return re.sub(_COLOUR, "", text.replace("\0", ""))


def lines_of(excerpts: Iterable[Excerpt]) -> list[Line]:
    """Return the lines of the excerpts that are not blank."""
    lines = []
    for first_line, text in excerpts:
        printed = ["\r".join(map(_unwrapped, physical.split("\r"))) for physical in _plain(text).split("\n")]
        prefixes = re.compile(_learnt_prefixes("\r".join(printed)) + _PREFIX)
        for number, physical in enumerate(printed, start=first_line):
            for part in _logical_lines(physical, prefixes):
                prefix = _prefix(part, prefixes)
                rank = _rank(part[: len(prefix) + 40])
                for index, body in enumerate(_split_frames(part[len(prefix) :])):
                    lines.append(Line(number, body if index else prefix + body, body, rank))
    return [line for line in lines if line.text.strip()]


def timestamp(line: Line) -> str | None:
    """Return the digits of the line's date and time, which sort as the time does."""
    stamp = re.search(rf"(?:\d{{4}}[-/]\d\d[-/]\d\d[T ]|\d{{3,4}} )?{_CLOCK}", line.text[:80])
    return re.sub(r"\D", "", stamp[0]) if stamp else None


def _plain(text: str) -> str:
    text = re.sub(r"[\0-\x08\x0b\x0c\x0e-\x1f\x7f\u200b\ufeff]", "", without_colour(text)).replace("\xa0", " ")
    return re.sub(r"&(?:[lg]t|amp|quot|nbsp|#39|#x27);", lambda entity: html.unescape(entity[0]), text)


def _unwrapped(physical: str) -> str:
    """Return what a JSON record says, with its lines divided by carriage returns, or any other line as it is."""
    while '"' in physical and (message := json_message(physical[len(_prefix(physical, _PREFIX)) :])) is not None:
        physical = _plain(message).replace("\n", "\r")  # Docker may have wrapped a logger's record in its own.
    return physical


def _learnt_prefixes(text: str) -> str:
    """Return a pattern for whatever stands before both the heading and a frame of a traceback, with any numbers."""
    leads = re.findall(rf"(?<![^\r])([^\r]{{1,200}}?){re.escape(_TRACEBACK)}", text) if _TRACEBACK in text else []
    shapes = dict.fromkeys(re.sub(r"\d+", r"\\d+", re.escape(lead)) for lead in leads if lead.strip())
    shared = [
        shape
        for shape in itertools.islice(shapes, _MAX_LEARNT_PREFIXES)
        if re.search(rf'(?<![^\r]){shape} *File "', text)
    ]
    return f"(?:{'|'.join(sorted(shared, key=len, reverse=True))})?"


def _logical_lines(physical: str, prefixes: re.Pattern[str]) -> Iterator[str]:
    """Split a physical line at carriage returns, and wherever pasting has joined lines."""
    if "\\n  File " in physical:  # a traceback inside JSON or a repr
        physical = physical.replace("\\n", "\r").replace('\\"', '"')
    for part in physical.split("\r"):
        for start in range(0, len(part), _MAX_LINE_CHARACTERS):
            piece = part[start : start + _MAX_LINE_CHARACTERS].rstrip()
            prefix = _prefix(piece, prefixes)
            first, *others = re.split(_SEAM, piece[len(prefix) :])
            yield from (prefix + first, *others)


def _prefix(text: str, prefixes: re.Pattern[str] | str) -> str:
    match = re.match(prefixes, text)
    return match[0] if match else ""


def _split_frames(body: str) -> list[str]:
    """Split a traceback that was joined into one line."""
    if not re.search(r", line \d|most recent call last|--> ?\d|^\W*raise (\w+)\(.*\s\1: ", body):
        return [body]
    parts = [part for part in re.split(_FRAME_SEAM, body) if part.strip()]
    return parts if len(parts) > 1 else [body]


def _rank(start: str) -> int | None:
    match = re.search(_RANK, start)
    return int(match[match.lastindex or 0]) if match else None
