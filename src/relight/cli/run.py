"""`relight run`."""

import importlib.util
import math
import os
import shutil
import sys
from pathlib import Path

import click

from relight.cli.errors import CliError
from relight.record.config import Program, RunConfig
from relight.record.policy import POLICIES, Policy
from relight.record.rank_info import RankInfo, launch_named
from relight.util.errors import RecordError

_WAYS_TO_RANKS = "Use `relight run --nproc N train.py`, or `torchrun ... -m relight run train.py`."


def _refuse_nan(_context: click.Context, option: click.Parameter, seconds: float | None) -> float | None:
    if seconds is not None and math.isnan(seconds):
        raise CliError(f"{option.opts[0]} must be a number of seconds")
    return seconds


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--dir",
    "folder",
    metavar="DIR",
    type=click.Path(path_type=Path, readable=False),
    help="The run folder. A relight.Run script resumes an unfinished one.  [default: a new one under relight-runs/]",
)
@click.option(
    "--on-bad-batch",
    type=click.Choice(POLICIES),
    default="stop",
    show_default=True,
    help="What to do with a step that has a bad index or non-finite gradients. warn lets NaN through.",
)
@click.option(
    "--max-restarts",
    metavar="N",
    type=click.IntRange(min=0),
    default=3,
    show_default=True,
    help="How often to restart a relight.Run script that makes no progress.",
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
@click.option("--nproc", metavar="N", type=click.IntRange(min=1), help="Start N ranks, through torchrun.")
# A job's batch script passes these on each of its nodes.
@click.option("--nodes", type=click.IntRange(min=1), default=1, hidden=True)
@click.option("--node", type=click.IntRange(min=0), default=0, hidden=True)
@click.option("--master", default="127.0.0.1", hidden=True)
@click.option("--launch-id", hidden=True)
@click.option("-m", "is_module", is_flag=True, help="Run a module, as `python -m` does.")
@click.argument("program", metavar="(SCRIPT | -m MODULE)")
@click.argument("arguments", metavar="[ARGS]...", nargs=-1, type=click.UNPROCESSED)
def run(
    folder: Path | None,
    on_bad_batch: Policy,
    max_restarts: int,
    snapshot_every: int | None,
    hang_timeout: float | None,
    nproc: int | None,
    nodes: int,
    node: int,
    master: str,
    launch_id: str | None,
    is_module: bool,
    program: str,
    arguments: tuple[str, ...],
) -> None:
    """Run a training script, unchanged, under protection.

    A bad index becomes an error that names the module, the value and the sample, and however the process ends, the
    weights and the optimizer are saved. Options go before the script; what follows it is the script's own.

    \b
    Example:
      relight run --on-bad-batch skip train.py --epochs 3
      relight run --nproc 4 --hang-timeout 300 train.py
    """
    if sys.platform == "win32":
        raise CliError("`relight run` needs Linux; on Windows, use it inside WSL")
    from relight.supervisor import run as supervisor
    from relight.supervisor.launchers.torchrun import Nodes

    if not is_module:
        check_script(program)
    check_ranks(program, nproc)
    if node >= nodes or (nodes > 1 and not (nproc and folder and launch_id)):
        raise CliError("--nodes needs --nproc, --dir, --launch-id, and a --node below it")
    config = RunConfig(
        program=Program(name=program, is_module=is_module, arguments=arguments, cwd=os.getcwd(), nproc=nproc),
        folder=str(folder.absolute()) if folder else "",
        folder_was_named=folder is not None,
        policy=on_bad_batch,
        snapshot_every=snapshot_every,
        hang_timeout_s=hang_timeout,
    )
    name = launch_named(launch_id or os.urandom(16).hex())
    ranks = Nodes(launch=name, ranks_each=nproc, count=nodes, own=node, master=master) if nproc else None
    try:
        supervisor.exit_like(supervisor.run(config, folder, max_restarts, ranks))
    except RecordError as error:
        raise CliError(str(error)) from error


def check_ranks(program: str, nproc: int | None) -> None:
    """Raise CliError if the ranks cannot be started this way."""
    if nproc and RankInfo.of_environment():
        raise CliError("--nproc starts the ranks itself, and this process is a rank already. Leave it out.")
    if nproc and importlib.util.find_spec("torch") is None:
        raise CliError(f"--nproc needs torchrun, and {sys.executable} has no torch")
    if program in ("torch.distributed.run", "torch.distributed.launch") or Path(program).name == "torchrun":
        raise CliError(f"this would protect torchrun and not its ranks. {_WAYS_TO_RANKS}")


def check_script(script: str) -> None:
    """Raise CliError, with a hint for the common mistakes, if Python could not run `script`."""
    if not os.path.exists(script):
        hint = ""
        if Path(script).name.startswith("python") and shutil.which(script):
            hint = ". Leave out the interpreter: relight run train.py"
        elif script == "torchrun":
            hint = f". {_WAYS_TO_RANKS}"
        raise CliError(f"cannot run {script}: no such file{hint}")
    if not os.access(script, os.R_OK):
        raise CliError(f"cannot run {script}: Permission denied")
    if os.path.isdir(script) and not os.path.exists(os.path.join(script, "__main__.py")):
        raise CliError(f"cannot run {script}: it is a folder with no __main__.py")
    if script.endswith(".ipynb"):
        raise CliError(f"cannot run {script}: it is a notebook. Export it with `jupyter nbconvert --to script`.")
