"""The errors whose messages are meant for the user, and helpers for reading exceptions."""

from collections.abc import Iterator
from contextlib import contextmanager


class RecordError(RuntimeError):
    """A run folder or checkpoint cannot be used. The message names the cause and is meant for the user."""


class CommandError(Exception):
    """A job or a transfer cannot do what was asked. The message names the cause and is meant for the user."""


@contextmanager
def explain_os_error(what: str, hint: str | None = None) -> Iterator[None]:
    """Turn an OSError into a CommandError that reads "what: cause. hint"."""
    try:
        yield
    except OSError as error:
        raise CommandError(f"{what}: {reason(error)}. {hint}" if hint else f"{what}: {reason(error)}") from error


def reason(error: BaseException) -> str:
    """Return the cause of an error in a few words, such as "No space left on device"."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    first_line = str(error).strip().partition("\n")[0]
    return first_line or type(error).__name__


def chain_of(error: BaseException) -> Iterator[BaseException]:
    """Yield the error, what it was raised from or while handling, and so on."""
    seen = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        yield link
        link = link.__cause__ or link.__context__
