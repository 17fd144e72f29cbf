"""Unpacks an Apptainer image into a cached folder, so that it outlasts the signal that stops a job.

Apptainer serves a packed image through a FUSE process. Slurm sends SIGTERM to every process of a job, and that one dies
of it: Python and torch then vanish under the training that is about to save.
"""

import functools
import hashlib
import os
import re
import shutil
import subprocess
from pathlib import Path

from relight.jobs.envs.python_env import Runtime
from relight.jobs.user_dirs import cache_home
from relight.util.console import say
from relight.util.errors import CommandError, explain_os_error
from relight.util.files import display_path
from relight.util.leases import leased


def image_version(image: Path) -> tuple[str, int, int]:
    return str(image.resolve()), image.stat().st_size, image.stat().st_mtime_ns


def unpacked_folder(image: Path) -> str | None:
    """Return where the image is to be unpacked, or None for one that is a folder already."""
    name = hashlib.sha256(os.fsencode(repr(image_version(image)))).hexdigest()[:16]
    return None if image.is_dir() else str(cache_home() / "images" / name)


def unpack(runtime: Runtime) -> None:
    """Unpack the runtime's image unless it is cached. If that fails, warn: the job then runs the packed image."""
    image, program, unpacked = runtime.image, runtime.container_program, runtime.unpacked_image
    if not (image and program and unpacked) or os.path.isdir(unpacked):
        return
    folder, shown = Path(unpacked), display_path(image)
    waiting = functools.cache(lambda: say(f"relight: waiting for another submit that unpacks {shown}."))
    try:
        with explain_os_error(f"cannot write to {folder.parent}"), leased(folder.with_suffix(".lock"), waiting):
            if not folder.exists():
                say(f"relight: unpacking {shown} into {folder}, once.")
                _unpack_anew(program, image, folder)
    except CommandError as error:
        say(
            f"relight: warning: {shown} could not be unpacked: {error}. The job runs it as it is, and may crash before "
            "it has saved at a preemption or a plain scancel. XDG_CACHE_HOME names another place to unpack it."
        )


def _unpack_anew(program: str, image: str, folder: Path) -> None:
    scratch = folder.with_suffix(".partial")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(mode=0o700)
    try:
        # --fix-perms: or the user could not delete it. /tmp, where it would be unpacked first, is often too small.
        build = [program, "--quiet", "build", "--sandbox", "--fix-perms", str(scratch / "root"), image]
        _call(build, {f"{os.path.basename(program).upper()}_TMPDIR": str(scratch)})
        trial = Runtime(image=image, container_program=program, unpacked_image=str(scratch / "root"))
        _call(trial.entered(["/bin/sh", "-c", ":"], [], gpus=False), {})  # A site may forbid folders, or the underlay.
        (scratch / "root").rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _call(command: list[str], variables: dict[str, str]) -> None:
    environment = os.environ | variables
    done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    if done.returncode:
        said = re.findall(r"(?:ERROR|FATAL) *: *(.*)", done.stderr) or [f"exit code {done.returncode}"]
        raise CommandError(said[-1].rstrip(" ."))
