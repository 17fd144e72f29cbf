"""What `relight runs` shows of each run."""

import sys
import time
from dataclasses import dataclass
from typing import Any

from relight.record.folder import RunFolder, run_folders_in
from relight.report.report import Report
from relight.util.console import GREEN, RED, YELLOW, painted
from relight.util.errors import RecordError
from relight.util.files import bytes_of, display_path, files_under
from relight.util.format import age, format_bytes, printable, table

FORMAT = 1
_UNREADABLE = "unreadable"
_COLOURS = {"finished": GREEN, "failed": RED, "interrupted": YELLOW, _UNREADABLE: RED}


@dataclass(frozen=True, kw_only=True)
class ListedRun:
    """One line of the list. The field names are those of the JSON."""

    dir: str
    status: str
    steps: int | None = None
    checkpoint: dict[str, Any] | None = None
    cause: str | None = None
    last_active: float
    bytes: int
    problem: str | None = None  # why it cannot be read


def listed_runs() -> list[ListedRun]:
    """Return the runs under relight-runs/, newest first. Raises RecordError if that folder cannot be read."""
    return list(map(_listed, dict.fromkeys(folder.followed() for folder in run_folders_in(None))))


def runs_text(runs: list[ListedRun]) -> str:
    heading, *lines = table([("Run", "Status", "Steps", "Cause", "Age", "Size"), *map(_row, runs)], "<<><>>")
    start = heading.index("Status")
    for number, (line, run) in enumerate(zip(lines, runs, strict=True)):
        status = painted(run.status, _COLOURS.get(run.status, ""), sys.stdout)
        lines[number] = line[:start] + status + line[start + len(run.status) :]
    return "\n".join([heading, *lines, *(printable(run.problem) for run in runs if run.problem)])


def _listed(folder: RunFolder) -> ListedRun:
    facts: dict[str, Any] = {"last_active": folder.last_active, "bytes": bytes_of(files_under(folder.path))}
    try:
        report = Report.of(RunFolder.open(folder.path))
    except RecordError as error:
        return ListedRun(dir=display_path(folder.path), status=_UNREADABLE, problem=str(error), **facts)
    fields = report.to_json()
    facts |= {name: fields[name] for name in ("dir", "status", "steps", "checkpoint")}
    return ListedRun(cause=report.root_cause.cause if report.root_cause else None, **facts)


def _row(run: ListedRun) -> list[str]:
    steps = "-" if run.steps is None else f"{run.steps:,}"
    since = age(time.time() - run.last_active)
    return [printable(run.dir), run.status, steps, printable(run.cause or "-"), since, format_bytes(run.bytes)]
