"""What `relight run` tells every process under it. It travels in the environment."""

import dataclasses
import importlib.util
import json
import os
import sys
from contextlib import suppress
from dataclasses import dataclass

from relight.record.checkpoint.manifest import Checkpoint
from relight.record.config import RunConfig
from relight.record.events.writer import Role
from relight.record.folder import RunFolder
from relight.record.launchers import is_launcher
from relight.record.policy import DivergencePolicy, Policy
from relight.record.rank_info import RankInfo
from relight.record.resuming import saved_stacks
from relight.util.entrypoints import PYTHON_VARIABLE, SITE
from relight.util.process import ProcessId
from relight.util.validate import from_json

# runtime/site and relight.pth read these too.
COMMAND_VARIABLE, SITE_VARIABLE, _LIBRARIES_VARIABLE = "_RELIGHT_COMMAND", "_RELIGHT_SITE", "_RELIGHT_LIBRARIES"
_LOOPS_VARIABLE = "_RELIGHT_LOOPS"  # set under `--resume`: the saved stacks of loops, as JSON


@dataclass(frozen=True, kw_only=True)
class Command:
    """The run folder and the options of the `relight run` that a process descends from."""

    folder: str
    folder_was_named: bool
    policy: Policy
    snapshot_every: int | None
    hang_timeout_s: float | None
    rank_info: RankInfo | None  # if a launcher has started that `relight run` as one of several
    supervisor: ProcessId | None  # the process that has the last word on all trainings, if one has
    on_divergence: DivergencePolicy = "warn"
    resumes: bool = False
    has_restarts_left: bool = False
    may_hide_failure: bool = False  # as a shell does, which may exit with 0 after a failed training
    home: str = ""  # the working directory, to which the paths of the saved loops are relative

    @property
    def root(self) -> RunFolder:
        return RunFolder.at(self.folder).followed()

    @property
    def is_supervised(self) -> bool:
        return self.supervisor is not None and self.supervisor.may_be_alive()

    def restarter_of(self, role: Role) -> ProcessId | None:
        """Return the supervisor, or the agent that stands for it, if a killed trainer of this role is restarted."""
        return self.supervisor if self.has_restarts_left and (self.resumes or role is Role.OWN) else None

    @classmethod
    def of(cls, config: RunConfig) -> "Command":
        """Return the command that this process is about to start."""
        has_last_word = config.rank_info is None or not config.reports_itself
        return cls(
            folder=config.folder,
            folder_was_named=config.folder_was_named,
            policy=config.policy,
            on_divergence=config.on_divergence,
            snapshot_every=config.snapshot_every,
            hang_timeout_s=config.hang_timeout_s and min(config.hang_timeout_s, sys.float_info.max),
            rank_info=config.rank_info,
            resumes=config.resumes,
            has_restarts_left=config.has_restarts_left,
            may_hide_failure=config.program.is_command and not is_launcher(config.program.name),
            home=config.program.cwd or "",
            supervisor=ProcessId.current() if has_last_word else None,
        )

    @classmethod
    def inherited(cls) -> "Command | None":
        with suppress(KeyError, TypeError, ValueError):
            return from_json(cls, json.loads(os.environ[COMMAND_VARIABLE]))
        return None

    def variables(self, in_memory: Checkpoint | None = None) -> dict[str, str]:
        """Return the variables with which every Python that inherits them is followed.

        `in_memory` is a snapshot that the next trainer may go on from, and that need not be on disk yet.
        """
        stacks = json.dumps(saved_stacks(self.root, self.home, in_memory), default=vars) if self.resumes else ""
        path = os.environ.get("PYTHONPATH", "").split(os.pathsep) if os.environ.get("PYTHONPATH") else []
        others = [folder for folder in path if folder != os.environ.get(SITE_VARIABLE)]
        return {
            **lending_variables(),
            COMMAND_VARIABLE: json.dumps(dataclasses.asdict(self)),
            SITE_VARIABLE: str(SITE),
            _LOOPS_VARIABLE: stacks,
            "PYTHONPATH": os.pathsep.join([str(SITE), *others]),
        }


def lending_variables() -> dict[str, str]:
    """Return the variables with which a Python that lacks relight finds its libraries and its interpreter."""
    specs = filter(None, map(importlib.util.find_spec, ("psutil", "safetensors")))
    folders = dict.fromkeys(os.path.dirname(os.path.dirname(spec.origin)) for spec in specs if spec.origin)
    return {_LIBRARIES_VARIABLE: os.pathsep.join(folders), PYTHON_VARIABLE: sys.executable}
