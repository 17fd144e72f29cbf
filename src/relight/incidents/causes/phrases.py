"""Matching a message however it was wrapped, quoted or capitalised: only ASCII letters and digits count."""

import itertools
import re
import string
from collections.abc import Iterator
from dataclasses import dataclass

_LOWER_CASE = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
_IGNORED = bytes(code for code in range(128) if not chr(code).isalnum())
_WILDCARDS = {"#": rb"\d{1,40}", "*": rb".{0,30}?", "...": rb".{0,200}?"}


def normalize(text: str) -> bytes:
    """Return the ASCII letters and digits of a text, in lower case."""
    return text.encode("ascii", "ignore").translate(_LOWER_CASE, _IGNORED)


@dataclass(frozen=True)
class Phrase:
    """One message, as a regular expression over normalized text."""

    anchor: bytes  # the longest literal part, which is much cheaper to look for than the pattern
    pattern: bytes

    def matches(self, normalized: bytes) -> Iterator[re.Match[bytes]]:
        return re.finditer(self.pattern, normalized) if self.anchor in normalized else iter(())

    def is_in(self, normalized: bytes) -> bool:
        return any(self.matches(normalized))


def _expand_choices(template: str) -> list[str]:
    """Return a text for each combination of a template's `{either|or}` choices."""
    parts = re.split(r"\{(.*?)\}", template)
    choices = [part.split("|") if index % 2 else [part] for index, part in enumerate(parts)]
    return ["".join(choice) for choice in itertools.product(*choices)]


def phrases_of(template: str) -> list[Phrase]:
    """Return the phrases that a template stands for.

    In a template `{a|b}` is a choice, `#` a number, `*` a word or two, and `...` up to a line or two.
    """
    phrases = []
    for text in _expand_choices(template):
        parts = re.split(r"(#|\*|\.\.\.)", text)
        pattern = b"".join(_WILDCARDS.get(part) or normalize(part) for part in parts)
        phrases.append(Phrase(anchor=max(map(normalize, parts[::2]), key=len), pattern=pattern))
    return phrases
