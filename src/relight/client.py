"""`relight.submit` and `relight.Job`: the `relight job` commands for Python programs and notebooks."""

import difflib
import html
import math
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import click

from relight.cli import job_submit
from relight.cli.defaults import long_options
from relight.jobs.client import JobClient, find_client
from relight.jobs.submit import dry_run
from relight.util.errors import CommandError, RecordError

_MIN_POLL_S = 0.5


class Job:
    """A job on this machine, on Slurm or on Kubernetes, named by its id or its run folder.

    What the commands refuse with a message raises RuntimeError with that message.
    """

    def __init__(self, job_id: str | int | os.PathLike[str]) -> None:
        with _as_builtin_errors():
            self._client = find_client(os.fspath(job_id) if isinstance(job_id, os.PathLike) else str(job_id))

    @property
    def id(self) -> str:
        return self._client.id

    def status(self) -> dict[str, Any]:
        """Return what `relight job status JOB --json` prints."""
        with _as_builtin_errors():
            return self._client.status_json()

    def logs(self, rank: int | None = None) -> str:
        """Return the output so far, of one rank or of all."""
        with _as_builtin_errors():
            return b"".join(self._client.logs(rank, follow=False)).decode(errors="replace")

    def wait(self, timeout_s: float | None = None) -> dict[str, Any]:
        """Wait until the job has ended, and return its status. After `timeout_s` that is "queued" or "running"."""
        deadline = time.monotonic() + (math.inf if timeout_s is None else timeout_s)
        while (status := self.status())["status"] in ("queued", "running") and time.monotonic() < deadline:
            time.sleep(max(0, min(max(self._client.poll_interval_s, _MIN_POLL_S), deadline - time.monotonic())))
        return status

    def cancel(self) -> None:
        """Have the job save and end, and wait for that. A job that has ended is left as it is."""
        with _as_builtin_errors():
            self._client.cancel(lambda _: None, force=False)

    def __repr__(self) -> str:
        return f"relight.Job({self.id!r})"

    def _repr_pretty_(self, printer: Any, _is_cycle: bool) -> None:
        printer.text(self._text())

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self._text())}</pre>"

    def _text(self) -> str:
        try:
            return self._client.status_text()
        except (CommandError, RecordError) as error:
            return f"job {self.id}: {error}"


def submit(*command: object, **options: Any) -> Any:
    """Submit a job as `relight job submit` does, and return its `Job`. With `dry_run=True`, return the script.

    The keywords are that command's options, with _ for -. One that may be repeated takes a list, and `label` a dict.
    Raises TypeError for an unknown keyword, ValueError for a wrong value, and RuntimeError if the job is refused.
    """
    if not command:
        raise TypeError("relight.submit() needs a script or a command, as in relight.submit('train.py')")
    words = [word for name, value in options.items() for word in _option_words(name, value)]
    program = list(map(_word, command))
    with _as_builtin_errors():
        words += program if program[0] == "-m" else ["--", *program]
        context = job_submit.submit.make_context("relight job submit", words)
        # No word switches off a flag that pyproject.toml has set.
        context.params |= {str(_option(name).name): False for name, value in options.items() if value is False}
        if context.params["dry_run"]:
            return dry_run(job_submit.options_of(context))
        job = Job.__new__(Job)  # Its id might not be found: the user's state folder may be read-only.
        job._client = JobClient.submit(job_submit.options_of(context))
        return job


def _option(keyword: str) -> click.Option:
    options = {name.replace("-", "_"): option for name, option in long_options(job_submit.submit).items()}
    if keyword not in options:
        like = "".join(f". Is it {name!r}?" for name in difflib.get_close_matches(keyword, options, 1))
        raise TypeError(f"relight.submit() has no keyword {keyword!r}{like}")
    return options[keyword]


def _option_words(keyword: str, value: Any) -> list[str]:
    option = _option(keyword)
    if value is None:
        return []
    if option.is_flag != isinstance(value, bool):
        raise ValueError(f"{keyword} takes {'' if option.is_flag else 'a value, not '}True or False")
    if option.is_flag:
        return option.opts[:1] if value else option.secondary_opts
    if isinstance(value, Mapping):
        value = [f"{key}={each}" for key, each in value.items()]
    if isinstance(value, list | tuple) and not option.multiple:
        raise ValueError(f"{keyword} takes one value, not several")
    return [f"{option.opts[0]}={_word(each)}" for each in (value if isinstance(value, list | tuple) else [value])]


def _word(value: object) -> str:
    if not isinstance(value, str | bytes | os.PathLike | int | float):
        raise TypeError(f"relight.submit() takes words, paths and numbers, each on its own, not {type(value).__name__}")
    if "\0" in (word := str(value) if isinstance(value, int | float) else os.fsdecode(value)):
        raise ValueError("a command cannot hold a null character")
    return word


@contextmanager
def _as_builtin_errors() -> Iterator[None]:
    try:
        yield
    except click.UsageError as error:
        raise ValueError(error.format_message()) from None
    except (click.ClickException, CommandError, RecordError) as error:
        raise RuntimeError(str(error)) from None
