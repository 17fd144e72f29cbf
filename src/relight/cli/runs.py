"""`relight runs`."""

import json

import click

from relight.cli.errors import CliError
from relight.cli.output import show
from relight.housekeeping.listing import FORMAT, listed_runs, runs_text
from relight.util.errors import RecordError


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of text.")
def runs(as_json: bool) -> None:
    """List the runs under relight-runs/, newest first.

    Each has its status, its steps, the cause of its failure, the time since it was last active, and its size.

    \b
    Example:
      relight runs
    """
    try:
        found = listed_runs()
    except RecordError as error:
        raise CliError(str(error)) from error
    if as_json:
        show(json.dumps({"format": FORMAT, "runs": list(map(vars, found))}))
    else:
        show(runs_text(found) if found else "There is no run under relight-runs/. Start one: relight run train.py")
