"""Finds the project that a folder belongs to, and lists its files as git would, also where there is no repository."""

import os
import subprocess
import tempfile
from pathlib import Path

from relight.record.folder import RunFolder
from relight.util.errors import CommandError


def project_files(cwd: Path, timeout_s: float) -> tuple[Path, list[Path]]:
    """Return the project's root, and its files that git does not ignore, relative to it. Run folders are left out.

    The root is that of the repository, or else `cwd`. Raises CommandError without git, or after `timeout_s`.
    """
    top = os.fsdecode(_git(cwd, ["rev-parse", "--show-toplevel"], timeout_s).stdout.removesuffix(b"\n"))
    if top and (cwd.samefile(top) or _git(cwd, ["check-ignore", "--quiet", "."], timeout_s).returncode):
        root = Path(top)
        files = _listed(root, [], timeout_s)
    else:
        with tempfile.TemporaryDirectory() as empty:
            _git(cwd, ["init", "--bare", empty], timeout_s)
            root, files = cwd, _listed(cwd, [f"--git-dir={empty}", "--work-tree=."], timeout_s)
    header = RunFolder(root).header.name
    runs = {file.parent for file in files if file.name == header and RunFolder(root / file.parent).events.exists()}
    return root, [file for file in files if runs.isdisjoint(file.parents[:-1])]


def _listed(folder: Path, options: list[str], timeout_s: float) -> list[Path]:
    done = _git(folder, [*options, "ls-files", "-z", "--cached", "--others", "--exclude-standard"], timeout_s)
    if done.returncode:
        raise CommandError(f"git cannot list the files of {folder}: {os.fsdecode(done.stderr).strip()}")
    files = []
    for name in dict.fromkeys(map(os.fsdecode, filter(None, done.stdout.split(b"\0")))):
        if (path := folder / name).is_symlink() or path.is_file():
            files.append(Path(name))
        elif (path / ".git").exists():  # A submodule, or another repository inside.
            files += [name / inner for inner in _listed(path, [], timeout_s)]
    return files


def _git(folder: Path, words: list[str], timeout_s: float) -> "subprocess.CompletedProcess[bytes]":
    try:
        return subprocess.run(["git", *words], cwd=folder, capture_output=True, timeout=timeout_s)
    except FileNotFoundError as error:
        raise CommandError("git is not on the PATH, and relight needs it to read .gitignore") from error
    except subprocess.TimeoutExpired as error:
        raise CommandError(f"git has not listed the files of {folder} in {timeout_s:.0f} s") from error
