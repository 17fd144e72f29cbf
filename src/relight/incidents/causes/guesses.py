"""Guessing the cause of an exception that has no known wording, from its type, its words and where it was raised.

Three steps try in turn: the narrow `RULES`, a count of each cause's terms (`topics`), and the `BROAD_RULES`.
"""

import re
from collections.abc import Sequence

from relight.incidents.causes.rules import BROAD_RULES, RULES, first_to_fit
from relight.incidents.causes.topics import likeliest_topic

_MAX_CHARACTERS = 600
_PLACE_FRAMES = 2
# Python words these itself, around a name from the code, which may be any word.
_ONLY_NAMES = r"(?:Attribute|ZeroDivision|Import)Error|KeyError: \S+$|TypeError: .*unexpected keyword"
_AROUND_ERROR = r"^\W*(?:E )?|[ `*”]+$| \[repeated \d+x across cluster\].*"  # of Markdown, pytest and Ray


def guess(error: str, frames: Sequence[tuple[str, str]] = (), source: str = "") -> str | None:
    """Return the probable cause of "TypeName: message". `frames` are the files and functions above it."""
    error = re.sub(_AROUND_ERROR, "", " ".join(error[:_MAX_CHARACTERS].split()))
    error = re.sub(r"^(\w+Error)\([\"']", r"\1: ", error.replace("what():", "RuntimeError:", 1))  # a repr, or C++
    source = source[:_MAX_CHARACTERS]
    if error.rstrip(":") == "AssertionError" and source.startswith("assert"):
        error = f"AssertionError: {source}"  # a bare assert says only what it checked
    joined = re.sub(r"^[\w.]+", lambda name: name[0].replace(".", ""), error)  # the type's module joins its name
    places = [f"{file} in {function}" for file, function in frames]
    if rule := first_to_fit(RULES, joined, places, source):
        return rule.cause
    if not re.match(_ONLY_NAMES, error) and (topic := likeliest_topic(error, places[-_PLACE_FRAMES:])):
        return topic
    return rule.cause if (rule := first_to_fit(BROAD_RULES, joined, places, source)) else None
