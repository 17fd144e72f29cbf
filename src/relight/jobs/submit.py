"""Turns what the user asked for into a job in a back end's hands. If that fails, nothing is left behind."""

import dataclasses
import os
import shutil
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from relight.jobs.backends.base import Backend, UnconfirmedSubmission
from relight.jobs.backends.registry import BACKENDS
from relight.jobs.backends.slurm.options import settings_from_sbatch
from relight.jobs.envs.build import build, plan_runtime
from relight.jobs.finalize import is_unended, record_end
from relight.jobs.job import Job, Spec, jobs_of, next_job
from relight.jobs.provenance import git_state
from relight.jobs.request import Resources
from relight.jobs.status import status_of, unrecorded_end
from relight.record.config import Program
from relight.record.events.reader import read_run_state
from relight.record.events.writer import EventWriter
from relight.record.folder import RUNS, RunFolder
from relight.record.launchers import is_launcher
from relight.record.start import refuse_if_taken
from relight.s3.location import Location
from relight.util.console import say
from relight.util.errors import CommandError, explain_os_error
from relight.util.files import display_path

_CLUSTER_OPTIONS = ("nodes", "cores", "memory", "time", "partition", "sbatch")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SubmitOptions:
    """The options of `relight job submit`, under their own names."""

    program: Program
    folder: Path | None = None
    run_options: Sequence[str] = ()  # those of `relight run`, other than --dir and --nproc
    explicit: Collection[str] = ()  # the options that were given for this job, and are no default of the project's
    on: str = "local"
    nodes: int = 1
    gpus: int | None = None
    cores: int | None = None
    memory: int | None = None  # in MiB
    time: int | None = None  # in seconds
    partition: str | None = None
    sbatch: Sequence[str] = ()
    requirements: Path | None = None
    container: Path | None = None
    stage: str | None = None
    stage_dir: str | None = None
    no_verify: bool = False
    mirror: str | None = None


def dry_run(options: SubmitOptions) -> str:
    """Return the script that `submit` would start."""
    backend, spec = _plan(options)
    job = next_job(RunFolder((options.folder or RUNS / f"{Path(spec.program.title).stem}-N").absolute()))
    return backend.script(job, spec, _run_arguments(job, spec.program, options))


def submit(options: SubmitOptions) -> Job:
    """Make the job's folder and hand the job to its back end. Raises CommandError or RecordError."""
    backend, spec = _plan(options)
    path = options.folder
    earlier = _resumable_run(path) if path and RunFolder(path).header.exists() else None
    if spec.mirror:
        from relight.s3.mirror import Mirror  # Needs the s3 extra.

        if (index := Mirror(Location.parse(spec.mirror)).check(earlier)) and index.checkpoints:
            say(f"relight: {spec.mirror} holds this run up to step {index.checkpoints[0].step}.")
    build(spec.runtime)
    is_new = not (path and path.exists())
    with explain_os_error(f"cannot write to {display_path(path or RUNS)}", "Name another with --dir."):
        run = earlier or (RunFolder.create(path) if path else RunFolder.create_numbered(RUNS, spec.program.title))
        job = next_job(run)
        job.create(spec)
    events_size = run.events.stat().st_size if run.events.exists() else 0
    EventWriter(run).queued()
    try:
        backend.submit(job, spec, _run_arguments(job, spec.program, options))
    except UnconfirmedSubmission:
        raise
    except (CommandError, OSError) as error:
        shutil.rmtree(run.path if is_new else job.path, ignore_errors=True)
        with suppress(OSError):
            os.truncate(run.events, events_size)
        raise CommandError(str(error) if isinstance(error, CommandError) else f"cannot submit: {error}") from error
    return job


def _plan(options: SubmitOptions) -> tuple[Backend, Spec]:
    """Check the options, and fill in what they leave open. Builds and writes nothing."""
    backend = BACKENDS[options.on]()
    if options.on == "slurm":
        options = dataclasses.replace(options, **settings_from_sbatch(vars(options)))
    request, nproc = _resources(options if backend.is_cluster else _without_cluster_options(options), backend)
    if not options.stage and "stage_dir" in options.explicit:
        raise CommandError("--stage-dir is where --stage puts its data, and there is no --stage")
    runtime = plan_runtime(options.requirements, options.container)
    stage = Location.parse(options.stage) if options.stage else None
    spec = Spec(
        on=options.on,
        submitted=time.time(),
        program=dataclasses.replace(options.program, nproc=nproc),
        request=request,
        runtime=runtime,
        stage=str(stage) if stage else None,
        stage_dir=os.path.expanduser(options.stage_dir or _literal(stage.default_folder)) if stage else None,
        no_verify=options.no_verify,
        mirror=options.mirror and str(Location.parse(options.mirror)),
        git=git_state(options.program.cwd or "."),
    )
    backend.check(request)
    return backend, spec


def _literal(folder: Path) -> str:
    """Escape a folder for --stage-dir: a bucket's names are text, and no variables."""
    return f"./{str(folder).replace('$', '$$')}"


def _without_cluster_options(options: SubmitOptions) -> SubmitOptions:
    """Drop the project's defaults for a cluster, and refuse such an option that was given for this job."""
    for name in _CLUSTER_OPTIONS:
        if name in options.explicit and (name, options.nodes) != ("nodes", 1):
            raise CommandError(f"--{name} is for a cluster: add --on slurm, or leave it out")
    return dataclasses.replace(options, nodes=1, cores=None, memory=None, time=None, partition=None, sbatch=())


def _resources(options: SubmitOptions, backend: Backend) -> tuple[Resources, int | None]:
    """Return the request, and the ranks on each node: None for a single process, which needs no torchrun."""
    nproc, gpus = options.program.nproc, options.gpus
    if gpus is None:
        gpus = (nproc or 1) if backend.has_gpus(options.partition) else 0
    # A command starts its own ranks, and so runs once on each node.
    ranks = 1 if options.program.is_command or is_launcher(options.program.name) else max(1, gpus)
    if nproc is None and (ranks > 1 or options.nodes > 1):
        nproc = ranks
    request = Resources(
        nodes=options.nodes,
        gpus=gpus,
        cores=options.cores or (nproc if not gpus else None),  # A site's default is one core, or some for each GPU.
        memory_mib=options.memory,
        time_s=options.time or None,
        partition=options.partition or None,
        sbatch=list(options.sbatch),
    )
    return request, nproc


def _run_arguments(job: Job, program: Program, options: SubmitOptions) -> list[str]:
    """Return the arguments of the job's `relight run`."""
    ranks = [f"--nproc={program.nproc}"] if program.nproc else []
    words = program.words
    if program.name.startswith("-") and not program.interpreter:
        words.insert(program.is_module, "--")
    return [f"--dir={job.run.path}", *options.run_options, *ranks, *words]


def _resumable_run(path: Path) -> RunFolder:
    """Open the folder of an earlier run. Raises if a job or a process still uses it."""
    run = RunFolder.open(path)
    if last := next((job for job in jobs_of(run) if job.id), None):
        status = status_of(last)
        if not status.is_over:
            raise CommandError(f"{display_path(path)} is in use by job {last.id}. Cancel that, or name another folder.")
        # Its processes on other machines would count as alive for ever.
        if not status.state.ended and is_unended(run_state := read_run_state(run)):
            record_end(last, unrecorded_end(last, status.scheduler, run_state.steps))
    refuse_if_taken(path, read_run_state(run))
    return run
