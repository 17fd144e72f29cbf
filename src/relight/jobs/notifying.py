"""Handing the URLs of `--notify` to a job. They are secrets, and so travel in its environment and in no file."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from relight.util.secrets import NOTIFY_VARIABLE


@contextmanager
def passing_on(urls: Sequence[str]) -> Iterator[None]:
    """Put the URLs into this process's environment while a back end takes the job."""
    before = os.environ.get(NOTIFY_VARIABLE)
    if urls:
        os.environ[NOTIFY_VARIABLE] = " ".join(url.replace(" ", "%20") for url in urls)
    try:
        yield
    finally:
        os.environ.pop(NOTIFY_VARIABLE, None)
        os.environ.update({} if before is None else {NOTIFY_VARIABLE: before})


def job_notifies() -> bool:
    """Return whether the job that is being submitted has URLs, so that its image needs Apprise too."""
    return bool(os.environ.get(NOTIFY_VARIABLE))
