"""`relight doctor`."""

import dataclasses
import json
import sys
from typing import Any

import click

from relight.cli.errors import CliError
from relight.cli.output import show
from relight.cli.program import python_with_torch
from relight.diagnose.doctor.diagnosis import diagnose
from relight.diagnose.doctor.facts import Environment, UnreadableInput
from relight.report.doctor import diagnosis_text
from relight.util.errors import reason


@click.command()
@click.option(
    "--python",
    metavar="PATH",
    help="Inspect this interpreter (3.6 or newer) instead of the one that `relight run` uses.",
)
@click.option("--from", "report", metavar="FILE", help="Read a pasted report instead of this machine; - is stdin.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of text.")
def doctor(python: str | None, report: str | None, as_json: bool) -> None:
    """Say whether torch can use the GPU, and if not, which build can.

    A report is the output of nvidia-smi or `python -m torch.utils.collect_env`, a traceback, torch's own warnings,
    or any mix of them. Nothing is installed. The exit code is 0 only if all is well.

    \b
    Examples:
      relight doctor --python ~/envs/old/bin/python
      relight doctor --from report.txt
    """
    if python is not None and report is not None:
        raise CliError("--python and --from do not go together: one reads this machine, the other a report")
    try:
        diagnosis = diagnose(_from_machine(python) if report is None else _from_report(report))
    except UnreadableInput as error:
        raise CliError(str(error)) from error
    if as_json:
        recommend = dataclasses.asdict(diagnosis.recommend) if diagnosis.recommend else None
        click.echo(json.dumps({"verdict": diagnosis.verdict, "recommend": recommend}))
    else:
        show(diagnosis_text(diagnosis))
    sys.exit(0 if diagnosis.verdict == "ok" else 1)


# Each source imports its own readers, so that neither pays for the other's.
def _from_machine(given: str | None) -> Environment:
    from relight.diagnose.doctor.describe import describe
    from relight.diagnose.doctor.interpreter import description_of, find_interpreter
    from relight.diagnose.doctor.loading import with_imports
    from relight.diagnose.doctor.machine import can_launch, read_machine
    from relight.util.nvml import read_nvml

    given = python_with_torch() if given is None else given
    python = sys.executable if given is None else find_interpreter(given)
    description: dict[str, Any] = describe() if given is None else description_of(python)
    environment = read_machine(python, description, read_nvml())
    if environment.torch is None:
        return environment
    from relight.diagnose.doctor.installed_extensions import installed_extensions

    if sys.stderr.isatty():
        click.echo("Importing torch takes a moment...", err=True)
    return with_imports(environment, installed_extensions(description["path"]), launch=can_launch(environment))


def _from_report(path: str) -> Environment:
    from relight.diagnose.doctor.pasted.report import read_report
    from relight.diagnose.doctor.pasted.text import MAX_REPORT_BYTES, decoded

    name = "standard input" if path == "-" else path
    try:
        with click.open_file(path, "rb") as file:
            data = file.read(MAX_REPORT_BYTES + 1)
    except OSError as error:
        raise CliError(f"cannot read {name}: {reason(error)}") from error
    return read_report(decoded(data, name))
