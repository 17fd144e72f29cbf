"""Reducing a log of any length, in one pass and bounded memory, to the excerpts that are worth parsing."""

import itertools
import re
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from relight.diagnose.logs.lines import Excerpt, without_colour
from relight.diagnose.logs.source import ending_with_lines
from relight.incidents.causes.catalogue import all_phrases
from relight.incidents.causes.phrases import Phrase, normalize, phrases_of

_BLOCKS_AT_EACH_END = 16
_MAX_SIGNS = 14  # of the earliest kinds, and as many of the latest
_OVERLAP = 400  # letters; a phrase may straddle two blocks
_ANCHOR_LETTERS = 20  # The automaton's memory grows with each one.
_JSON_ESCAPE = r"\\u001b\[[\d;]*m|\\u00[0-9a-f]{2}"  # Docker writes <, > and & like this


class _Block(NamedTuple):
    position: int
    first_line: int
    text: str


def prefilter(texts: Iterable[str]) -> list[Excerpt]:
    """Return both ends of the log, and what surrounds the first and the last sign of each cause in between."""
    blocks = _numbered(texts)
    head = list(itertools.islice(blocks, _BLOCKS_AT_EACH_END))
    if len(head) < _BLOCKS_AT_EACH_END:
        return _joined(head)
    scanner = _SignScanner()
    tail = deque(head, maxlen=_BLOCKS_AT_EACH_END)
    first: dict[Hashable, tuple[_Block, ...]] = {}
    last: dict[Hashable, tuple[_Block, ...]] = {}
    for block in blocks:
        before, middle = tail[-2], tail[-1]
        for sign in scanner.found_in(middle.text):
            last.pop(sign, None)
            last[sign] = (before, middle, block)
            if len(first) < _MAX_SIGNS:
                first.setdefault(sign, last[sign])
            if len(last) > _MAX_SIGNS:
                del last[next(iter(last))]
        tail.append(block)
    return _joined(itertools.chain(head, tail, *first.values(), *last.values()))


class _SignScanner:
    """Looks for every phrase of the catalogue at once. False hits are sorted out when the excerpts are parsed."""

    def __init__(self) -> None:
        from ahocorasick_rs import BytesAhoCorasick, Implementation  # only a long log pays for loading it

        self._rows: list[tuple[Hashable, str, Phrase]] = [
            *(((cause.name, pattern.confidence), pattern.line, phrase) for cause, pattern, phrase in all_phrases()),
            *(("traceback", "", phrase) for phrase in phrases_of("most recent call last")),
        ]
        anchors = [phrase.anchor[:_ANCHOR_LETTERS] for _, _, phrase in self._rows]
        self._automaton = BytesAhoCorasick(anchors, implementation=Implementation.DFA)
        self._carried = b""

    def found_in(self, text: str) -> set[Hashable]:
        text = without_colour(text) if "\x1b" in text else text
        text = re.sub(_JSON_ESCAPE, "", text) if "\\u00" in text else text
        normalized = self._carried + normalize(text)
        self._carried = normalized[-_OVERLAP:]
        found: set[Hashable] = set()
        for index in {hit[0] for hit in self._automaton.find_matches_as_indexes(normalized, overlapping=True)}:
            sign, line, phrase = self._rows[index]
            if sign not in found and phrase.is_in(normalized) and re.search(line, text, re.MULTILINE):
                found.add(sign)
        return found


def _numbered(texts: Iterable[str]) -> Iterator[_Block]:
    line = 1
    for index, text in enumerate(ending_with_lines(texts)):
        yield _Block(index, line, text)
        line += text.count("\n")


def _joined(blocks: Iterable[_Block]) -> list[Excerpt]:
    """Join neighbouring blocks into excerpts."""
    neighbours = itertools.groupby(enumerate(sorted(set(blocks))), key=lambda pair: pair[1].position - pair[0])
    runs = [[block for _, block in run] for _, run in neighbours]
    return [Excerpt(run[0].first_line, "".join(block.text for block in run)) for run in runs]
