"""`relight report`."""

import json
from pathlib import Path

import click

from relight.cli.errors import CliError
from relight.cli.output import show
from relight.record.folder import RunFolder, runs_at
from relight.report.report import Report
from relight.report.trainings import command_text
from relight.util.errors import RecordError, reason


@click.command()
@click.argument("folder", metavar="[DIR]", required=False, type=click.Path(path_type=Path, readable=False))
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of text.")
@click.option(
    "--html",
    "page",
    metavar="[FILE]",
    is_flag=False,
    flag_value="relight-report.html",
    type=click.Path(path_type=Path),
    help="Write a page with charts too, by default to relight-report.html.",
)
def report(folder: Path | None, as_json: bool, page: Path | None) -> None:
    """Say how a run ended, why, and what was saved.

    DIR is a run folder. Without it, the newest run under relight-runs/ is shown.

    \b
    Example:
      relight report relight-runs/train-1 --json
      relight report --html report.html
    """
    try:
        found = Report.of(RunFolder.open(runs_at(folder)[0].path))
    except RecordError as error:
        raise CliError(str(error)) from error
    if page:
        _write_page(found, page)
    show(json.dumps(found.to_json()) if as_json else command_text(found))


def _write_page(found: Report, path: Path) -> None:
    from relight.report.html import report_html  # Jinja2 takes longer to import than the text takes to print.

    page = report_html(found)
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise CliError(f"cannot write {path}: {reason(error)}") from error
    click.echo(f"relight: wrote {path}", err=True)
