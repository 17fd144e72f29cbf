"""The Python that a job trains in, and how a command gets into it."""

import csv
import importlib.util
import io
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

ENTRY = Path(__file__).parents[1] / "entry.py"


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """The interpreter, environment and image of a job. The field names are written to disk."""

    python: str = sys.executable
    entry: str = str(ENTRY)
    overlay: str | None = None  # a virtual environment on top of the submitter's, or of the image's
    requirements: str | None = None
    image: str | None = None
    container_program: str | None = None
    unpacked_image: str | None = None  # a folder that runs in place of a packed image, if it could be made

    def relight(self, *arguments: str) -> list[str]:
        return [self.python, self.entry, *arguments]

    def entered(self, command: Sequence[str], folders: Iterable[str | Path], *, gpus: bool) -> list[str]:
        """Return the command, wrapped in the container if there is one, with `folders` mounted."""
        if not (self.image and self.container_program):
            return list(command)
        shared = dict.fromkeys(os.path.abspath(folder) for folder in (*folders, self.overlay) if folder)
        mounts = [word for folder in shared for word in ("--mount", _mount(folder))]
        start = [self.container_program, "--quiet", "exec", *(["--nv"] if gpus else []), *mounts]
        if self.unpacked_image and os.path.isdir(self.unpacked_image):
            # On Lustre or GPFS an overlay would be served by a FUSE process again. Older versions ignore the variable.
            return ["env", "APPTAINER_UNDERLAY=1", *start, self.unpacked_image, *command]
        return [*start, self.image, *command]

    def variables(self) -> dict[str, str]:
        """Return the variables that make `python` and `pip` the job's own, in a shell and in a subprocess."""
        programs = os.path.dirname(self.python)
        if self.image:
            return {f"{os.path.basename(self.container_program or '').upper()}ENV_PREPEND_PATH": programs}
        path = os.environ.get("PATH", os.defpath)
        if self.overlay:
            return {"PATH": programs + os.pathsep + path, "VIRTUAL_ENV": self.overlay}
        if not programs:  # In a pod it is the image's own.
            return {}
        is_only_a_tool = importlib.util.find_spec("torch") is None  # as under pipx
        return {} if is_only_a_tool or programs in path.split(os.pathsep) else {"PATH": programs + os.pathsep + path}


def own_command(*arguments: str | Path) -> list[str]:
    """Return a command for `entry.py` in the submitter's environment, which has the s3 extra and can call Slurm."""
    return [sys.executable, str(ENTRY), *map(str, arguments)]


def _mount(folder: str) -> str:
    """Return the value of --mount, a line of CSV. --bind cannot take a name with a colon or a comma."""
    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow(["type=bind", f"source={folder}", f"destination={folder}"])
    return line.getvalue().removesuffix("\n")
