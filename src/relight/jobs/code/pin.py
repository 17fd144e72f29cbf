"""Copies a project into the run folder, so that later edits do not change what its job runs.

The job works in the copy. What git ignores, such as data, is linked there, so relative paths still lead to it.
"""

import dataclasses
import json
import os
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from relight.jobs.code.project import project_files
from relight.record.config import Program
from relight.record.folder import RUNS, RunFolder
from relight.util.errors import CommandError
from relight.util.files import display_path, read_json, replace_file
from relight.util.format import format_bytes, listed

_MAX_BYTES = 100 << 20
_MAX_ENTRIES = 20_000
_LISTING_WAIT_S = 60.0
_NEVER_LINKED = (".git", "__pycache__", RUNS.name)
_CONTENTS = ".relight-pinned.json"


@dataclass(frozen=True, kw_only=True)
class Pinned:
    """Where a job's code came from. The field names are written to disk."""

    source: str
    import_paths: list[str]  # folders of the copy that stand in for those on the submitter's `sys.path`


class Pin:
    """The files that `--pin-code` is going to copy. Raises CommandError if the program could not run in a copy."""

    def __init__(self, program: Program) -> None:
        self._program, self._cwd = program, Path(program.cwd or ".")
        self._root, files = project_files(self._cwd, _LISTING_WAIT_S)
        self._files = set(files)
        self._folders = {folder for file in (*files, self._relative(self._cwd) / "_") for folder in file.parents}
        self._links = list(self._uncopied())
        self._check_size()
        self._check_paths()

    def program_in(self, run: RunFolder) -> tuple[Program, Pinned]:
        """Return the program as it runs in the copy."""
        name, *arguments = (self.path_in(run, word) for word in (self._program.name, *self._program.arguments))
        cwd = str(run.code / self._relative(self._cwd))
        # An editable install or PYTHONPATH would lead back to the original.
        searched = filter(os.path.isabs, [*os.environ.get("PYTHONPATH", "").split(os.pathsep), *sys.path])
        folders = [self._relative(Path(folder)) for folder in dict.fromkeys(searched)]
        paths = [str(run.code / folder) for folder in folders if folder in self._folders]
        program = dataclasses.replace(self._program, name=name, arguments=arguments, cwd=cwd)
        return program, Pinned(source=str(self._root), import_paths=paths)

    def path_in(self, run: RunFolder, word: str) -> str:
        """Return a word such as PATH or --config=PATH, with the copy's path for the absolute one of a pinned file."""
        path = word if os.path.isabs(word) else word.partition("=")[2]
        is_pinned = os.path.isabs(path) and self._relative(Path(path)) in self._files
        return word.removesuffix(path) + str(run.code / self._relative(Path(path))) if is_pinned else word

    def links_outside(self, is_inside: Callable[[Path], bool]) -> list[Path]:
        """Return what is linked and not copied, and lies where the job cannot see it."""
        return sorted(name for name in self._links if not is_inside(self._root / name))

    def copy_to(self, run: RunFolder) -> None:
        """Make the copy, in place of an earlier job's. Files that such a job has written there stay. Raises OSError."""
        with suppress(OSError, ValueError, TypeError):
            earlier = set(read_json(run.code / _CONTENTS))
            for path in [path for path in run.code.rglob("*") if str(path.relative_to(run.code)) in earlier]:
                path.unlink()
        for folder in sorted(self._folders):
            (run.code / folder).mkdir(mode=0o700, exist_ok=True)
        links = [name for name in self._links if self._root / name != run.path and not os.path.lexists(run.code / name)]
        replace_file(run.code / _CONTENTS, json.dumps(list(map(str, [*self._files, *links]))))
        for name in links:
            (run.code / name).symlink_to(self._root / name)
        for name in self._files:
            (copy := run.code / name).unlink(missing_ok=True)
            if (original := self._root / name).is_symlink():
                target = self._relative(original.resolve())
                is_pinned = target in self._files or target in self._folders
                copy.symlink_to(run.code / target if is_pinned else original.resolve())
            else:
                shutil.copy2(original, copy)

    def _relative(self, path: Path) -> Path:
        return Path(os.path.relpath(path, self._root))

    def _uncopied(self) -> Iterator[Path]:
        for folder in self._folders:
            names = (folder / name for name in os.listdir(self._root / folder) if name not in _NEVER_LINKED)
            yield from (name for name in names if name not in self._files and name not in self._folders)

    def _check_size(self) -> None:
        sizes: Counter[str] = Counter()
        for file in self._files:
            sizes[file.parts[0]] += (self._root / file).lstat().st_size
        counts = Counter(name.parts[0] for name in (*self._files, *self._links))
        if sizes.total() > _MAX_BYTES:
            limit, found = format_bytes(_MAX_BYTES), format_bytes(sizes.total())
            largest = [f"{name} ({format_bytes(size)})" for name, size in sizes.most_common(3)]
        elif counts.total() > _MAX_ENTRIES:
            limit, found = f"{_MAX_ENTRIES} files", str(counts.total())
            largest = [f"{name} ({count})" for name, count in counts.most_common(3)]
        else:
            return
        raise CommandError(
            f"--pin-code copies at most {limit}, and {self._root} has {found}. The largest parts are "
            f"{listed(largest)}. Name data and outputs in .gitignore: they are then linked, and not copied."
        )

    def _check_paths(self) -> None:
        script = self._relative(self._cwd / self._program.name)
        if self._program.is_script and script not in self._files and script not in self._folders:
            where = display_path(self._cwd / self._program.name)
            raise CommandError(f"--pin-code would not copy {where}: git ignores it, or it is outside {self._root}")
        for path in (word.rpartition("=")[2] for word in self._program.words):
            if path.startswith("../") and self._relative(self._cwd / path).parts[:1] == ("..",):
                whole = os.path.normpath(self._cwd / path)
                raise CommandError(
                    f"under --pin-code the job works in a copy, where {path} is not {whole}. Write that."
                )
