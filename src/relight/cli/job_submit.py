"""`relight job submit`."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from relight.cli.defaults import OF_JOBS, read_defaults
from relight.cli.program import program_of
from relight.cli.run import check_notify, check_ranks, defaults_of_run, given_options, run
from relight.jobs.backends.registry import BACKENDS
from relight.jobs.client import JobClient
from relight.jobs.request import parse_duration_s, parse_gpus, parse_label, parse_memory_mib, parse_volume
from relight.jobs.submit import SubmitOptions, dry_run
from relight.record.launchers import is_launcher
from relight.util.console import say
from relight.util.errors import CommandError
from relight.util.files import display_path
from relight.util.validate import field_types

_NEVER_A_DEFAULT = ("dir", "dry-run", "mirror")  # Each belongs to one job.
_NEEDED_AT_SUBMISSION = ("notify", "resume")  # The URL travels with the job, and --resume chooses its folder.
_RUN_PARAMETERS = [option for option in run.params if not getattr(option, "hidden", False)]


class _Parsed(click.ParamType):  # type: ignore[type-arg]
    name = "text"

    def __init__(self, parse: Callable[[str], object]) -> None:
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> object:
        try:
            return self._parse(value)
        except CommandError as error:
            self.fail(str(error), param, ctx)


class _Submit(click.Command):
    """Takes every option of `relight run` too, and defaults from `[tool.relight]`."""

    def __init__(self, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **settings)
        self.params += _RUN_PARAMETERS

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing:
            ctx.default_map = read_defaults(self, OF_JOBS, without=_NEVER_A_DEFAULT)
            # The job reads these when it starts, and a mistake is better found now.
            for name, value in defaults_of_run().items():
                if name in _NEEDED_AT_SUBMISSION:
                    ctx.default_map.setdefault(name, value)
        return super().parse_args(ctx, args)


@click.command(cls=_Submit, context_settings={"allow_interspersed_args": False})
@click.option("--on", type=click.Choice(list(BACKENDS)), default="local", show_default=True, help="Where to run.")
@click.option("--nodes", metavar="N", type=click.IntRange(min=1), default=1, help="On a cluster: how many nodes.")
@click.option(
    "--gpus",
    metavar="[TYPE:]N",
    type=_Parsed(parse_gpus),
    help="GPUs on each node, each with a rank, as in 2 or a100:2; 0 for the CPU only.  "
    "[default: one for each rank, where there are GPUs; none on Kubernetes]",
)
@click.option("--cores", metavar="N", type=click.IntRange(min=1), help="On a cluster: cores on each node.")
@click.option(
    "--memory", metavar="SIZE", type=_Parsed(parse_memory_mib), help="On a cluster: memory on each node, as in 64G."
)
@click.option(
    "--time", metavar="TIME", type=_Parsed(parse_duration_s), help="On a cluster: the limit, as in 12h or 12:00:00."
)
@click.option("--partition", metavar="NAME", help="Slurm: the partition.")
@click.option("--sbatch", metavar="OPTION", multiple=True, help="Slurm: one more option, as in --sbatch=--qos=high.")
@click.option("--image", metavar="IMAGE", help="Kubernetes: the image, which has python3 and torch.")
@click.option(
    "--volume",
    metavar="CLAIM:PATH",
    type=_Parsed(parse_volume),
    help="Kubernetes: the shared volume for the code and the run folder, and where this machine mounts it.",
)
@click.option("--namespace", metavar="NAME", help="Kubernetes: the namespace.  [default: kubectl's]")
@click.option("--label", metavar="KEY=VALUE", type=_Parsed(parse_label), multiple=True, help="Kubernetes: a label.")
@click.option(
    "--pod-template",
    metavar="FILE",
    type=click.Path(path_type=Path, readable=False),
    help="Kubernetes: a Pod in YAML, with tolerations, volumes, variables and the like.",
)
@click.option("--pin-code", is_flag=True, help="Run a copy of the project as it is now, less what git ignores.")
@click.option(
    "--requirements",
    metavar="FILE",
    type=click.Path(path_type=Path, readable=False),
    help="Install these on top of your environment, in a cached one of the job's own.",
)
@click.option(
    "--container",
    metavar="IMAGE",
    type=click.Path(path_type=Path, readable=False),
    help="Train inside this Apptainer image.",
)
@click.option("--stage", metavar="URL", help="Copy s3://bucket/prefix to each node's --stage-dir first.")
@click.option(
    "--stage-dir",
    metavar="DIR",
    help="The script finds it in $RELIGHT_DATA. May hold a node's variables, as in '$TMPDIR/data'.  "
    "[default: the last part of URL]",
)
@click.option("--no-verify", is_flag=True, help="Have --stage check only sizes, where ETags are not MD5 sums.")
@click.option("--mirror", metavar="URL", help="Copy checkpoints to s3://bucket/prefix, and resume from those there.")
@click.option("--dry-run", is_flag=True, help="Print the job's script or manifests, and submit nothing.")
@click.pass_context
def submit(ctx: click.Context, /, **given: Any) -> None:
    """Start a run in the background, or queue it, and print the job's id.

    Options go before the script, and may have defaults under [tool.relight] in pyproject.toml.

    \b
    Examples:
      relight job submit train.py --epochs 3
      relight job submit --on slurm --nodes 2 --gpus 4 --time 12h --stage s3://data/corpus train.py
      relight job submit --on kubernetes --image pytorch/pytorch --volume shared:/work --gpus 2 --resume train.py
    """
    if given["dry_run"]:
        click.echo(os.fsencode(dry_run(options_of(ctx))), nl=False)
        return
    job = JobClient.submit(options_of(ctx)).job
    click.echo(job.id)
    say(f"relight: submitted, with its run in {display_path(job.run.path)}. To follow it: relight job logs -f {job.id}")


def options_of(ctx: click.Context) -> SubmitOptions:
    """Return what a parsed call asks for. Raises CliError if its command cannot be run."""
    given = dict(ctx.params)
    given["gpus"], given["gpu_type"] = given["gpus"] or (None, None)
    runs_here = not (given["requirements"] or given["container"] or given["on"] == "kubernetes")
    program = program_of(given["program"], given["arguments"], is_module=given["is_module"], runs_here=runs_here)
    if given["nproc"] and is_launcher(program.name):
        check_ranks(dataclasses.replace(program, nproc=given["nproc"]))
    check_notify(given["notify"])
    return SubmitOptions(
        program=dataclasses.replace(program, nproc=given["nproc"]),
        run_options=given_options(ctx, ParameterSource.COMMANDLINE, ParameterSource.DEFAULT_MAP),
        explicit=[name for name in given if ctx.get_parameter_source(name) == ParameterSource.COMMANDLINE],
        **{name: given[name] for name in field_types(SubmitOptions) if name in given and name != "program"},
    )
