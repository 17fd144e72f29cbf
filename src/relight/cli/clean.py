"""`relight clean`."""

import re
import sys
import time

import click

from relight.cli.errors import CliError
from relight.cli.output import show
from relight.housekeeping.cleaning import Cleaning, carry_out, plan
from relight.record.folder import run_folders_in
from relight.util.errors import RecordError, reason
from relight.util.files import display_path
from relight.util.format import counted, format_bytes, listed, printable, table
from relight.util.progress import ProgressLine

_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_PART_OF_AGE = r"([0-9]{1,9}(?:\.[0-9]+)?) ?(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:ours?)?|d(?:ays?)?|w(?:eeks?)?)"


def _parse_age_s(_context: click.Context, _option: click.Parameter, age: str | None) -> float | None:
    if age is None:
        return None
    if not re.fullmatch(f"(?:{_PART_OF_AGE} ?)+", age):
        raise CliError(f"--older-than takes a number and a unit, as in 30m, 12h, 7d or 2w, and not {age!r}")
    return sum(float(number) * _UNITS_S[unit[0]] for number, unit in re.findall(_PART_OF_AGE, age))


@click.command()
@click.option(
    "--older-than",
    "age_s",
    metavar="AGE",
    callback=_parse_age_s,
    help="Only runs that have not been active for this long, as in 12h or 7d.",
)
@click.option("--all", "everything", is_flag=True, help="Delete unfinished runs too, with their last checkpoints.")
@click.option("--dry-run", is_flag=True, help="Show what would be deleted, and delete nothing.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
def clean(age_s: float | None, everything: bool, dry_run: bool, yes: bool) -> None:
    """Free the space of the runs under relight-runs/, after asking.

    A finished run is deleted, and so is one that has no checkpoint. Any other keeps its record and its newest
    checkpoint, and so can still be resumed. A live run is left alone, and so is every file that relight did not write.

    \b
    Example:
      relight clean --dry-run
      relight clean --older-than 7d --yes
    """
    if sys.platform == "win32":
        raise CliError("`relight clean` needs Linux; on Windows, use it inside WSL")
    cleanings = _plans(age_s, everything)
    if cleanings:
        show(printable("\n".join(table([("Run", "Status", "Frees", "What"), *map(_row, cleanings)], "<<><"))))
    if not (cleanings := [cleaning for cleaning in cleanings if cleaning.files]):
        show("There is nothing to delete.")
        return
    size = format_bytes(sum(cleaning.size for cleaning in cleanings))
    if dry_run:
        show(f"That would free {size}. Nothing was deleted.")
    elif yes or _agrees(f"Delete that, and free {size}?"):
        _delete(cleanings, everything)
    else:
        show("Nothing was deleted.")


def _plans(age_s: float | None, everything: bool) -> list[Cleaning]:
    try:
        folders = [each for each in run_folders_in(None) if not age_s or time.time() - each.last_active > age_s]
    except RecordError as error:
        raise CliError(str(error)) from error
    cleanings: list[Cleaning] = []
    with ProgressLine() as progress:
        for folder in folders:
            progress(printable(f"checking {display_path(folder.path)}"), len(cleanings) / len(folders))
            cleanings.append(plan(folder, everything=everything))
    return cleanings


def _row(cleaning: Cleaning) -> list[str]:
    if cleaning.why_untouched:
        what = f"nothing: {cleaning.why_untouched}"
    elif cleaning.is_of_whole_run:
        others = len(cleaning.foreign_files)
        what = "the whole run"
        what += f", with {counted(len(cleaning.checkpoints), 'checkpoint')}" if cleaning.checkpoints else ""
        what += f", except {counted(others, 'file')} that may be yours" if others else ""
    else:
        what = counted(len(cleaning.checkpoints), "checkpoint") if cleaning.checkpoints else "nothing"
        what += f"; keeps step {listed(cleaning.kept_steps)} (--all deletes that too)" if cleaning.kept_steps else ""
    size = format_bytes(cleaning.size) if cleaning.files else "-"
    return [display_path(cleaning.folder.path), cleaning.status or "-", size, what]


def _agrees(question: str) -> bool:
    try:
        return click.confirm(question)
    except click.Abort:
        click.echo()
        raise CliError("there was no answer, so nothing was deleted. To delete without asking, add --yes.") from None


def _delete(cleanings: list[Cleaning], everything: bool) -> None:
    freed, problems = 0, []
    with ProgressLine() as progress:
        for number, cleaning in enumerate(cleanings):
            name = printable(display_path(cleaning.folder.path))
            progress(f"deleting in {name}", number / len(cleanings))
            try:
                freed += carry_out(cleaning, everything=everything)
            except OSError as error:
                problems.append(f"cannot delete in {name}: {reason(error)}")
    show(f"Freed {format_bytes(freed)}.")
    if problems:
        raise CliError("\n  ".join(problems))
