"""`relight explain`."""

import json
import os
import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import IO

import click

from relight.cli.errors import CliError
from relight.cli.output import show
from relight.diagnose.logs.explain import Explanation, explain_stream
from relight.diagnose.logs.source import UnreadableLog
from relight.report.explanation import explanation_text
from relight.util.errors import reason
from relight.util.format import printable
from relight.util.progress import polled_progress


@click.command()
@click.argument("file", metavar="[FILE | -]", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of text.")
def explain(file: str | None, as_json: bool) -> None:
    """Find the root cause in a log, and say what to do next.

    FILE is the output of a training run, or a notebook with its outputs. Without it, or with -, standard input is read.

    \b
    Examples:
      relight explain slurm-1234.out
      kubectl logs trainer-0 | relight explain --json
    """
    if file is None and (sys.stdin is None or sys.stdin.isatty()):
        raise CliError("name a log file, pipe a log in, or use `relight explain -` and paste one")
    explanation = _read("-" if file is None else file)
    show(json.dumps(explanation.to_json()) if as_json else explanation_text(explanation))


def _read(file: str) -> Explanation:
    name = "standard input" if file == "-" else file
    if file == "-" and sys.stdin is None:
        raise CliError("standard input is closed: name a log file")
    try:
        if file and Path(file).is_dir():
            raise CliError(f"{file} is a folder: name a log file, or for a run folder use `relight report`")
        with click.open_file(file, "rb") as stream, _progress_through(file, stream):
            return explain_stream(stream)
    except UnreadableLog as error:
        raise CliError(f"{name} {error}") from error
    except OSError as error:
        raise CliError(f"cannot read {name}: {reason(error)}") from error


def _progress_through(file: str, stream: IO[bytes]) -> AbstractContextManager[None]:
    if file == "-" or not (size := os.path.getsize(file)):  # A pipe has no size.
        return nullcontext()
    return polled_progress(f"reading {printable(file)}", lambda: os.lseek(stream.fileno(), 0, os.SEEK_CUR) / size)
