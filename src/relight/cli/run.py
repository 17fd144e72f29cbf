"""`relight run`."""

import dataclasses
import importlib.util
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from relight.cli.defaults import OF_RUN, long_options, read_defaults
from relight.cli.errors import CliError
from relight.cli.program import program_of
from relight.record.config import Program, RunConfig
from relight.record.launchers import TORCHRUN, is_launcher
from relight.record.policy import DIVERGENCE_POLICIES, POLICIES, DivergencePolicy, Policy
from relight.record.rank_info import RankInfo, launch_named
from relight.record.switches import unknown_checks
from relight.supervisor.restart import DEFAULT_MAX_RESTARTS
from relight.util.errors import CommandError, RecordError
from relight.util.import_hooks import collector_paused
from relight.util.secrets import NOTIFY_VARIABLE

_OF_ONE_COMMAND = ("dir", "nproc")


def _refuse_nan(_context: click.Context, option: click.Parameter, seconds: float | None) -> float | None:
    if seconds is not None and math.isnan(seconds):
        raise CliError(f"{option.opts[0]} must be a number of seconds")
    return seconds


class _Run(click.Command):
    """Takes defaults from `[tool.relight.run]`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing:  # as it is for the shell's completion
            ctx.default_map = defaults_of_run()
        return super().parse_args(ctx, args)


notify_option = click.option(
    "--notify",
    metavar="URL",
    multiple=True,
    envvar=NOTIFY_VARIABLE,
    help="Send a message to this Apprise URL when the run fails, stalls, diverges, restarts or ends. May be repeated.  "
    f"[default: ${NOTIFY_VARIABLE}]",
)


@click.command(cls=_Run, context_settings={"allow_interspersed_args": False})
@click.option(
    "--dir",
    "folder",
    metavar="DIR",
    type=click.Path(path_type=Path, readable=False),
    help="The run folder. A relight.Run script resumes an unfinished one.  [default: a new one under relight-runs/]",
)
@click.option(
    "--resume/--no-resume", help="Go on from this command's unfinished run, if it has one, and restart after faults."
)
@click.option(
    "--on-bad-batch",
    type=click.Choice(POLICIES),
    default="stop",
    show_default=True,
    help="What to do with a step that has a bad index or non-finite gradients. warn lets NaN through.",
)
@click.option(
    "--on-divergence",
    type=click.Choice(DIVERGENCE_POLICIES),
    default="warn",
    show_default=True,
    help="What to do when the loss has blown up and stays there. rollback puts earlier weights back, and goes on.",
)
@click.option(
    "--max-restarts",
    metavar="N",
    type=click.IntRange(min=0),
    default=DEFAULT_MAX_RESTARTS,
    show_default=True,
    help="How often to restart a script that makes no progress.",
)
@click.option(
    "--snapshot-every",
    metavar="STEPS",
    type=click.IntRange(min=1),
    help="Steps between snapshots in memory.  [default: as often as 0.5% of the time allows]",
)
@click.option(
    "--hang-timeout",
    metavar="SECONDS",
    type=click.FloatRange(min=0, min_open=True),
    callback=_refuse_nan,
    help="End a run that has stalled for this long; a relight.Run script restarts.  [default: only report a stall]",
)
@notify_option
@click.option("--nproc", metavar="N", type=click.IntRange(min=1), help="Start N ranks, through torchrun.")
# A job's batch script passes these on each of its nodes.
@click.option("--nodes", type=click.IntRange(min=1), default=1, hidden=True)
@click.option("--node", type=click.IntRange(min=0), default=0, hidden=True)
@click.option("--master", default="127.0.0.1", hidden=True)
@click.option("--launch-id", hidden=True)
@click.option("-m", "is_module", is_flag=True, help="Run a module, as `python -m` does.")
@click.argument("program", metavar="COMMAND", shell_complete=click.Path().shell_complete)
@click.argument(
    "arguments", metavar="[ARGS]...", nargs=-1, type=click.UNPROCESSED, shell_complete=click.Path().shell_complete
)
@click.pass_context
def run(
    ctx: click.Context,
    folder: Path | None,
    resume: bool,
    on_bad_batch: Policy,
    on_divergence: DivergencePolicy,
    max_restarts: int,
    snapshot_every: int | None,
    hang_timeout: float | None,
    notify: tuple[str, ...],
    nproc: int | None,
    nodes: int,
    node: int,
    master: str,
    launch_id: str | None,
    is_module: bool,
    program: str,
    arguments: tuple[str, ...],
) -> None:
    """Run any training command, unchanged, under protection.

    A bad index becomes an error that names the module, the value and the sample, and however the process ends, the
    weights and the optimizer are saved. COMMAND is a Python script, -m MODULE, or any program; every Python that trains
    under it is protected. Options go before it; what follows is its own. They may have defaults under
    [tool.relight.run] in pyproject.toml.

    \b
    Example:
      relight run --on-bad-batch skip train.py --epochs 3
      relight run --hang-timeout 300 torchrun --nproc-per-node 4 train.py
      relight run bash train.sh
    """
    if sys.platform == "win32":
        raise CliError("`relight run` needs Linux; on Windows, use it inside WSL")
    with collector_paused():
        from relight.supervisor import run as supervisor
        from relight.supervisor.launchers.torchrun import Nodes

    if problem := unknown_checks():
        raise CliError(problem)
    os.environ.pop(NOTIFY_VARIABLE, None)  # A script may write its environment to a file.
    check_notify(notify)
    check_ranks(wanted := dataclasses.replace(program_of(program, arguments, is_module=is_module), nproc=nproc))
    if node >= nodes or (nodes > 1 and not (nproc and folder and launch_id)):
        raise CliError("--nodes needs --nproc, --dir, --launch-id, and a --node below it")
    config = RunConfig(
        program=wanted,
        folder=str(folder.absolute()) if folder else "",
        folder_was_named=folder is not None,
        resumes=resume,
        policy=on_bad_batch,
        on_divergence=on_divergence,
        snapshot_every=snapshot_every,
        hang_timeout_s=hang_timeout,
    )
    name = launch_named(launch_id or os.urandom(16).hex())
    ranks = Nodes(launch=name, ranks_each=nproc, count=nodes, own=node, master=master) if nproc else None
    # A resume reads the project's defaults anew, so only what was typed is recorded.
    typed = [word for word in given_options(ctx, ParameterSource.COMMANDLINE) if word != "--no-resume"]
    options = list(dict.fromkeys([*["--resume"] * resume, *typed]))
    try:
        supervisor.exit_like(supervisor.run(config, folder, max_restarts, ranks, options=options, notify=notify))
    except RecordError as error:
        raise CliError(str(error)) from error


def defaults_of_run() -> dict[str, Any]:
    return read_defaults(run, OF_RUN, without=_OF_ONE_COMMAND)


def given_options(ctx: click.Context, *sources: ParameterSource) -> list[str]:
    """Return the options of `relight run` that have come from these sources, as words for a later `relight run`."""
    words = []
    for name, option in long_options(run).items():
        if name not in (*_OF_ONE_COMMAND, "notify") and ctx.get_parameter_source(str(option.name)) in sources:
            value = ctx.params[str(option.name)]
            words += (option.opts if value else option.secondary_opts) if option.is_flag else [f"--{name}={value}"]
    return words


def check_notify(urls: Sequence[str]) -> None:
    """Raise CliError if Apprise is missing, or cannot use one of the URLs."""
    if urls:
        from relight.supervisor.notify.services import check_urls

        try:
            check_urls(urls)
        except CommandError as error:
            raise CliError(str(error)) from error


def check_ranks(program: Program) -> None:
    """Raise CliError if `--nproc` cannot start the ranks."""
    if not program.nproc:
        return
    if RankInfo.given_by(TORCHRUN):
        raise CliError("--nproc starts the ranks itself, and this process is a rank already. Leave it out.")
    if program.python is None and importlib.util.find_spec("torch") is None:
        raise CliError(f"--nproc needs torchrun, and {sys.executable} has no torch")
    if program.nproc > 1 and is_launcher(program.name):
        raise CliError(f"--nproc starts the ranks itself, and so does {program.name}. Leave one of them out.")
