"""The catalogue of causes: each one's name, its title, the patterns that show it, and what to do next."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from relight.incidents.causes import (
    autograd,
    checkpoints,
    compilers,
    configuration,
    data,
    devices,
    files,
    installation,
    learning,
    ranks,
    resources,
    sharding,
    tensors,
    termination,
    values,
    versions,
)
from relight.incidents.causes.guesses import guess
from relight.incidents.causes.phrases import Phrase, normalize
from relight.incidents.causes.schema import Cause, Confidence, Pattern

# Where one message matches two causes, the earlier row wins.
_SUBJECTS = (
    values,
    devices,
    resources,
    compilers,
    data,
    sharding,
    checkpoints,
    autograd,
    installation,
    versions,
    files,
    tensors,
    configuration,
    ranks,
    learning,
    termination,
)

CAUSES = {cause.name: cause for subject in _SUBJECTS for cause in subject.ROWS}
# Outside a forward or backward pass, the latest batch has nothing to do with these.
UNRELATED_TO_A_BATCH = {
    "exception",
    *(cause.name for subject in (checkpoints, installation, versions, configuration) for cause in subject.ROWS),
}


def cause_named(name: str) -> Cause:
    """Return a cause's row. A name that a later release has added gets an empty one."""
    return CAUSES.get(name) or Cause(name=name, title=name)


def all_phrases() -> Iterator[tuple[Cause, Pattern, Phrase]]:
    for cause in CAUSES.values():
        for pattern in cause.patterns:
            for phrase in pattern.phrases:
                yield cause, pattern, phrase


class Recognition(NamedTuple):
    """What one error shows."""

    cause: Cause
    certain: bool
    advice: list[str]


def recognize(text: str, frames: Sequence[tuple[str, str]] = (), source: str = "") -> Recognition | None:
    """Return what an error, given as "TypeName: message", shows.

    `frames` are the files and functions above it, and `source` is the line that has raised it.
    """
    above = normalize("".join(f"{file} in {function}" for file, function in frames))
    normalized, paths = above + normalize(text), [file for file, _ in frames]
    found = [
        (cause, pattern)
        for cause, pattern, phrase in all_phrases()
        if pattern.confidence is not Confidence.WEAK
        and any(
            match.start() >= len(above) and pattern.fits(match, text, paths) for match in phrase.matches(normalized)
        )
    ]
    sure = [cause for cause, pattern in found if pattern.confidence is Confidence.SURE]
    causes = sure or [cause for cause, _ in found]
    root = next((cause for cause in causes if not any(other.name in cause.follows for other in causes)), None)
    if root is None:
        name = guess(text, frames, source)
        return Recognition(CAUSES[name], False, list(CAUSES[name].advice)) if name else None
    return Recognition(root, bool(sure), root.advice_for(pattern for cause, pattern in found if cause is root))


def cause_of_error(text: str) -> Cause:
    """Return the cause that one error, given as "TypeName: message", shows for certain."""
    found = recognize(text)
    return found.cause if found and found.certain else CAUSES["exception"]
