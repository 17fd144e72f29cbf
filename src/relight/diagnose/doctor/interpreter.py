"""Asking a Python interpreter, in a child process, about itself, and to load torch and launch real kernels."""

import json
import os
import shutil
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from relight.diagnose.doctor import describe, probe
from relight.diagnose.doctor.facts import UnreadableInput
from relight.diagnose.doctor.load_errors import MAX_ERROR_CHARACTERS
from relight.util.errors import reason

_DESCRIBE_TIMEOUT_S = 60
_PROBE_TIMEOUT_S = 180

# `-c` puts the working folder on the path, where a checkout of torch or a json.py would shadow the real one.
_PREAMBLE = "import sys; sys.path[:] = [folder for folder in sys.path if folder]\n"


def find_interpreter(given: str) -> str:
    """Return the interpreter for a path, a command or an environment's folder. Links are not followed."""
    path = os.path.expanduser(given)
    if os.path.isdir(path):
        inside = (os.path.join(path, name) for name in ("bin/python", "Scripts/python.exe", "python.exe"))
        if found := next(filter(os.path.isfile, inside), None):
            return os.path.abspath(found)
        raise UnreadableInput(f"cannot inspect {given}: it is a folder with no bin/python")
    if not os.path.exists(found := shutil.which(path) or path):
        raise UnreadableInput(f"cannot inspect {given}: no such file")
    return os.path.abspath(found)


def description_of(python: str) -> dict[str, Any]:
    """Return what `describe.describe` returns in that interpreter. Raises UnreadableInput."""
    try:
        done = _run(python, describe, _DESCRIBE_TIMEOUT_S)
        return dict(json.loads(next(iter(_marked(done.stdout, describe.MARK)), "")))
    except OSError as error:
        raise UnreadableInput(f"cannot inspect {python}: {reason(error)}") from error
    except subprocess.TimeoutExpired as error:
        raise UnreadableInput(f"cannot inspect {python}: no answer in {_DESCRIBE_TIMEOUT_S} s") from error
    except ValueError as error:
        said = f" ({_last_line(done.stderr)})" if done.stderr.strip() else ""
        raise UnreadableInput(f"cannot inspect {python}: it is not a working Python 3.6 or newer{said}") from error


def run_probe(
    python: str,
    extensions: Sequence[str] = (),
    *,
    launch: bool = False,
    unset: str | None = None,
    timeout_s: float = _PROBE_TIMEOUT_S,
) -> dict[str, str]:
    """Run `probe.main` there, without the variable `unset`. Return each started step's error: empty if it passed.

    A crash or a hang is the error of the step in which it happened.
    """
    try:
        done = _run(python, probe, timeout_s, json.dumps([extensions, launch]), unset)
        output, ending = done.stdout, _ending(done)
    except subprocess.TimeoutExpired as error:
        output, ending = os.fsdecode(error.output or ""), f"no answer in {timeout_s:g} s"
    errors = {"torch": None, **dict(map(json.loads, _marked(output, probe.MARK)))}
    crash = {"torch": ending, probe.LAUNCH: ending}
    return {step: crash.get(step, "it crashes or hangs") if error is None else error for step, error in errors.items()}


def _run(
    python: str, module: ModuleType, timeout_s: float, given: str = "", unset: str | None = None
) -> subprocess.CompletedProcess[str]:
    command = [python, "-c", _PREAMBLE + Path(module.__file__ or "").read_text(encoding="utf-8")]
    variables = {name: value for name, value in os.environ.items() if name != unset}
    return subprocess.run(command, input=given, env=variables, capture_output=True, errors="replace", timeout=timeout_s)


def _ending(done: subprocess.CompletedProcess[str]) -> str:
    killed_by = f" ({signal.strsignal(-done.returncode)})" if -signal.NSIG < done.returncode < 0 else ""
    return f"Python ended with status {done.returncode}{killed_by}. {_last_line(done.stderr)}".strip()


def _marked(output: str, mark: str) -> list[str]:
    """Return the answers among whatever a sitecustomize or a wrapper script prints."""
    return [line.removeprefix(mark) for line in output.splitlines() if line.startswith(mark)]


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2][:MAX_ERROR_CHARACTERS]
