"""`relight resume`."""

import os
import shlex
from pathlib import Path

import click

from relight.cli.errors import CliError
from relight.cli.run import notify_option, run
from relight.record.checkpoint.manifest import list_checkpoints
from relight.record.events.reader import read_run_state
from relight.record.folder import RunFolder, runs_at
from relight.record.resuming import folders_of
from relight.record.start import refuse_if_taken
from relight.report.text import resume_advice
from relight.util.errors import RecordError, reason
from relight.util.files import display_path
from relight.util.secrets import REMOVED


@click.command()
@click.argument("folder", metavar="[DIR]", required=False, type=click.Path(path_type=Path, readable=False))
@notify_option
def resume(folder: Path | None, notify: tuple[str, ...]) -> None:
    """Run a run's command again, and go on from its checkpoint.

    DIR is a run folder; by default the newest under relight-runs/. The script needs no code for this, and may have been
    mended since. To change its arguments, use `relight run --resume --dir DIR`.

    \b
    Example:
      relight resume
      relight resume relight-runs/train-1
    """
    try:
        words = _arguments_of_run(RunFolder.open(runs_at(folder)[0].followed().path))
    except RecordError as error:
        raise CliError(str(error)) from error
    run.main([*(f"--notify={url}" for url in notify), *words], prog_name="relight run")


def _arguments_of_run(folder: RunFolder) -> list[str]:
    """Go to the run's working directory, and return the arguments of the `relight run` that resumes it."""
    run_state, where = read_run_state(folder), display_path(folder.path)
    refuse_if_taken(folder.path, run_state)
    if (program := run_state.program) is None or not any(any(list_checkpoints(each)) for each in folders_of(folder)):
        raise RecordError(f"{where} has no checkpoint to go on from")
    if program.cwd is None or any(folder.jobs.glob("*/job.json")):
        raise RecordError(f"{where} was not started by `relight run`. {resume_advice(program, folder)}")
    if run_state.is_inside_launcher:
        raise RecordError(f"a launcher has started the ranks of {where}. {resume_advice(program, folder)}")
    if any(REMOVED in argument for argument in program.arguments):
        command = f"relight run --resume --dir {shlex.quote(where)} ..."
        raise RecordError(f"the command of {where} had a credential, which was not recorded. Repeat it with: {command}")
    try:
        os.chdir(program.cwd)
    except OSError as error:
        raise RecordError(f"{where} was started in {program.cwd}: {reason(error)}") from error
    ranks = [f"--nproc={program.nproc}"] if program.nproc else []
    return [*dict.fromkeys(["--resume", *run_state.options]), f"--dir={folder.path}", *ranks, *program.words]
