"""A command's result, on standard output."""

import sys

import click

from relight.util.console import highlighted


def show(text: str, *, nl: bool = True) -> None:
    """Print a result. Characters that the terminal lacks are escaped, since a log or a file's name may hold any."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    click.echo(highlighted(text.encode(encoding, errors="backslashreplace").decode(encoding), sys.stdout), nl=nl)
