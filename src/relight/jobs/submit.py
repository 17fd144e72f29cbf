"""Turns what the user asked for into a job in a back end's hands. If that fails, nothing is left behind."""

import dataclasses
import os
import shutil
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from relight.jobs.backends.base import Backend, UnconfirmedSubmission
from relight.jobs.backends.kubernetes import volume
from relight.jobs.backends.kubernetes.backend import find_namespace
from relight.jobs.backends.registry import BACKENDS
from relight.jobs.backends.slurm.options import settings_from_sbatch
from relight.jobs.code.changes import source_files
from relight.jobs.code.pin import Pin
from relight.jobs.envs.build import build, plan_runtime
from relight.jobs.finalize import is_unended, record_end
from relight.jobs.job import Job, Spec, jobs_of, next_job
from relight.jobs.provenance import git_state
from relight.jobs.request import PodOptions, Resources
from relight.jobs.status import status_of, unrecorded_end
from relight.jobs.unfinished import unfinished_run_in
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
from relight.util.format import listed


@dataclasses.dataclass(frozen=True, kw_only=True)
class SubmitOptions:
    """The options of `relight job submit`, under their own names."""

    program: Program
    folder: Path | None = None
    resume: bool = False
    run_options: Sequence[str] = ()  # those of `relight run`, other than --dir and --nproc
    explicit: Collection[str] = ()  # the options that were given for this job, and are no default of the project's
    on: str = "local"
    nodes: int = 1
    gpus: int | None = None
    gpu_type: str | None = None
    cores: int | None = None
    memory: int | None = None  # in MiB
    time: int | None = None  # in seconds
    partition: str | None = None
    sbatch: Sequence[str] = ()
    image: str | None = None
    volume: tuple[str, str] | None = None  # the claim and the path
    namespace: str | None = None
    label: Sequence[tuple[str, str]] = ()
    pod_template: Path | None = None
    pin_code: bool = False
    requirements: Path | None = None
    container: Path | None = None
    stage: str | None = None
    stage_dir: str | None = None
    no_verify: bool = False
    mirror: str | None = None
    notify: Sequence[str] = ()


def dry_run(options: SubmitOptions) -> str:
    """Return the script that `submit` would start."""
    backend, spec, pin = _plan(options)
    path = _folder(options, spec, pin) or _runs(spec) / f"{Path(spec.program.title).stem}-N"
    job = next_job(RunFolder(path.absolute()))
    if why := _why_unreachable(spec, options):
        say(f"relight: warning: {why}")
    spec = _placed(spec, job, pin)
    return backend.script(job, spec, _run_arguments(job, spec.program, options))


def submit(options: SubmitOptions) -> Job:
    """Make the job's folder and hand the job to its back end. Raises CommandError or RecordError."""
    backend, spec, pin = _plan(options)
    if spec.request.pods:
        find_namespace(spec.request.pods)  # Without the cluster or the claim, the paths do not matter.
    if why := _why_unreachable(spec, options):
        raise CommandError(why)
    path, runs = _folder(options, spec, pin), _runs(spec)
    earlier = _resumable_run(path) if path and RunFolder(path).header.exists() else None
    if spec.mirror:
        from relight.s3.mirror import Mirror  # Needs the s3 extra.

        if (index := Mirror(Location.parse(spec.mirror)).check(earlier)) and index.checkpoints:
            say(f"relight: {spec.mirror} holds this run up to step {index.checkpoints[0].step}.")
    if not spec.request.pods:
        try:
            build(spec.runtime)
        except CommandError as error:
            raise CommandError(f"{error}, so nothing was submitted") from error
    is_new = not (path and path.exists())
    with explain_os_error(f"cannot write to {display_path(path or runs)}", "Name another with --dir."):
        run = earlier or (RunFolder.create(path) if path else RunFolder.create_numbered(runs, spec.program.title))
        job = next_job(run)
        job.create(spec := _placed(spec, job, pin))
    events_size = run.events.stat().st_size if run.events.exists() else 0
    EventWriter(run).queued()
    try:
        if pin:
            pin.copy_to(run)
        else:
            job.write_sources(source_files(options.program))
        backend.submit(job, spec, _run_arguments(job, spec.program, options))
    except UnconfirmedSubmission:
        raise
    except (CommandError, OSError) as error:
        shutil.rmtree(run.path if is_new else job.path, ignore_errors=True)
        with suppress(OSError):
            os.truncate(run.events, events_size)
        raise CommandError(str(error) if isinstance(error, CommandError) else f"cannot submit: {error}") from error
    if earlier and not options.folder:
        say("relight: the job goes on with this command's unfinished run. To start anew, name a new folder with --dir.")
    if spec.request.pods and pin and (unseen := pin.links_outside(spec.request.pods.holds)):
        say(f"relight: warning: the pods will not see what git ignores outside the volume: {listed(unseen)}.")
    if spec.request.pods and options.gpus is None:
        say("relight: the job asks for no GPU. On Kubernetes that takes --gpus.")
    return job


def _plan(options: SubmitOptions) -> tuple[Backend, Spec, Pin | None]:
    """Check the options, and fill in what they leave open. Builds and writes nothing."""
    backend = BACKENDS[options.on]()
    if options.on == "slurm":
        options = dataclasses.replace(options, **settings_from_sbatch(vars(options)))
    options = _for_backend(options, backend)
    request, nproc = _resources(options, backend)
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
    with explain_os_error("--pin-code cannot read the project"):
        return backend, spec, Pin(spec.program) if options.pin_code else None


def _runs(spec: Spec) -> Path:
    """Return the folder of numbered runs, which pods see only if it is on their volume."""
    pods = spec.request.pods
    return pods.path / RUNS if pods and not pods.holds(RUNS) else RUNS


def _folder(options: SubmitOptions, spec: Spec, pin: Pin | None) -> Path | None:
    """Return the run's folder, or None if it gets a new numbered one."""
    if options.folder or not options.resume:
        return options.folder
    return unfinished_run_in(_runs(spec), spec, pin)


def _why_unreachable(spec: Spec, options: SubmitOptions) -> str | None:
    run, pods = options.folder or _runs(spec) / "new", spec.request.pods
    return volume.why_unreachable(pods, spec, run, is_pinned=options.pin_code) if pods else None


def _placed(spec: Spec, job: Job, pin: Pin | None) -> Spec:
    """Fill in what depends on the job's folder."""
    if pin:
        program, pinned = pin.program_in(job.run)
        requirements = spec.runtime.requirements and pin.path_in(job.run, spec.runtime.requirements)
        runtime = dataclasses.replace(spec.runtime, requirements=requirements)
        spec = dataclasses.replace(spec, program=program, pinned=pinned, runtime=runtime)
    return volume.in_pods(spec.request.pods, job, spec) if spec.request.pods else spec


def _literal(folder: Path) -> str:
    """Escape a folder for --stage-dir: a bucket's names are text, and no variables."""
    return f"./{str(folder).replace('$', '$$')}"


def _for_backend(options: SubmitOptions, backend: Backend) -> SubmitOptions:
    """Drop the project's defaults for other back ends, and refuse such an option that was given for this job."""
    unset: dict[str, Any] = {}
    for field in dataclasses.fields(options):
        takers = [f"--on {name}" for name, other in BACKENDS.items() if field.name in other().options]
        if takers and field.name not in backend.options:
            if field.name in options.explicit and getattr(options, field.name) != field.default:
                what = "is for a cluster" if options.on == "local" else f"is not for --on {options.on}"
                verb = "add" if options.on == "local" else "use"
                raise CommandError(
                    f"--{field.name.replace('_', '-')} {what}: {verb} {' or '.join(takers)}, or leave it out"
                )
            unset[field.name] = field.default
    return dataclasses.replace(options, **unset)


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
        gpu_type=options.gpu_type,
        cores=options.cores or (nproc if not gpus else None),  # A site's default is one core, or some for each GPU.
        memory_mib=options.memory,
        time_s=options.time or None,
        partition=options.partition or None,
        sbatch=list(options.sbatch),
    )
    if "image" in backend.options:  # A pod has the cores that are free, and a guess here would only hold it down.
        request = dataclasses.replace(request, cores=options.cores, pods=_pod_options(options))
    return request, nproc


def _pod_options(options: SubmitOptions) -> PodOptions:
    if not options.image:
        raise CommandError("--on kubernetes needs --image: one that has python3 and torch")
    if not options.volume:
        raise CommandError("--on kubernetes needs --volume CLAIM:PATH, a shared volume for the code and the run folder")
    return PodOptions(
        image=options.image,
        claim=options.volume[0],
        path=options.volume[1],
        namespace=options.namespace or None,
        labels=dict(options.label),
        template=str(options.pod_template.absolute()) if options.pod_template else None,
    )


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
