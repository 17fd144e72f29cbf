"""Explaining a log: its root cause, the lines that show it, and what to do next."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import IO, Any

from relight.diagnose.logs.collectives import CollectiveWait, disagreeing_waits
from relight.diagnose.logs.findings import LogFinding, findings_in
from relight.diagnose.logs.gpu_memory import read_figures
from relight.diagnose.logs.log import Log
from relight.diagnose.logs.metrics import Trend, lasting_trend
from relight.diagnose.logs.prefilter import prefilter
from relight.diagnose.logs.printed_errors import PrintedError, printed_errors
from relight.diagnose.logs.root_cause import rank_at_fault, root_of
from relight.diagnose.logs.source import in_blocks, read_text
from relight.diagnose.logs.tracebacks import Frame
from relight.incidents.causes.catalogue import CAUSES
from relight.incidents.causes.guesses import guess
from relight.incidents.causes.schema import Confidence

_QUOTED_CHARACTERS = 300
_QUOTED_BEFORE = 120
_MAX_QUOTED_FINDINGS = 3
_GUESSED = "relight does not know this message: it guesses from the error's type, its words and where it was raised."
_LATE_ERRORS = "The GPU reports errors late: unless CUDA_LAUNCH_BLOCKING=1 was set, an earlier line may be at fault."


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """What a log shows.

    With no cause and no evidence nothing was recognised. With evidence alone, something failed, and the log does not
    show why.
    """

    cause: str | None = None
    certain: bool = False
    evidence: list[str] = field(default_factory=list)  # lines of the log, without colours; long ones are cut
    advice: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # sentences on what the evidence means, and on what followed
    frame: Frame | None = None  # the innermost one of the user's own code
    rank: int | None = None  # the rank at fault
    line: int | None = None  # where in the log the evidence begins

    def to_json(self) -> dict[str, Any]:
        # A log cannot show that an unknown error is what ended the run; its evidence tells it from a healthy log.
        cause = None if self.cause == "exception" else self.cause
        return {"cause": cause, "certain": self.certain, "evidence": self.evidence, "advice": self.advice}


def explain_text(text: str) -> Explanation:
    """Explain any text, such as the last output of a dead trainer."""
    return _explain(in_blocks(text))


def explain_stream(stream: IO[bytes]) -> Explanation:
    """Explain a log of any size, or a notebook. Raises `UnreadableLog` for anything else."""
    blocks, is_notebook = read_text(stream)
    explanation = _explain(blocks)
    return replace(explanation, line=None) if is_notebook else explanation


def _explain(blocks: Iterable[str]) -> Explanation:
    log = Log(prefilter(blocks))
    findings = findings_in(log)
    if not findings:
        return _without_cause(log)
    root = root_of(findings, log)
    if root.cause.name == "collective-timeout" and (waits := disagreeing_waits(log)):
        return _of_collective_mismatch(waits, log)
    is_bare_signal = root.cause.name == "killed" and root.confidence is Confidence.WEAK
    if is_bare_signal and (guessed := _of_printed_error(printed_errors(log), log)):
        return guessed
    return _of_root(root, findings, log)


def _of_collective_mismatch(waits: Sequence[CollectiveWait], log: Log) -> Explanation:
    calls = "; ".join(f"rank {wait.rank} in {wait.call}" for wait in waits)
    return Explanation(
        cause="collective-mismatch",
        evidence=[_quoted(log.lines[wait.line_index].text) for wait in waits[:_MAX_QUOTED_FINDINGS]],
        notes=[f"The ranks timed out in different calls, each its collective number {waits[0].sequence}: {calls}."],
        advice=list(CAUSES["collective-mismatch"].advice),
        line=log.lines[waits[0].line_index].number,
    )


def _of_root(root: LogFinding, findings: Sequence[LogFinding], log: Log) -> Explanation:
    frame = _user_frame(root, findings, log)
    message = "".join(line.body for line in log.around(root.index, 0, 20))
    notes, first_steps = read_figures(message) if root.cause.name == "gpu-out-of-memory" else ([], [])
    if root.pattern and root.pattern.note:
        notes.append(root.pattern.note)
    elif not root.pattern and root.cause.name != "exception":
        notes.append(_GUESSED)
    matched = (finding.pattern for finding in findings if finding.cause is root.cause and finding.pattern)
    if frame and root.cause.asynchronous and _came_from_gpu(root, log):
        notes.append(_LATE_ERRORS)
    if root.outlived:
        notes.append("Training goes on later in the log, so the run may have survived this or been restarted.")
    if root.warning:
        notes.append("The log has this as a warning.")
    return Explanation(
        cause=root.cause.name,
        certain=_is_certain(root, findings),
        evidence=_evidence(root, findings, log),
        advice=[*first_steps, *root.cause.advice_for(matched)],
        notes=notes + _other_failures(root, findings),
        frame=frame,
        rank=rank_at_fault(root, log),
        line=log.lines[root.index].number,
    )


def _is_certain(root: LogFinding, findings: Sequence[LogFinding]) -> bool:
    """Return whether the root is more than a guess. A warning is, only if an error bears it out."""
    errors = (finding.cause for finding in findings if not finding.warning)
    borne_out = any(cause is root.cause or root.cause.name in cause.follows for cause in errors)
    return root.confidence is Confidence.SURE and not root.outlived and borne_out


def _of_trend(trend: Trend, log: Log) -> Explanation:
    first, last = (log.lines[trend.readings[end].line_index] for end in (0, -1))
    return Explanation(
        cause=trend.cause,
        evidence=[_quoted(first.text), _quoted(last.text)],
        notes=[trend.note],
        advice=list(CAUSES[trend.cause].advice),
        line=first.number,
    )


def _came_from_gpu(root: LogFinding, log: Log) -> bool:
    return re.search(r"(?i)cuda|hip|block: \[|\.cu:", log.lines[root.index].text) is not None or root.raised is None


def _evidence(root: LogFinding, findings: Sequence[LogFinding], log: Log) -> list[str]:
    """Return the root cause's lines, and then the lines that show the same cause in other words."""
    chosen = {root.pattern: root}
    for finding in findings if root.pattern else ():
        if finding.cause is root.cause and finding.confidence is root.confidence and not finding.outlived:
            chosen.setdefault(finding.pattern, finding)
    quotes: dict[int, str] = {}
    for finding in list(chosen.values())[:_MAX_QUOTED_FINDINGS]:
        bare_name = finding.pattern is None and log.lines[finding.index].text.endswith(":")
        for index in range(finding.index, min(finding.last + 1 + bare_name, len(log.lines))):
            quotes.setdefault(index, _quoted(log.lines[index].text, finding.column if index == finding.index else 0))
    return list(quotes.values())


def _quoted(text: str, column: int = 0) -> str:
    """Return the part of a long line that holds `column`, cut between words."""
    start = 0
    if len(text) > _QUOTED_CHARACTERS and column > _QUOTED_CHARACTERS - _QUOTED_BEFORE:
        start = text.find(" ", column - _QUOTED_BEFORE, column) + 1 or column
    part = text[start : start + _QUOTED_CHARACTERS]
    if len(text) > start + len(part):
        part = part[: max(part.rfind(". ") + 1, 0)] if ". " in part[-_QUOTED_BEFORE // 2 :] else part.rsplit(" ", 1)[0]
    return part.strip()


def _user_frame(root: LogFinding, findings: Sequence[LogFinding], log: Log) -> Frame | None:
    if root.raised or not root.cause.asynchronous:
        return root.raised.user_frame if root.raised else None
    # A kernel prints its assert by itself; the traceback is that of the error which follows.
    rank = log.lines[root.index].rank
    exceptions = (finding.raised for finding in findings if rank in (None, log.lines[finding.index].rank))
    return next((raised.user_frame for raised in exceptions if raised and raised.frames), None)


def _other_failures(root: LogFinding, findings: Sequence[LogFinding]) -> list[str]:
    """Return sentences on what else failed, leaving out the messages that also show the root cause."""
    own = {finding.message for finding in findings if finding.cause is root.cause and finding.pattern} | {root.message}
    following: dict[str, None] = {}
    unrelated: dict[str, None] = {}
    for finding in findings:
        cause = finding.cause
        if finding.message in own or cause is root.cause or (cause.secondary and finding.confidence is Confidence.WEAK):
            continue
        if root.cause.name in cause.follows or (cause.secondary and not finding.outlived):
            following[cause.title] = None
        elif cause.name == "exception" and finding.index > root.index:
            following["later exceptions"] = None
        elif finding.confidence is Confidence.SURE:
            unrelated[cause.title] = None
    listed = {"Likely consequences in the log": following, "Also in the log": unrelated}
    return [f"{heading}: {'; '.join(titles)}." for heading, titles in listed.items() if titles]


def _of_printed_error(errors: Sequence[PrintedError], log: Log) -> Explanation | None:
    """Guess the cause of the first error that a program printed by itself, and that a rule fits."""
    for index, message in errors:
        if name := guess(f"Error: {message}"):
            line, advice = log.lines[index], list(CAUSES[name].advice)
            return Explanation(
                cause=name, evidence=[_quoted(line.text)], advice=advice, notes=[_GUESSED], line=line.number
            )
    return None


def _without_cause(log: Log) -> Explanation:
    """Explain a log with no finding: a program may have printed an error, a traceback break off, or figures be bad."""
    if not log.lines:
        return Explanation(notes=["The log is empty."])
    errors = printed_errors(log)
    broken_off = [raised.index for raised in log.raised if not raised.named and not raised.harmless]
    signs = [error.line_index for error in errors] + [index for index in broken_off if not log.goes_on_after(index)]
    if not signs and (trend := lasting_trend(log)):
        return _of_trend(trend, log)
    if not signs:
        survived = any(raised.named for raised in log.raised)
        return Explanation(notes=["The log shows an exception, but the run went on."] if survived else [])
    return _of_printed_error(errors, log) or Explanation(
        evidence=[_quoted(log.lines[index].text) for index in signs[:_MAX_QUOTED_FINDINGS]],
        advice=[
            "If these lines do not say what failed, explain the whole output, standard error included.",
            "Under torchrun, --tee 3 marks each line with its rank, and --log-dir keeps each rank's output.",
        ],
        line=log.lines[signs[0]].number,
    )
