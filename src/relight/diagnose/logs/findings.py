"""Finding every sign of a failure in a log, whether it is the root cause or a consequence."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from relight.diagnose.logs.log import Log
from relight.diagnose.logs.tracebacks import ParsedException
from relight.incidents.causes.catalogue import CAUSES, all_phrases
from relight.incidents.causes.guesses import guess
from relight.incidents.causes.schema import Cause, Confidence, Pattern

_MAX_AT_EACH_END = 100  # matches of one phrase; a kernel prints its assert once for each thread
_REACH = 200  # characters around a match in which the program may say that it coped
# NCCL logs its errors as WARN, and Airflow all of a task's output as INFO.
_HARMLESS_LEVEL = (
    r"Warning\b|WARNING|(?<!NCCL )\bWARN\b|\bwarning:|(?<!\} )\bINFO\b|\bDEBUG\b|\[W\d* |\bW\d{4} | [WI] \w+/"
)
_ERROR_LEVEL = r"Error\b|ERROR|\berror:|Exception: |Assertion|FAIL"
_HYPOTHETICAL = r"(?i)\b(?:if you|in case of|to (?:avoid|prevent)|(?:may|might|can|could) (?:cause|lead|result))[^.:]*$"
_HANDLED = (
    r"(?i)\b(?:retrying|will retry|skipping|(?:skipped|ignored)\)|fall(?:ing|s)? back|to recover\b(?! this)|continuing)"
)
_COPED = _HANDLED + r"|retry|skip|recover|reduc(?:ed|ing)|halv|trying|succeeded|decreas"
# These only say that some other process failed.
_WRAPPERS = (
    r"ChildFailedError|CalledProcessError|Process(?:Raised|Exited)Exception|Caught \w+ in |^\s*Exception:\s*$|"
    r"RayTaskError|Error in call to target \S+:$|CheckpointException ranks"
)


@dataclass(frozen=True, kw_only=True)
class LogFinding:
    """One sign of a failure: a match of a pattern, or an exception."""

    cause: Cause
    confidence: Confidence
    index: int  # of the line where it begins
    last: int  # and where it ends
    column: int = 0
    pattern: Pattern | None = None  # None for an exception with no known wording, whose cause is at best a guess
    raised: ParsedException | None = None
    warning: bool = False
    outlived: bool = False  # training went on after it

    @property
    def message(self) -> int:
        """The index of the line on which the finding's message begins."""
        return self.raised.index if self.raised else self.index


def findings_in(log: Log) -> list[LogFinding]:
    """Return the findings in the order of the log, without those that the program plainly coped with."""
    matched = _without_overruled(list(_matched(log)))
    known = {finding.raised.index for finding in matched if finding.raised}
    found = [finding for finding in (*matched, *_unknown_exceptions(log, known)) if not _coped_with(finding, log)]
    return sorted(found, key=lambda finding: finding.index)


def _matched(log: Log) -> Iterator[LogFinding]:
    for cause, pattern, phrase in all_phrases():
        matches = list(phrase.matches(log.normalized))
        del matches[_MAX_AT_EACH_END:-_MAX_AT_EACH_END]
        for match in matches:
            raised = log.raised_at(log.index_at(match.start()))
            files = [frame.file for frame in raised.frames] if raised else []
            text = log.text_of(match) + (f"\n{log.lines[raised.index].body}" if raised else "")
            if pattern.fits(match, text, files) and (finding := _finding(cause, pattern, match, log)):
                yield finding


def _without_overruled(findings: list[LogFinding]) -> list[LogFinding]:
    """Leave out the plain readings of a message that its setting gives another meaning."""
    meanings = {found.message: found.cause for found in findings if found.pattern and found.pattern.overrules}
    return [found for found in findings if meanings.get(found.message, found.cause) is found.cause]


def _finding(cause: Cause, pattern: Pattern, match: re.Match[bytes], log: Log) -> LogFinding | None:
    """Return the finding for a match, or None if it is quoted source code, a harmless warning or a handled error."""
    index, last = log.index_at(match.start()), log.index_at(match.end() - 1)
    text, column = log.lines[index].text, log.column_at(match.start())
    confidence, raised = pattern.confidence, log.raised_at(index)
    if index in log.code:
        if index < len(log.lines) - 1 or not log.lines[index].body.lstrip().startswith("raise "):
            return None
        confidence = Confidence.WEAK  # the paste ends one line before the error
    if pattern.raised and not raised:
        if pattern.confidence is not Confidence.SURE:
            return None
        confidence = Confidence.WEAK
    before = text[max(0, column - 2 * _REACH) : column]
    levels = re.findall(f"({_HARMLESS_LEVEL})|{_ERROR_LEVEL}", before + text[column:].partition(" ")[0])
    warning = bool(levels[-1]) if levels else log.continues_warning(index)
    if warning and not pattern.in_warnings:
        return None
    if raised and raised.harmless and raised.index == index:
        if confidence is not Confidence.SURE or cause.secondary:
            return None
        confidence = Confidence.LIKELY  # a logger's complaint may be the only sign of a full disk
    beside = text[max(0, column - _REACH) : column + _REACH]
    if not (raised and raised.frames) and (re.search(_HANDLED, beside) or re.search(_HYPOTHETICAL, before)):
        return None
    return LogFinding(
        cause=cause,
        confidence=confidence,
        index=index,
        last=last,
        column=column,
        pattern=pattern,
        raised=None if warning else raised,
        warning=warning,
        outlived=_outlived(index, raised, log),
    )


def _unknown_exceptions(log: Log, known: set[int]) -> Iterator[LogFinding]:
    for raised in log.raised:
        text = log.lines[raised.index].body
        if raised.named and not (raised.index in known or raised.harmless or re.search(_WRAPPERS, text)):
            yield LogFinding(
                cause=CAUSES[_guessed(raised, log) or _guessed(raised.earlier, log) or "exception"],
                confidence=Confidence.WEAK if raised.superseded else Confidence.LIKELY,
                index=raised.index,
                last=raised.index,
                raised=raised,
                outlived=_outlived(raised.index, raised, log),
            )


def _guessed(raised: ParsedException | None, log: Log) -> str | None:
    if raised is None:
        return None
    frames = [(frame.file, frame.function) for frame in raised.frames]
    return guess(log.message_of(raised), frames, log.source_of(raised))


def _outlived(index: int, raised: ParsedException | None, log: Log) -> bool:
    """Return whether training went on after this line. Later output in a notebook is another cell's."""
    return not (raised and raised.in_notebook) and log.goes_on_after(index)


def _coped_with(finding: LogFinding, log: Log) -> bool:
    finished = log.finishes_after(finding.index)
    if not finding.outlived:
        # A shell script may say "training finished" after a crash too, so that alone excuses only a slight sign.
        is_aside = finding.confidence is Confidence.WEAK and not (finding.raised or finding.cause.secondary)
        return finished and (finding.warning or is_aside) and finding.cause.name != "non-finite"
    if finished or finding.warning or finding.confidence is not Confidence.SURE:
        return True
    return any(re.search(_COPED, line.text) for line in log.around(finding.index, 1, 3))
