"""Builds a job's environment without root: a cached virtual environment on top of the submitter's or an image's.

What lies below stays visible, so that torch is not downloaded again. The requirements come first on the path.
"""

import dataclasses
import functools
import hashlib
import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from relight.diagnose.text import decode
from relight.jobs.envs.image import image_version, unpack, unpacked_folder
from relight.jobs.envs.python_env import ENTRY, Runtime
from relight.jobs.notifying import job_notifies
from relight.jobs.provenance import package_versions
from relight.jobs.user_dirs import cache_home
from relight.util.console import say
from relight.util.entrypoints import PACKAGE
from relight.util.errors import CommandError, explain_os_error
from relight.util.files import display_path
from relight.util.leases import leased

_OLDEST_PYTHON = [3, 10]
_READY = "relight-ready"
_DESCRIBE = """
import importlib.util, json, site, sys
folders = site.getsitepackages() + [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)
print(json.dumps({"version": sys.version_info[:2], "sites": folders, "pip": bool(importlib.util.find_spec("pip"))}))
"""
_NESTED_FILE = r"(?m)^\s*(?:-r|-c|--requirement|--constraint)[\s=]*(\S+)"
_LOCAL_PATH = r"(?m)^\s*(?:(?:-e|--editable|-f|--find-links)[\s=]*)?(\.[^\s\[]*|[\w-]+/[^\s\[]*|\S+\.whl)"


def plan_runtime(requirements: Path | None, image: Path | None) -> Runtime:
    """Choose the environment's folder, named by a hash of all that goes into it. Builds nothing."""
    if requirements is None and image is None:
        return Runtime()
    program = (shutil.which("apptainer") or shutil.which("singularity")) if image else None
    if image and not image.exists():
        hint = "To get one from a registry: apptainer pull image.sif docker://NAME"
        raise CommandError(f"there is no image {image}. {hint}")
    if image and not program:
        raise CommandError("--container needs apptainer on the PATH. Many sites offer it by `module load apptainer`.")
    facts = [*_image_facts(image)] if image else [sys.executable, sys.version, package_versions()]
    facts += _requirements_facts(requirements, set()) if requirements else []
    overlay = cache_home() / "environments" / hashlib.sha256(os.fsencode(repr(facts))).hexdigest()[:16]
    return Runtime(
        python=str(overlay / "bin/python"),
        entry=str(overlay / "relight/relight/jobs/entry.py" if image else ENTRY),
        overlay=str(overlay),
        requirements=str(requirements.absolute()) if requirements else None,
        image=str(image.absolute()) if image else None,
        container_program=program,
        unpacked_image=unpacked_folder(image) if image else None,
    )


def build(runtime: Runtime) -> None:
    """Build the environment unless it is cached. This happens at submission: a node often reaches no package index."""
    unpack(runtime)
    if runtime.overlay is None or Path(runtime.overlay, _READY).exists():
        return
    overlay = Path(runtime.overlay)
    waiting = functools.cache(lambda: say("relight: waiting for another submit that builds the same environment."))
    explained = explain_os_error(f"cannot build {overlay}", "XDG_CACHE_HOME names another place.")
    with explained, leased(overlay.with_suffix(".lock"), waiting):
        if not (overlay / _READY).exists():
            say(f"relight: building the job's environment in {overlay}")
            _build_anew(runtime, overlay)


def _build_anew(runtime: Runtime, overlay: Path) -> None:
    shutil.rmtree(overlay, ignore_errors=True)
    overlay.mkdir(mode=0o700)
    try:
        _fill(runtime, overlay)
    except BaseException:
        shutil.rmtree(overlay, ignore_errors=True)
        raise
    (overlay / _READY).touch()


def _fill(runtime: Runtime, overlay: Path) -> None:
    # -s: the home folder is mounted in a container, and the packages in it are for another Python.
    base = ["python3", "-s"] if runtime.image else [sys.executable]
    below = _describe(runtime, base)
    if below["version"] < _OLDEST_PYTHON:
        version = ".".join(map(str, below["version"]))
        raise CommandError(f"the image has Python {version}, and relight needs 3.10 or newer")
    options = ["--without-pip"] if below["pip"] else []
    _call(runtime, [*base, "-m", "venv", *options, str(overlay)], "making the environment")
    sites, wanted = below["sites"], ["-r", runtime.requirements] if runtime.requirements else []
    if runtime.image:  # relight itself is plain Python, but what it depends on has to fit the image.
        shutil.copytree(PACKAGE, overlay / "relight/relight", ignore=shutil.ignore_patterns("__pycache__"))
        sites, wanted = [str(overlay / "relight"), *sites], [*wanted, *_own_dependencies()]
    lines = "".join(f"import site; site.addsitedir({folder!a})\n" for folder in sites)
    next(overlay.glob("lib/python*/site-packages")).joinpath("zz-relight-below.pth").write_text(lines)
    pip = [runtime.python, "-m", "pip", "install", "--disable-pip-version-check", "--no-input", "--no-user"]
    _call(runtime, [*pip, *wanted], "pip")


def _describe(runtime: Runtime, python: list[str]) -> Any:
    command = dataclasses.replace(runtime, overlay=None).entered([*python, "-c", _DESCRIBE], [], gpus=False)
    done = subprocess.run(command, cwd="/", stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    if done.returncode:
        raise CommandError(f"cannot run {python[0]}{' in the image' if runtime.image else ''}: {done.stderr.strip()}")
    return json.loads(done.stdout.splitlines()[-1])


def _call(runtime: Runtime, command: list[str], what: str) -> None:
    folders = [os.getcwd(), os.path.dirname(runtime.requirements or "")]
    # Standard output is for the job's id alone.
    if subprocess.run(runtime.entered(command, folders, gpus=False), stdin=subprocess.DEVNULL, stdout=2).returncode:
        raise CommandError(f"{what} failed, as it says above")


def _own_dependencies() -> list[str]:
    """Return relight's requirements. Their markers are left for pip, which knows the image's Python."""
    lines = importlib.metadata.requires("relight") or ()
    return [line for line in lines if "extra" not in str(Requirement(line).marker)] + ["apprise"] * job_notifies()


def _image_facts(image: Path) -> Iterator[object]:
    yield image_version(image)
    yield from ["apprise"] * job_notifies()
    yield from (hashlib.sha256(path.read_bytes()).digest() for path in sorted(PACKAGE.rglob("*.py")))


def _requirements_facts(file: Path, seen: set[Path]) -> list[object]:
    seen.add(file.resolve())
    with explain_os_error(f"cannot read {display_path(file)}"):
        content = file.read_bytes()
    text = "".join(decode(content))
    # The same words name another package in another folder, or once the wheel has been built again.
    paths = map(Path, re.findall(_LOCAL_PATH, text))
    facts: list[object] = [
        content,
        *((str(path.absolute()), path.is_file() and path.stat().st_mtime) for path in paths),
    ]
    for nested in (file.parent / name for name in re.findall(_NESTED_FILE, text) if "://" not in name):
        facts += [] if nested.resolve() in seen else _requirements_facts(nested, seen)
    return facts
