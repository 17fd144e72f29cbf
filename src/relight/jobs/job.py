"""A job's folder, `jobs/N` in its run's. Each file has one writer, since appends are not safe on a shared disk."""

import dataclasses
import functools
import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from relight.jobs.code.changes import SourceFile
from relight.jobs.code.pin import Pinned
from relight.jobs.envs.python_env import Runtime
from relight.jobs.request import Resources
from relight.record.config import Program
from relight.record.folder import RunFolder
from relight.util.errors import CommandError, RecordError
from relight.util.files import display_path, open_private, paths_matching, read_versioned_json, replace_file
from relight.util.secrets import known_secrets, scrubbed_fields, without_secrets
from relight.util.validate import from_json

FORMAT = 1
_OWN_FILES = (
    r"job\.(json|log|sh|yaml)|(handle|state|sources|node-\d+)\.json|(packages|doctor-\d+)\.txt"
    r"|cancelled|environment|pods/.+"
)
_Record = TypeVar("_Record")


@dataclass(frozen=True, kw_only=True)
class Spec:
    """What was submitted. The script's real arguments are not in it: they travel on the job's command line."""

    on: str
    submitted: float
    program: Program
    request: Resources
    runtime: Runtime
    stage: str | None = None
    stage_dir: str | None = None
    no_verify: bool = False
    mirror: str | None = None
    git: dict[str, str | bool] | None = None
    pinned: Pinned | None = None


@dataclass(kw_only=True)
class Handle:
    """What the back end knows the job by. The submitter writes it."""

    id: str = ""
    process: dict[str, Any] | None = None
    cluster: str | None = None  # Slurm's, if one was chosen by name; empty for the local one; None if that is unknown
    namespace: str | None = None
    context: str | None = None  # kubectl's


@dataclass(kw_only=True)
class State:
    """How far the job is. Its controller writes it."""

    starts: int = 0
    fruitless_starts: int = 0  # in a row
    log_offset: int | None = None  # where the latest start begins in the log; None in a folder of the first release
    activity: str | None = None
    variables: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    mirrored_step: int | None = None
    mirror_problem: str | None = None
    stop_reason: str | None = None  # what the back end has done to the latest start
    outcome: str | None = None  # once it is over for good

    @property
    def ended(self) -> bool:
        return self.outcome is not None


@dataclass(kw_only=True)
class NodeState:
    """How far one node is with getting ready. Each node writes its own."""

    name: str = ""
    activity: str | None = None
    warnings: list[str] = field(default_factory=list)
    incident: dict[str, Any] | None = None


@dataclass(kw_only=True)
class Sources:
    """The code of a job that is not pinned, as it was submitted."""

    files: list[SourceFile] = field(default_factory=list)


@dataclass(frozen=True)
class Job:
    """Names every file of one job, and reads and writes its JSON files."""

    path: Path

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.path.parents[1])

    @property
    def header(self) -> Path:
        return self.path / "job.json"

    @property
    def log(self) -> Path:
        return self.path / "job.log"

    @property
    def script(self) -> Path:
        return self.path / "job.sh"

    @property
    def manifests(self) -> Path:
        return self.path / "job.yaml"

    @property
    def environment(self) -> Path:
        """A link to the environment that a job on Kubernetes has built for its `--requirements`."""
        return self.path / "environment"

    @property
    def packages(self) -> Path:
        return self.path / "packages.txt"

    def own_files(self) -> list[Path]:
        return paths_matching(self.path, _OWN_FILES)

    def rank_log(self, rank: int) -> Path:
        ranks = self.spec.request.nodes * (self.spec.program.nproc or 1)
        if not 0 <= rank < ranks:
            raise CommandError(f"job {self.id} has " + (f"ranks 0 to {ranks - 1}" if ranks > 1 else "only rank 0"))
        return self.run.rank_output(rank) if self.spec.program.nproc else self.run.output

    def doctor(self, node: int) -> Path:
        return self.path / f"doctor-{node}.txt"

    @functools.cached_property
    def spec(self) -> Spec:
        fields = read_versioned_json(self.header, FORMAT)
        try:
            return from_json(Spec, fields | {"program": vars(Program.from_record(fields["program"]))})
        except (KeyError, TypeError) as error:
            raise RecordError(f"{display_path(self.header)} is damaged: a field is missing or wrong") from error

    @property
    def id(self) -> str:
        """The id, or "" if no back end took the job. It is checked, since it goes on command lines."""
        return found if re.fullmatch(r"\w[\w-]{0,98}", found := self.read_handle().id, re.ASCII) else ""

    @property
    def is_cancelled(self) -> bool:
        with suppress(OSError):
            return "cancelled" in os.listdir(self.path)  # NFS would remember for a while that the name was absent.
        return False

    def mark_cancelled(self) -> None:
        os.close(open_private(self.path / "cancelled", os.O_WRONLY))

    def create(self, spec: Spec) -> None:
        """Make the folder and its header. Raises FileExistsError if another submit has taken the number."""
        self.path.parent.mkdir(mode=0o700, exist_ok=True)
        self.path.mkdir(mode=0o700)
        fields = dataclasses.asdict(spec) | {"program": spec.program.to_record()}
        fields["request"]["sbatch"] = without_secrets(spec.request.sbatch)
        replace_json(self.header, fields)
        replace_file(self.log, "")  # Slurm would make it readable for all.

    def read_handle(self) -> Handle:
        return read_record(Handle, self.path / "handle.json")

    def write_handle(self, handle: Handle) -> None:
        replace_json(self.path / "handle.json", vars(handle))

    def write_sources(self, files: list[SourceFile]) -> None:
        replace_json(self.path / "sources.json", dataclasses.asdict(Sources(files=files)))

    def changed_files(self) -> list[str]:
        """Return the source files that are no longer as they were at submission."""
        return [file.path for file in read_record(Sources, self.path / "sources.json").files if file.has_changed()]

    def read_state(self) -> State:
        return read_record(State, self.path / "state.json")

    def write_state(self, state: State) -> None:
        _write_if_possible(self.path / "state.json", state)

    def read_nodes(self) -> list[NodeState]:
        return [read_record(NodeState, path) for path in sorted(self.path.glob("node-*.json"))]

    def write_node(self, node: int, state: NodeState) -> None:
        _write_if_possible(self.path / f"node-{node}.json", state)


def jobs_of(run: RunFolder) -> list[Job]:
    """Return a run's jobs, the last submitted first."""
    folders = (header.parent for header in run.jobs.glob("*/job.json"))
    numbered = [folder for folder in folders if re.fullmatch(r"[0-9]+", folder.name)]
    return [Job(folder) for folder in sorted(numbered, key=lambda folder: int(folder.name), reverse=True)]


def next_job(run: RunFolder) -> Job:
    taken = [int(folder.name) for folder in run.jobs.glob("*") if re.fullmatch(r"[0-9]+", folder.name)]
    return Job(run.jobs / str(max(taken, default=0) + 1))


def replace_json(path: Path, fields: dict[str, Any]) -> None:
    replace_file(path, json.dumps({"format": FORMAT, **fields}, indent=1) + "\n")


def _write_if_possible(path: Path, state: State | NodeState) -> None:
    with suppress(OSError):  # A full disk is the event log's to report, and stops no job.
        replace_json(path, scrubbed_fields(vars(state), known_secrets()))


def read_record(kind: type[_Record], path: Path) -> _Record:
    """Return the file's record, or an empty one if it is missing or damaged."""
    try:
        return from_json(kind, read_versioned_json(path, FORMAT))
    except (RecordError, TypeError):
        return kind()
