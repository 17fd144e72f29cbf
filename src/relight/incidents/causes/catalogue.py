"""The catalogue of causes: each one's name, its title, the patterns that show it, and what to do next."""

from collections.abc import Iterator

from relight.incidents.causes import installation, ranks, resources, tensors, termination, values
from relight.incidents.causes.phrases import Phrase, normalize
from relight.incidents.causes.schema import Cause, Confidence, Pattern

# Where one message matches two causes, the earlier row wins.
_CATALOGUE = (*values.ROWS, *resources.ROWS, *installation.ROWS, *tensors.ROWS, *ranks.ROWS, *termination.ROWS)

CAUSES = {cause.name: cause for cause in _CATALOGUE}


def cause_named(name: str) -> Cause:
    """Return a cause's row. A name that a later release has added gets an empty one."""
    return CAUSES.get(name) or Cause(name=name, title=name)


def all_phrases() -> Iterator[tuple[Cause, Pattern, Phrase]]:
    for cause in CAUSES.values():
        for pattern in cause.patterns:
            for phrase in pattern.phrases:
                yield cause, pattern, phrase


def cause_of_error(text: str) -> Cause:
    """Return the cause that one error, given as "TypeName: message", shows for certain."""
    normalized = normalize(text)
    for cause, pattern, phrase in all_phrases():
        matches = phrase.matches(normalized)
        if pattern.confidence is Confidence.SURE and any(pattern.fits(match, text) for match in matches):
            return cause
    return CAUSES["exception"]
