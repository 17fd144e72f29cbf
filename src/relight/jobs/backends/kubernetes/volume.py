"""Puts what a job needs on its volume. The submitter has to mount that at the same path as the pods."""

import dataclasses
import os
from pathlib import Path

from relight.jobs.backends.kubernetes.manifests import PYTHON
from relight.jobs.envs.build import build, plan_runtime
from relight.jobs.envs.library_copy import LibraryCopy
from relight.jobs.envs.python_env import Runtime
from relight.jobs.job import Job, Spec
from relight.jobs.request import PodOptions
from relight.record.config import Program
from relight.util.errors import explain_os_error
from relight.util.files import display_path


def why_unreachable(pods: PodOptions, spec: Spec, run: Path, *, is_pinned: bool) -> str | None:
    """Return why the pods would not find the job's files, or None if they will."""
    if not os.path.isdir(pods.path):
        return f"there is no {pods.path} here. Submit from a machine that mounts {pods.claim} there, as the pods will."
    outside = f"is not on the volume, at {pods.path}, so the pods would not see it."
    if not pods.holds(run.absolute().parent):
        return f"the run folder {display_path(run)} {outside} Name one inside it with --dir."
    cwd = spec.program.cwd or "."
    script = [spec.program.name] if spec.program.is_script else []
    # An absolute path may be one of the image's.
    named = [word for word in spec.program.words if not os.path.isabs(word) and os.path.isfile(word)]
    for file in [] if is_pinned else filter(None, [*script, *named, spec.runtime.requirements]):
        if not pods.holds(os.path.join(cwd, file)) or not (os.path.isabs(file) or pods.holds(cwd)):
            return f"{display_path(file)} {outside} Submit from a folder on the volume, or add --pin-code."
    return None


def in_pods(pods: PodOptions, job: Job, spec: Spec) -> Spec:
    """Return the spec with the Python and the working directory that the pods have."""
    runtime = Runtime(python=PYTHON, entry=str(library_copy(job, spec).entry))
    if requirements := spec.runtime.requirements:
        overlay, python = str(job.environment), str(job.environment / "bin/python")
        runtime = dataclasses.replace(runtime, python=python, overlay=overlay, requirements=requirements)
    return dataclasses.replace(spec, runtime=runtime, program=program_in_pods(pods, spec.program))


def program_in_pods(pods: PodOptions, program: Program) -> Program:
    return program if pods.holds(program.cwd or ".") else dataclasses.replace(program, cwd=pods.path)


def library_copy(job: Job, spec: Spec) -> LibraryCopy:
    return LibraryCopy(cache_of(job), with_s3=bool(spec.stage or spec.mirror))


def build_in_pod(job: Job) -> None:
    """Build the environment for `--requirements` on top of this Python, unless it is cached. Raises CommandError."""
    with explain_os_error("cannot build the job's environment"):
        planned = plan_runtime(Path(job.spec.runtime.requirements or ""), None)
        overlay = cache_of(job) / f"environment-{Path(planned.overlay or '').name}"
        build(dataclasses.replace(planned, overlay=str(overlay), python=str(overlay / "bin/python")))
        job.environment.unlink(missing_ok=True)
        job.environment.symlink_to(overlay)


def cache_of(job: Job) -> Path:
    """Return the folder for what the job shares with the runs beside it."""
    return job.run.path.parent / ".relight"
