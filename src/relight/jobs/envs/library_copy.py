"""Copies relight and its libraries to where an image's own Python can run them, with no package index.

Only relight's own processes have the copy on their path. The script keeps the image's packages.
"""

import hashlib
import importlib.metadata
import os
import shutil
import tempfile
from pathlib import Path

from packaging.requirements import Requirement

from relight.jobs.envs.python_env import ENTRY
from relight.jobs.notifying import job_notifies
from relight.record.folder import make_folder_of_runs
from relight.util.console import say
from relight.util.entrypoints import PACKAGE
from relight.util.errors import CommandError
from relight.util.files import display_path

_MARK = "relight-libraries"  # entry.py looks for it


class LibraryCopy:
    """A folder in `cache`, named by a hash of what it holds."""

    def __init__(self, cache: Path, *, with_s3: bool) -> None:
        self._libraries: dict[str, importlib.metadata.Distribution] = {}
        for extra in ("", *["s3"] * with_s3, *["notify"] * job_notifies()):
            self._add_requirements("relight", extra)
        self._own = sorted(path for path in PACKAGE.rglob("*") if path.is_file() and path.suffix != ".pyc")
        digest = hashlib.sha256(repr([(name, each.version) for name, each in self._libraries.items()]).encode())
        for path in self._own:
            digest.update(path.read_bytes())
        self._folder = cache / f"relight-{digest.hexdigest()[:16]}"
        self.entry = self._folder / ENTRY.relative_to(PACKAGE.parent)

    def make(self) -> None:
        """Make the copy unless it is there. Raises OSError or CommandError."""
        if self._folder.exists():
            return
        say(f"relight: copying relight for the pods to {display_path(self._folder)}")
        make_folder_of_runs(self._folder.parent)
        unfinished = Path(tempfile.mkdtemp(dir=self._folder.parent))
        try:
            for name, source in self._files().items():
                (unfinished / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(source, unfinished / name)
            (unfinished / _MARK).touch()
            unfinished.chmod(0o755)  # Others may keep their runs in the same folder.
            unfinished.rename(self._folder)
        except OSError:
            if not self._folder.exists():  # Else another submit was faster.
                raise
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)

    def _add_requirements(self, name: str, extra: str) -> None:
        for requirement in map(Requirement, importlib.metadata.requires(name) or ()):
            is_needed = not requirement.marker or requirement.marker.evaluate({"extra": extra})
            if is_needed and requirement.name not in self._libraries:
                self._libraries[requirement.name] = importlib.metadata.distribution(requirement.name)
                self._add_requirements(requirement.name, "")

    def _files(self) -> dict[Path, Path]:
        files = {path.relative_to(PACKAGE.parent): path for path in self._own}
        for name, library in self._libraries.items():
            if not library.files:
                raise CommandError(f"{name} was installed with no list of its files. Install it with pip.")
            for file in library.files:
                # With their metadata, they would count among the image's packages.
                if file.suffix != ".pyc" and file.parts[0] != os.pardir and not file.parts[0].endswith("-info"):
                    files[Path(file)] = Path(str(file.locate()))
        return files
