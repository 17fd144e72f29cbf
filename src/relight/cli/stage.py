"""`relight stage`."""

import os
import sys
from pathlib import Path

import click

from relight.cli.errors import CliError
from relight.s3.location import Location
from relight.s3.targets import STAGING_DIR
from relight.util.console import say
from relight.util.errors import CommandError
from relight.util.files import display_path
from relight.util.progress import ProgressLine

_INTERRUPTED = 130
_KEPT = "What has arrived is kept, and the same command goes on from there."


@click.command()
@click.argument("url")
@click.argument("folder", metavar="[DIR]", required=False, type=click.Path(path_type=Path, readable=False))
@click.option("--no-verify", is_flag=True, help="Check only sizes, for a server whose ETags are not MD5 sums.")
def stage(url: str, folder: Path | None, no_verify: bool) -> None:
    """Copy data from S3 to a folder, verified and in parallel.

    DIR defaults to the last part of URL. The server and the credentials come from the usual AWS variables and profiles,
    such as AWS_ENDPOINT_URL and AWS_PROFILE. Only what is missing is fetched, and nothing is deleted.

    \b
    Example:
      relight stage s3://datasets/imagenet /scratch/imagenet
    """
    if sys.platform == "win32":
        raise CliError("`relight stage` needs Linux or macOS; on Windows, use it inside WSL")
    from relight.s3 import stage as staging

    try:
        location = Location.parse(url)
    except CommandError as error:
        raise CliError(str(error)) from error
    folder = folder or location.default_folder
    try:
        with ProgressLine() as progress:
            stats = staging.stage(location, folder, progress, verify=not no_verify)
    except CommandError as error:
        is_partial = (folder / STAGING_DIR).is_dir()
        say(f"relight: {error}\n{_KEPT}" if is_partial else f"relight: {error}")
        sys.exit(1)
    except KeyboardInterrupt:
        say(f"relight: interrupted. {_KEPT}")
        os._exit(_INTERRUPTED)  # Threads are still inside obstore, which does not survive the interpreter's shutdown.
    say(f"relight: {location} is in {display_path(folder)}. {stats}.")
