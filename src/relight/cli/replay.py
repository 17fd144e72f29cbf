"""`relight replay`."""

import json
import sys
from pathlib import Path

import click

from relight.cli.errors import CliError
from relight.cli.output import show
from relight.record.folder import RunFolder, runs_at
from relight.report.report import Report
from relight.report.text import ending_text
from relight.supervisor import replay as replaying
from relight.util.console import say
from relight.util.errors import RecordError


@click.command()
@click.argument("folder", metavar="[DIR]", required=False, type=click.Path(path_type=Path, readable=False))
@click.option("--json", "as_json", is_flag=True, help="Print the incident as one JSON object.")
def replay(folder: Path | None, as_json: bool) -> None:
    """Rerun the failing step on the CPU; name the op and the sample.

    The script starts from its first line, so whatever it does before training, it does again. Existing files are
    shielded from Python's own writes. Without DIR, the newest run under relight-runs/ is replayed.

    \b
    Example:
      relight replay relight-runs/train-1
    """
    try:
        run = Report.of(RunFolder.open(runs_at(folder)[0].path)).lead.folder
        incident = replaying.replay(run) or replaying.did_not_come_back(run)
    except RecordError as error:
        raise CliError(str(error)) from error
    except replaying.ReplayFailed as error:
        say(f"relight: {error}")
        sys.exit(1)
    show(json.dumps(incident.to_json()) if as_json else ending_text([incident], ""))
