"""The error of a command that cannot do what it was asked."""

from typing import IO, Any

import click


class CliError(click.ClickException):
    """The command cannot do what it was asked. One line on standard error, and exit code 2."""

    exit_code = 2

    def show(self, file: IO[Any] | None = None) -> None:
        click.echo(f"relight: {self.message}", err=True)
