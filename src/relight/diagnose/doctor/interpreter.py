"""Asking a Python interpreter, in a child process, about itself and to launch real kernels."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

from relight.diagnose.doctor import describe
from relight.diagnose.doctor.facts import KernelTest, UnreadableInput
from relight.util.errors import reason

_DESCRIBE_TIMEOUT_S = 60
_LAUNCH_TIMEOUT_S = 180
_MAX_ERROR_CHARACTERS = 400

# `-c` puts the working folder on the path, where a checkout of torch or a json.py would shadow the real one.
_PREAMBLE = "import sys; sys.path[:] = [folder for folder in sys.path if folder]\n"

# One op each for torch's own kernels, cuBLAS and cuDNN. It has to run on torch 1.0 too.
_LAUNCH_MARK = "relight-launch:"
_LAUNCH = f"""
try:
    import torch
    torch.cuda.init()
    for index in range(max(1, torch.cuda.device_count())):
        x = torch.ones(4, 4, device="cuda:%d" % index) + 1
        total = torch.nn.functional.conv2d(x.mm(x).view(1, 1, 4, 4), x.view(1, 1, 4, 4)).item()
        if abs(total - 512) > 1:
            raise RuntimeError("GPU %d computed %r instead of 512" % (index, total))
    outcome = "ok"
except Exception as error:
    outcome = "%s: %s" % (type(error).__name__, " ".join(str(error).strip().split("\\n\\n")[0].split()))
print("\\n{_LAUNCH_MARK}" + outcome.encode("ascii", "replace").decode())
"""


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
        done = _run(python, Path(describe.__file__).read_text(encoding="utf-8"), _DESCRIBE_TIMEOUT_S)
        return dict(json.loads(_marked(done.stdout, describe.MARK)))
    except OSError as error:
        raise UnreadableInput(f"cannot inspect {python}: {reason(error)}") from error
    except subprocess.TimeoutExpired as error:
        raise UnreadableInput(f"cannot inspect {python}: no answer in {_DESCRIBE_TIMEOUT_S} s") from error
    except ValueError as error:
        said = f" ({_last_line(done.stderr)})" if done.stderr.strip() else ""
        raise UnreadableInput(f"cannot inspect {python}: it is not a working Python 3.6 or newer{said}") from error


def launch_kernels(python: str, timeout_s: float = _LAUNCH_TIMEOUT_S) -> KernelTest:
    """Import torch in that interpreter and compute on every visible GPU. A crash or a hang is an outcome too."""
    try:
        done = _run(python, _LAUNCH, timeout_s)
    except subprocess.TimeoutExpired:
        return KernelTest(error=f"no answer in {timeout_s:g} s")
    outcome = _marked(done.stdout, _LAUNCH_MARK)
    if outcome == "ok":
        return KernelTest(error=None)
    died = f"Python ended with status {done.returncode}. {_last_line(done.stderr)}".strip()
    return KernelTest(error=outcome[:_MAX_ERROR_CHARACTERS] or died)


def _run(python: str, source: str, timeout_s: float) -> subprocess.CompletedProcess[str]:
    command = [python, "-c", _PREAMBLE + source]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=timeout_s)


def _marked(output: str, mark: str) -> str:
    """Return the answer among whatever a sitecustomize or a wrapper script prints."""
    return next((line.removeprefix(mark) for line in output.splitlines() if line.startswith(mark)), "")


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2][:_MAX_ERROR_CHARACTERS]
