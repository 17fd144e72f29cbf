"""Packs one archive for support. Only the files named here go in, so it can hold no weights and no samples."""

import io
import json
import os
import re
import socket
import tarfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from relight.jobs.job import jobs_of
from relight.jobs.logs import tail
from relight.jobs.runner.preflight import check_node
from relight.jobs.status import status_of
from relight.jobs.status_text import status_text
from relight.record.folder import RunFolder
from relight.report.report import Report
from relight.report.text import report_text
from relight.supervisor.watchdog.stacks import stacks_text
from relight.util.errors import RecordError, explain_os_error
from relight.util.files import display_path, open_private
from relight.util.secrets import REMOVED, known_secrets, scrubbed, scrubbed_fields

_MAX_TAIL_BYTES = 256 << 10
_MIN_TAIL_BYTES = 16 << 10
_ALL_TAILS_BYTES = 16 << 20
_FILES = {
    "events.jsonl": "the run's events",
    "output.log": "the end of the script's output",
    "output-node-*.log": "the end of a further node's output",
    "ranks/*/output.log": "the end of a rank's output",
    "ranks/*/stack.txt": "a rank's Python stack",
    "trainings/*/events.jsonl": "a further training's events",
    "trainings/*/ranks/*/stack.txt": "the Python stack of one of its ranks",
    "jobs/*/job.json": "what was submitted, and the git commit",
    "jobs/*/job.sh": "the batch script",
    "jobs/*/job.yaml": "the manifests",
    "jobs/*/job.log": "the end of the job's log",
    "jobs/*/doctor-*.txt": "the doctor's findings on a node",
    "jobs/*/packages.txt": "the job's packages",
}


class BundleFile(NamedTuple):
    """A text file in the archive, with its line for the list of contents."""

    name: str
    about: str
    text: str


def write_bundle(run: RunFolder, target: Path) -> str:
    """Write the archive, and return its list of contents. Raises CommandError or RecordError."""
    known = known_secrets()
    with suppress(RecordError):
        stacks_text(run)  # The ranks of a live run write theirs afresh.
    members = [member._replace(text=_cleaned(member, known)) for member in (*_reports(run), *_machine(), *_files(run))]
    contents = _contents(members)
    top = re.sub(r"\.(tar\.gz|tgz)$", "", target.name)
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for member in (BundleFile("CONTENTS.txt", "", contents + "\n"), *members):
            data, entry = member.text.encode(errors="backslashreplace"), tarfile.TarInfo(f"{top}/{member.name}")
            entry.size, entry.mtime, entry.mode = len(data), int(time.time()), 0o600
            archive.addfile(entry, io.BytesIO(data))
    explained = explain_os_error(f"cannot write {display_path(target)}", "Name another place with --output.")
    with explained, open(target, "wb", opener=open_private) as file:
        file.write(packed.getvalue())
    return contents


def _reports(run: RunFolder) -> Iterator[BundleFile]:
    report = Report.of(run)
    text, fields = report_text(report), report.to_json()
    for job in jobs_of(run)[:1]:
        with suppress(RecordError):  # A damaged record may be the very thing that support is asked about.
            status = status_of(job)
            text, fields = status_text(status), status.to_json()
    yield BundleFile("report.txt", "how the run stands or ended, and why", text + "\n")
    yield BundleFile("report.json", "the same, for programs", json.dumps(fields))


def _machine() -> Iterator[BundleFile]:
    found = check_node(gpus=0)
    yield BundleFile("doctor.txt", f"the doctor's findings on {socket.gethostname()}, now", found["text"] + "\n")
    yield BundleFile("packages.txt", "the packages of this Python, now", found["packages"])


def _files(run: RunFolder) -> Iterator[BundleFile]:
    inside = os.path.realpath(run.path)
    paths = {path: about for pattern, about in _FILES.items() for path in sorted(run.path.glob(pattern))}
    max_bytes = min(_MAX_TAIL_BYTES, max(_MIN_TAIL_BYTES, _ALL_TAILS_BYTES // max(1, len(paths))))
    for path, about in paths.items():
        name = str(path.relative_to(run.path))
        if path.is_file() and os.path.realpath(path) == os.path.join(inside, name):  # A link could lead anywhere.
            yield BundleFile(name, about, tail(path, max_bytes))


def _cleaned(member: BundleFile, known: list[str]) -> str:
    """Return the text without credentials. JSON is cleaned string by string, and so stays JSON."""
    if member.name.endswith(".jsonl"):
        return "".join(_cleaned_json(line, known, None) for line in member.text.split("\n") if line)
    if member.name.endswith(".json"):
        return _cleaned_json(member.text, known, 1)
    return scrubbed(member.text, known, thorough=True)


def _cleaned_json(text: str, known: list[str], indent: int | None) -> str:
    try:
        return json.dumps(scrubbed_fields(json.loads(text), known, thorough=True), indent=indent) + "\n"
    except (ValueError, RecursionError):
        return scrubbed(text, known, thorough=True) + "\n"


def _contents(members: list[BundleFile]) -> str:
    width = max(len(member.name) for member in members)
    lines = [f"  {member.name:<{width}}  {len(member.text) / 1024:6.1f} KiB  {member.about}" for member in members]
    removed = f"Credentials that relight recognised read {REMOVED}."
    return "\n".join([*lines, f"No weights or samples. {removed} Logs hold whatever else the script printed."])
