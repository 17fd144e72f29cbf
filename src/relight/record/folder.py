"""The run folder. One object owns every path in it; docs/formats.md describes the files."""

import contextlib
import json
import os
import re
import stat
import tempfile
import time
import zlib
from dataclasses import dataclass
from pathlib import Path

from relight.util.errors import RecordError, reason
from relight.util.files import display_path, paths_matching, read_versioned_json, replace_file, write_json

FORMAT = 1
RUNS = Path("relight-runs")
OWN_PLACE = "."  # of the training that is kept in the run folder itself
_OWN_FILES = (
    r"(reopened|progress|failed-batch|mirror|pieces-\d+)\.json|events\.jsonl|steps-\d+\.bin|failed-batch\.safetensors"
    r"|(output(-node-\d+)?|ranks/\d+/output)\.log(\.1)?|ranks/(ask|stop|abort-[\w.-]+)"
    r"|ranks/\d+/(progress\.json|pulse\.json|stack\.txt)|\.relight-lock"
)


class _PathInFolder:
    """A property that returns a fixed path inside the run folder."""

    def __init__(self, relative: str) -> None:
        self._relative = relative

    def __get__(self, folder: "RunFolder", _owner: type) -> Path:
        return folder.path / self._relative


@dataclass(frozen=True)
class RunFolder:
    """Names every file of one run, and creates or opens the folder."""

    path: Path

    header = _PathInFolder("run.json")
    reopened = _PathInFolder("reopened.json")
    events = _PathInFolder("events.jsonl")
    progress = _PathInFolder("progress.json")
    output = _PathInFolder("output.log")
    checkpoints = _PathInFolder("checkpoints")
    jobs = _PathInFolder("jobs")
    code = _PathInFolder("code")
    failed_batch = _PathInFolder("failed-batch.json")
    failed_tensors = _PathInFolder("failed-batch.safetensors")
    forwarding = _PathInFolder("moved-to")
    start_lock = _PathInFolder(".starting")
    stack_request = _PathInFolder("ranks/ask")
    stop_request = _PathInFolder("ranks/stop")
    trainings = _PathInFolder("trainings")

    def step_record(self, rank: int) -> Path:
        return self.path / f"steps-{rank}.bin"

    def microbatch_hint(self, rank: int) -> Path:
        return self.path / f"pieces-{rank}.json"

    def of_rank(self, rank: int) -> Path:
        return self.path / "ranks" / str(rank)

    def rank_output(self, rank: int) -> Path:
        return self.of_rank(rank) / "output.log"

    def rank_progress(self, rank: int) -> Path:
        return self.of_rank(rank) / "progress.json" if rank else self.progress

    def heartbeat(self, rank: int) -> Path:
        return self.of_rank(rank) / "pulse.json"

    def stack(self, rank: int) -> Path:
        return self.of_rank(rank) / "stack.txt"

    def abort_mark(self, attempt: str) -> Path:
        return self.path / "ranks" / f"abort-{attempt}"

    @property
    def last_active(self) -> float:
        """The time of the run's latest event or step."""
        times = [0.0]
        for path in (self.header, self.events, self.progress):
            with contextlib.suppress(OSError):
                times.append(path.stat().st_mtime)
        return max(times)

    def own_files(self) -> list[Path]:
        """Return the record's files, but for the header. Checkpoints, jobs and trainings have files of their own."""
        return paths_matching(self.path, _OWN_FILES)

    def followed(self) -> "RunFolder":
        """Return the folder that the script chose for itself with `dir=`, or else this one."""
        return RunFolder(self.forwarding.resolve()) if self.forwarding.is_dir() else self

    def of_training(self, place: str) -> "RunFolder":
        """Return the folder of one of the command's trainings. `place` is as the event log has it."""
        return RunFolder(self.path / place)

    def write_header(self) -> None:
        """Make the folder, and mark it as a run. Raises FileExistsError if it is one already."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_json(self.header, {"format": FORMAT, "created": time.time()})

    def note_reopened(self) -> None:
        """Record the time of a new start, so that the run counts as the newest again."""
        with contextlib.suppress(OSError):
            replace_file(self.reopened, json.dumps({"format": FORMAT, "time": time.time()}))

    @classmethod
    def at(cls, path: str) -> "RunFolder":
        return cls(Path(path))

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        """Return an existing run folder. Raises RecordError if its header is missing, damaged or too new."""
        folder = cls(path.absolute())
        read_versioned_json(folder.header, FORMAT)
        return folder

    @classmethod
    def create(cls, path: Path) -> "RunFolder":
        """Make `path` a run folder. It may exist, unless it holds files of the names that relight uses."""
        folder = cls(path.absolute())
        for own in (folder.header, folder.events, folder.progress, folder.output, folder.checkpoints):
            if own.exists():
                raise RecordError(f"{display_path(path)} is not a run folder, and its {own.name} would be overwritten")
        folder.write_header()
        return folder

    @classmethod
    def create_numbered(cls, parent: Path, program: str) -> "RunFolder":
        """Make the next of `parent/train-1`, `parent/train-2`, ... Runs that start together get different ones."""
        name = re.sub(r"[^\w.-]+", "_", re.sub(r"\.(py|sh)$", "", Path(program).name)).strip("._-")[:80] or "run"
        make_folder_of_runs(parent)
        matches = (re.fullmatch(rf"{re.escape(name)}-([0-9]+)", child.name) for child in parent.iterdir())
        number = max((int(match[1]) for match in matches if match), default=0)
        while True:
            number += 1
            try:
                (path := parent / f"{name}-{number}").mkdir(mode=0o700)
            except FileExistsError:
                continue
            return cls.create(path)


def make_folder_of_runs(path: Path) -> None:
    """Make the folder that holds numbered runs, and hide it from git."""
    with contextlib.suppress(FileExistsError):
        path.mkdir(parents=True)
        (path / ".gitignore").write_text("*\n")


def temporary_runs() -> Path:
    """Return where the runs of the working directory are kept if that cannot be written."""
    return Path(tempfile.gettempdir(), f"{RUNS}-{os.getuid()}-{zlib.crc32(os.getcwdb()):08x}")


def is_private(path: Path) -> bool:
    """Return whether this is a folder that only this user can use. Anyone can make one in the temporary folder."""
    with contextlib.suppress(OSError):
        return (status := path.lstat()).st_mode == stat.S_IFDIR | 0o700 and status.st_uid == os.getuid()
    return False


def runs_at(path: Path | None) -> list[RunFolder]:
    """Return the run that `path` names, or the runs in it, newest first. Raises RecordError if there is none."""
    if not (runs := run_folders_in(path)):
        where = path or RUNS
        raise RecordError(f"no run found in {where}: start one with `relight run train.py`, or name its folder")
    return list(dict.fromkeys(run.followed() for run in runs))


def run_folders_in(path: Path | None) -> list[RunFolder]:
    """Return the run folders at `path`, newest first, without following `moved-to` links. Raises RecordError."""
    where = path or RUNS
    try:
        if RunFolder(where).header.exists():
            return [RunFolder(where.absolute())]
        if not where.is_dir() and path:
            raise RecordError(f"{where} is not a folder" if where.exists() else f"{where} does not exist")
        headers = list(where.glob("*/run.json")) or list(where.glob(f"{RUNS}/*/run.json"))
        if path is None and os.name == "posix" and is_private(temporary := temporary_runs()):
            headers += temporary.glob("*/run.json")
        runs = [RunFolder(header.parent.absolute()) for header in headers]
    except OSError as error:
        raise RecordError(f"cannot read {where}: {reason(error)}") from error
    return sorted(runs, key=_last_start, reverse=True)


def _last_start(folder: RunFolder) -> float:
    for path, field in ((folder.reopened, "time"), (folder.header, "created")):
        with contextlib.suppress(RecordError, KeyError, TypeError, ValueError):
            return float(read_versioned_json(path, FORMAT)[field])
    return folder.last_active
