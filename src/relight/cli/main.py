"""The `relight` command."""

import importlib

import click

# Each is imported only when it is called, so that no command pays for another's dependencies.
_COMMANDS = (
    "run",
    "resume",
    "report",
    "runs",
    "clean",
    "replay",
    "explain",
    "doctor",
    "job",
    "top",
    "stage",
    "bundle",
    "demo",
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(importlib.import_module(f"relight.cli.{cmd_name}"), cmd_name)
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="relight", prog_name="relight")
def main() -> None:
    """Keep a PyTorch training run from being lost, and say exactly why it failed.

    \b
    Example:
      relight run train.py --epochs 3
      relight report
      relight resume
    """
