"""`relight bundle`."""

import os
import re
import sys
from pathlib import Path

import click

from relight.cli.errors import CliError
from relight.record.folder import RunFolder, runs_at
from relight.util.errors import CommandError, RecordError


@click.command()
@click.argument("folder", metavar="[DIR]", required=False, type=click.Path(path_type=Path, readable=False))
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    type=click.Path(path_type=Path, dir_okay=False, readable=False),
    help="Where to write it.  [default: relight-bundle-RUN.tar.gz]",
)
def bundle(folder: Path | None, output: Path | None) -> None:
    """Pack the report, logs and stacks into one archive for support.

    It holds no weights or samples, and credentials are removed. DIR is a run folder or a job's id; without it, the
    newest run under relight-runs/ is packed. Nothing is sent anywhere.

    \b
    Example:
      relight bundle relight-runs/train-1
    """
    if sys.platform == "win32":
        raise CliError("`relight bundle` needs Linux; on Windows, use it inside WSL")
    from relight.jobs.bundle import write_bundle
    from relight.jobs.client import run_path

    try:
        run = RunFolder.open(runs_at(folder and run_path(folder))[0].path)
        name = re.sub(r"[^\w.-]+", "_", run.path.resolve().name)
        output = output or Path(f"relight-bundle-{name}.tar.gz")
        contents = write_bundle(run, output)
    except (CommandError, RecordError) as error:
        raise CliError(str(error)) from error
    click.echo(os.fsencode(f"{output}\n{contents}"))
