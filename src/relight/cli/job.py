"""`relight job` and its commands, other than `submit`."""

import json
import os
import sys
from typing import Any

import click

from relight.cli.errors import CliError
from relight.cli.job_submit import submit
from relight.cli.output import show
from relight.jobs.client import JobClient, find_client, list_jobs
from relight.jobs.status_text import jobs_table
from relight.util.console import say
from relight.util.errors import CommandError, RecordError
from relight.util.progress import ProgressLine

_MAX_ENDED_SHOWN = 20


class _Jobs(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        if sys.platform == "win32":
            raise CliError("`relight job` needs Linux; on Windows, use it inside WSL")
        try:
            return super().invoke(ctx)
        except (CommandError, RecordError) as error:
            raise CliError(str(error)) from error


@click.group(cls=_Jobs, commands=[submit])
def job() -> None:
    """Run in the background, on Slurm or on Kubernetes.

    JOB is the id that submit has printed, or a run folder.

    \b
    Example:
      relight job submit --on slurm --gpus 4 train.py
      relight job status
    """


@job.command()
@click.argument("name", metavar="[JOB]", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, or without JOB a list of them.")
def status(name: str | None, as_json: bool) -> None:
    """Say how far a job is, why it waits, or why it failed. Without JOB, list them.

    \b
    Example:
      relight job status 4711
    """
    if name is not None:
        client = find_client(name)
        show(json.dumps(client.status_json()) if as_json else client.status_text())
        return
    statuses, older = list_jobs(None if as_json else _MAX_ENDED_SHOWN)
    if as_json:
        show(json.dumps([found.to_json() for found in statuses]))
    elif statuses:
        show(jobs_table(statuses) + (f"\n... and {older} older: --json lists them all." if older else ""))
    else:
        show("No jobs. `relight job submit train.py` starts one.")


@job.command()
@click.argument("name", metavar="JOB")
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends, also through a requeue.")
@click.option("--rank", metavar="R", type=click.IntRange(min=0), help="Only this rank's output.  [default: all]")
def logs(name: str, follow: bool, rank: int | None) -> None:
    """Print a job's output.

    \b
    Example:
      relight job logs -f --rank 1 4711
    """
    for chunk in find_client(name).logs(rank, follow=follow):
        click.echo(chunk, nl=False)


@job.command()
@click.argument("name", metavar="JOB")
@click.option("--force", is_flag=True, help="Kill it, without waiting for it to save.")
def cancel(name: str, force: bool) -> None:
    """Save a job's state, end it, and wait for that.

    \b
    Example:
      relight job cancel 4711
    """
    client = find_client(name)
    with ProgressLine() as progress:
        was_active = client.cancel(progress, force=force)
    outcome = client.status_json()["status"]
    if not was_active:
        say(f"relight: job {client.id} has ended already: {outcome}.")
        return
    what = "is cancelled" if outcome == "interrupted" else f"has {outcome} meanwhile"
    say(f"relight: job {client.id} {what}.\n{client.saved_text()}".rstrip())


@job.command()
@click.argument("name", metavar="JOB")
def stack(name: str) -> None:
    """Print the Python stack of every rank of a running job. The job goes on.

    \b
    Example:
      relight job stack 4711
    """
    show(JobClient.find(name).stacks())


@job.command()
@click.argument("name", metavar="JOB")
@click.argument("command", metavar="[-- COMMAND...]", nargs=-1)
@click.option("--node", metavar="NODE", help="A node's name, or its place in the job from 0.  [default: the first]")
def shell(name: str, command: tuple[str, ...], node: str | None) -> None:
    """Open a shell inside a running job, with its folder, environment and GPUs.

    \b
    Examples:
      relight job shell 4711 --node 1
      relight job shell 4711 -- nvidia-smi
    """
    words = JobClient.find(name).shell_command(command, node, terminal=os.isatty(0) and os.isatty(1))
    os.execvp(words[0], words)
