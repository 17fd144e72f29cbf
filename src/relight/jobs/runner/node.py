"""Gives a job's processes on one node their folders, environment and container."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from relight.jobs.backends.registry import backend_of
from relight.jobs.job import Job
from relight.util.errors import CommandError


class Node:
    """The node of a job on which this process runs."""

    def __init__(self, job: Job) -> None:
        self.job, self.cwd = job, job.spec.program.cwd or "."
        self.index, self.name = backend_of(job).this_node()

    def data_folder(self) -> Path | None:
        """Return --stage-dir with its variables filled in. One such as $TMPDIR may be set only inside the job."""

        def value_of(found: re.Match[str]) -> str:
            if found[0] == "$$":
                return "$"
            if not (value := os.environ.get(found[1] or found[2])):
                raise CommandError(f"--stage-dir uses {found[0]}, which is not set on {self.name}")
            return value

        named = self.job.spec.stage_dir
        return None if named is None else Path(self.cwd, re.sub(r"\$\$|\$([A-Za-z_]\w*)|\$\{(\w+)\}", value_of, named))

    def inside(self, command: Sequence[str]) -> list[str]:
        """Return the command, wrapped in the job's container if there is one."""
        spec, data = self.job.spec, self.data_folder()
        script = [Path(self.cwd, spec.program.name).parent] if spec.program.is_script else []
        folders: list[str | Path] = [self.cwd, *script, self.job.run.path, *([data] if data and data.is_dir() else [])]
        folders += [spec.pinned.source] if spec.pinned else []  # The copy has links to it.
        return spec.runtime.entered(command, folders, gpus=spec.request.gpus > 0)

    def variables(self) -> dict[str, str]:
        data = self.data_folder()
        own = self.job.spec.runtime.variables() | ({"RELIGHT_DATA": str(data)} if data else {})
        if (pinned := self.job.spec.pinned) and pinned.import_paths:
            own["PYTHONPATH"] = os.pathsep.join(filter(None, [*pinned.import_paths, os.environ.get("PYTHONPATH")]))
        return {"PYTHONUNBUFFERED": "1", **os.environ, **own}  # A log that is followed must not lag.
