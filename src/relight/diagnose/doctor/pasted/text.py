"""Turning the bytes of a pasted report into plain text."""

import html
import re
import unicodedata

from relight.diagnose.doctor.facts import UnreadableInput
from relight.diagnose.text import decode, is_binary
from relight.util.ansi import ANSI_ESCAPE

MAX_REPORT_BYTES = 2 * 2**20
_CHECKED_CHARACTERS = 4096

_CLEANINGS = (
    (rf"{ANSI_ESCAPE}|[\u200b-\u200f\ufeff\0]", ""),  # colours, and characters of no width
    (r"\r\n?|<br ?/?>", "\n"),
    (r"</?(?:p|pre|code|div|span|details|summary|b|strong|li|tr|td)\b[^<>\n]{0,200}>", " "),
    (r"\\([_|*\[\]+.()=-])", r"\1"),  # markdown's escapes
    (r"\*\*|`", ""),
    (r"[\u2018\u2019]", "'"),
    (r"[\u201c\u201d]", '"'),
    (r"[\u2010-\u2015]", "-"),
    (r"[\u2502\u2503]", "|"),
    (r"(?:[^\S\n]|\ufffd)+", " "),  # A byte that could not be read is most often a legacy no-break space.
    (r"\n[ >]*", "\n"),  # indents, and the quoting of a reply
    (r"\n{2,}", "\n"),
)


def decoded(data: bytes, name: str) -> str:
    """Return the text of the report called `name`. Raises UnreadableInput if it is too long or is not text."""
    if len(data) > MAX_REPORT_BYTES:
        raise UnreadableInput(
            f"cannot read {name}: it is over {MAX_REPORT_BYTES >> 20} MiB, too long for a report. "
            "For a training log, use `relight explain`."
        )
    text = "".join(decode(data))
    if is_binary(text[:_CHECKED_CHARACTERS]):
        raise UnreadableInput(f"cannot read {name}: it is not text. Paste the report as text, not as a screenshot.")
    return text


def cleaned(text: str) -> str:
    """Return the text without what terminals, markdown and web pages add. Runs of spaces become one."""
    if text.count("\\n") > text.count("\n") and re.search(r"\\n[A-Z|+\[]", text):  # copied out of JSON or a repr
        text = re.sub(r"(?<!\\)(?:\\r)?\\n", "\n", text).replace("\\\\", "\\")
    text = unicodedata.normalize("NFKC", re.sub(r"&#?\w{2,8};", lambda entity: html.unescape(entity[0]), text))
    for pattern, replacement in _CLEANINGS:
        text = re.sub(pattern, replacement, text)
    return text


def loosely(phrase: str) -> str:
    """Return a pattern for `phrase`, however a terminal has wrapped it."""
    return r"\s{0,2}".join(map(re.escape, phrase.replace(" ", "")))
