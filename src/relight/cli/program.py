"""Working out what the words after `relight run` stand for: a script, a module, or any other command."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from relight.cli.errors import CliError
from relight.record.config import Program

_PYTHON = r"python(3(\.\d+t?)?)?"
_PLAIN_OPTIONS = r"-[bBdEIOPqRsuv]*"  # those that take no value, and leave Python to run a script and exit
_PROBE = (
    "import sys, importlib.util as u; print(sys.version_info >= (3, 10), bool(u.find_spec('torch')), sys.executable)"
)
_PROBE_WAIT_S = 60.0
_HEAD_BYTES = 256


def program_of(name: str, arguments: Sequence[str], *, is_module: bool, runs_here: bool = True) -> Program:
    """Return the program. Raises CliError if it cannot be run. A job's own environment may have other commands."""
    program = Program(name=name, is_module=is_module, arguments=arguments, cwd=os.getcwd())
    if is_module or _is_script(name):
        if not is_module:
            check_script(name)
        return replace(program, python=python_with_torch())
    if re.match(r"[A-Za-z_]\w*=", name) and arguments and not os.path.exists(name):  # as in `NAME=value python ...`
        return replace(program, name="env", arguments=[name, *arguments], is_command=True)
    if not shutil.which(name) and os.path.isfile(name):
        name = os.path.join(os.curdir, name) if os.sep not in name else name
    if runs_here or os.path.exists(name):
        _check_command(name)
    command = replace(program, name=name, is_command=True)
    return (_script_of(command) if runs_here and re.fullmatch(_PYTHON, os.path.basename(name)) else None) or command


def check_script(script: str) -> None:
    """Raise CliError, with a hint for the common mistakes, if Python could not run `script`."""
    if not os.path.exists(script):
        raise CliError(f"cannot run {script}: no such file")
    if not os.access(script, os.R_OK):
        raise CliError(f"cannot run {script}: Permission denied")
    if os.path.isdir(script) and not os.path.exists(os.path.join(script, "__main__.py")):
        raise CliError(f"cannot run {script}: it is a folder with no __main__.py")
    if script.endswith(".ipynb"):
        raise CliError(f"cannot run {script}: it is a notebook. Export it with `jupyter nbconvert --to script`.")


def _is_script(name: str) -> bool:
    """Return whether the word names something for relight's own Python, and no other program."""
    if os.path.isdir(name):  # A folder here may have the name of a command, as a library's clone has.
        return os.path.exists(os.path.join(name, "__main__.py")) or not shutil.which(name)
    if name.endswith((".py", ".ipynb")):
        return os.path.exists(name) or not shutil.which(name)
    if not os.path.exists(name) or name.endswith(".sh"):
        return False
    if not os.path.isfile(name) or not (head := _head_of(name)).startswith((b"#!", b"\x7fELF")):
        return True
    interpreter = os.fsdecode(head[2:].partition(b"\n")[0]).strip()
    is_another_python = os.path.isfile(interpreter) and os.path.dirname(interpreter) != os.path.dirname(sys.executable)
    is_python = head.startswith(b"#!") and "python" in interpreter
    return zipfile.is_zipfile(name) or (is_python and not (is_another_python and os.access(name, os.X_OK)))


def _check_command(name: str) -> None:
    if not os.path.exists(name) and not shutil.which(name):
        raise CliError(f"cannot run {name}: no such file{'' if os.sep in name else ', and no such command on PATH'}")
    path = shutil.which(name)
    if path is None or (os.access(path, os.R_OK) and not _head_of(path).startswith((b"#!", b"\x7fELF"))):
        why = "it is not executable" if path is None else "its first line names no interpreter"
        raise CliError(f"cannot run {name}: {why}. If it is a shell script: relight run bash {name}")
    interpreter = os.fsdecode(next(iter(re.findall(rb"^#![ \t]*([^ \t\n]+)", _head_of(path))), b""))
    if interpreter and not os.path.exists(interpreter):
        hint = " The file has the line ends of Windows." if interpreter.endswith("\r") else ""
        raise CliError(f"cannot run {name}: its interpreter {interpreter!r} does not exist.{hint}")


def _head_of(path: str) -> bytes:
    with suppress(OSError), open(path, "rb") as file:
        return file.read(_HEAD_BYTES)
    return b""


def _script_of(command: Program) -> Program | None:
    """Return the script or module of `python [OPTIONS] ...`, which relight can then run as its own trainer."""
    words, options = list(command.arguments), []
    while words and (found := re.fullmatch(rf"({_PLAIN_OPTIONS})(?:([WXm])(.*))?", words[0])) and words[0] != "-":
        plain, letter, attached = found.groups()
        words[:1] = [attached] if attached else []
        options += [plain] if plain != "-" else []
        if letter == "m":
            break
        options += [f"-{letter}", *(words.pop(0) for _ in words[:1])] if letter else []
    else:
        letter = None
    if not words or words[0].startswith("-") or not (python := _executable_of(command.name)):
        return None
    if letter != "m":
        check_script(words[0])
    python = None if python == sys.executable else python
    fields = {"name": words[0], "arguments": words[1:], "interpreter": [command.name, *options], "python": python}
    return replace(command, is_command=False, is_module=letter == "m", **fields)  # type: ignore[arg-type]


def _executable_of(python: str, *, with_torch: bool = False) -> str | None:
    """Return the path of that interpreter, or None if relight cannot run in it."""
    if (path := shutil.which(python)) == sys.executable or path is None:
        return path
    with suppress(OSError, subprocess.SubprocessError, ValueError):
        probe = subprocess.run(
            [path, "-c", _PROBE], stdin=subprocess.DEVNULL, capture_output=True, timeout=_PROBE_WAIT_S
        )
        is_new, has_torch, executable = os.fsdecode(probe.stdout).rstrip("\n").rpartition("\n")[2].split(" ", 2)
        return executable if is_new == "True" and (has_torch == "True" or not with_torch) else None
    return None


def python_with_torch() -> str | None:
    """Return the active environment's Python if that has torch and relight's own has none, as under pipx."""
    if importlib.util.find_spec("torch") is not None:
        return None
    found = _executable_of("python", with_torch=True) or _executable_of("python3", with_torch=True)
    return None if found == sys.executable else found
