"""The terminal view of what a log shows."""

from relight.diagnose.logs.explain import Explanation
from relight.diagnose.logs.tracebacks import Frame
from relight.incidents.causes.catalogue import CAUSES
from relight.report.text import advice_text


def explanation_text(explanation: Explanation) -> str:
    lines = [f"relight: {_headline(explanation)}", *(f"> {quote}" for quote in explanation.evidence)]
    if explanation.frame:
        lines.append(_frame_text(explanation.frame))
    what_happened = "\n  ".join([*lines, *explanation.notes])
    return "\n\n".join(filter(None, [what_happened, advice_text(explanation.advice)]))


def _headline(explanation: Explanation) -> str:
    if not explanation.evidence:
        return "no failure found"
    if explanation.cause is None:
        what = "something failed, and the cause is unknown"
    elif explanation.cause == "exception":
        what = "unknown error"
    else:
        what = ("" if explanation.certain else "probably ") + CAUSES[explanation.cause].title
    rank = "" if explanation.rank is None else f" on rank {explanation.rank}"
    return what + rank + ("" if explanation.line is None else f" (line {explanation.line} of the log)")


def _frame_text(frame: Frame) -> str:
    place = frame.file if frame.line is None else f"{frame.file}:{frame.line}"
    return f"{place}   {frame.source or ''}".rstrip()
