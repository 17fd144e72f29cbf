"""Calling relight as a user does."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from support import SITE

CHECKOUT = Path(__file__).resolve().parents[2]
_INSTALLED = shutil.which("relight", path=Path(sys.executable).parent)
RELIGHT = [_INSTALLED] if _INSTALLED else [sys.executable, "-m", "relight"]
# The variables with which a script can import `support`.
WITH_SUPPORT = {"PYTHONPATH": os.pathsep.join([str(CHECKOUT / "tests"), os.environ.get("PYTHONPATH", "")])}
_DEADLINE_S = 180


def wait_until(condition, what):
    deadline = time.monotonic() + _DEADLINE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.01)
    return result


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def frames_in_relight(text):
    """Return the files of a printed traceback, Python's or IPython's, that lie in relight's package."""
    files = re.findall(r'(?m)^\s*File "?(.+?\.py)\b', text)
    assert files, f"there is no traceback in:\n{text}"
    package = Path(importlib.util.find_spec("relight").origin).resolve().parent
    return [file for file in files if Path(file).expanduser().resolve().is_relative_to(package)]


def confined(project, mounts, *arguments, **options):
    """relight in a mount namespace of its own, where a small tmpfs can be put anywhere."""
    if project.call(["unshare", "--map-root-user", "--mount", "true"]).returncode:
        pytest.skip("this system lets no process have its own mounts")
    command = ["unshare", "--map-root-user", "--mount", "sh", "-ec", f'{mounts}; exec "$@"', "sh", *RELIGHT, *arguments]
    return project.call(command, **options)


def _without_gloo(stdout):
    """torch 2.9 prints a line for each connection, and those of several ranks run into each other."""
    if not isinstance(stdout, str) or "[Gloo]" not in stdout:
        return stdout
    return re.sub(r"(?m)^(.*(\[Gloo\]|is connected to|peer ranks).*|\d*)\n", "", stdout)


class Project:
    def __init__(self, path):
        self.path = path
        self._started = []

    def write(self, source, name="train.py"):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(textwrap.dedent(source).lstrip("\n"))
        return name

    def line_of(self, text, name="train.py"):
        (number,) = [n for n, line in enumerate((self.path / name).read_text().splitlines(), 1) if text in line]
        return number

    def start(self, command, device="cpu", env=None, **options):
        environment = {**os.environ, "DEVICE": device, **(env or {})}
        paths = [str(SITE)] if device == "sim" else []
        paths += [os.path.abspath(each) for each in environment.get("PYTHONPATH", "").split(os.pathsep) if each]
        environment["PYTHONPATH"] = os.pathsep.join(paths)
        piped = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        options = {"cwd": self.path, "start_new_session": True, **piped, **options}
        self._started.append(subprocess.Popen([str(word) for word in command], env=environment, **options))
        return self._started[-1]

    def finish(self, process, input=None):
        stdout, stderr = process.communicate(input, timeout=_DEADLINE_S)
        return subprocess.CompletedProcess(process.args, process.returncode, _without_gloo(stdout), stderr)

    def call(self, command, input=None, **options):
        if input is not None:
            options["stdin"] = subprocess.PIPE
        return self.finish(self.start(command, **options), input)

    def relight(self, *arguments, **options):
        return self.call([*RELIGHT, *arguments], **options)

    def python(self, *arguments, **options):
        return self.call([sys.executable, *arguments], **options)

    def report(self, *arguments):
        result = self.relight("report", "--json", *arguments)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def end_processes(self):
        for process in self._started:
            if process.poll() is None:
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
                process.kill()
                process.wait()
