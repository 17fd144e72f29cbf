"""Turning the bytes of a log or a report into text."""

import codecs
import itertools
import json
import re
from collections.abc import Iterable, Iterator

_NOT_IN_TEXT = "[\0-\x06\x0e-\x1a\x1c-\x1f\ue000-\uf8ff]"  # control characters, and those for private use
_MAX_CONTROL_SHARE = 0.05
_MAX_UNREADABLE_SHARE = 0.9


def decode(head: bytes, rest: Iterable[bytes] = ()) -> Iterator[str]:
    """Yield the text of `head` and of each later block. A byte that fits no character becomes U+FFFD."""
    head = re.sub(rb"^\0{16,}(?=[^\0])", b"", head)  # A file that was rotated while open starts with zeros.
    return codecs.iterdecode(itertools.chain([head], rest), json.detect_encoding(head), errors="replace")


def is_binary(text: str) -> bool:
    """Return whether decoded text has too many control or unreadable characters to be a log or a report."""
    # A crash, or two writers on NFS, leaves long runs of zeros in a real log; appended UTF-16 leaves single ones.
    solid = re.sub("\0{16,}|(?<!\0)\0(?!\0)", "", text)
    has_controls = len(re.findall(_NOT_IN_TEXT, solid)) > _MAX_CONTROL_SHARE * len(solid)
    return bool(text) and (has_controls or solid.count("\ufffd") >= _MAX_UNREADABLE_SHARE * len(solid))
