"""The error of a command that cannot do what it was asked."""

import sys
from typing import IO, Any

import click

from relight.util.console import highlighted


class CliError(click.ClickException):
    """The command cannot do what it was asked. One line on standard error, and exit code 2."""

    exit_code = 2

    def show(self, file: IO[Any] | None = None) -> None:
        click.echo(highlighted(f"relight: {self.message}", sys.stderr), err=True)
