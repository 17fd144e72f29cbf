"""The files through which a job's pods find each other and take orders. A pod may not ask the API server.

A Job's template is the same for every start, so pod 0 names each start, and lists the pods that belong to it.
"""

import dataclasses
import os
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from relight.jobs.job import Job, read_record, replace_json
from relight.util.files import replace_file
from relight.util.timeouts import SILENCE_LIMIT_S

POLL_S = 0.25
_Record = TypeVar("_Record")


@dataclass(kw_only=True)
class PodState:
    """What one pod says of itself."""

    token: str = ""  # differs between a pod and its replacement
    beat: int = 0
    start: str = ""  # the latest that it is ready for
    task: str = ""  # the latest that it has begun
    exit_code: int | None = None  # of that task
    is_leaving: bool = False


@dataclass(kw_only=True)
class Roster:
    """One start of the job. Pod 0 writes it."""

    start: str = ""
    members: list[str] = field(default_factory=list)  # the pods' tokens, once all are ready
    is_broken: bool = False  # a member has left, or is about to
    is_dismissed: bool = False  # all members are to leave, and give up their nodes


@dataclass(kw_only=True)
class Task:
    """What every member is to run now. The controller's launcher writes it."""

    start: str = ""
    id: str = ""
    role: str = ""
    orders: str = ""  # the first line of its input
    is_stopped: bool = False


class PodFiles:
    """Reads and writes `pods/` in a job's folder. Each file has one writer."""

    def __init__(self, job: Job) -> None:
        self._folder, self.count = job.path / "pods", job.spec.request.nodes
        self._beats: dict[int, tuple[int, float]] = {}

    def output(self, index: int, task: str) -> Path:
        return self._folder / f"{index}-{task}.log"

    @property
    def is_killed(self) -> bool:
        return (self._folder / "killed").exists()

    def mark_killed(self) -> None:
        """Have the pods end at once. A kubelet does not shorten the grace of a pod that is being deleted already."""
        with suppress(OSError):
            replace_file(self._folder / "killed", "")

    def pods(self) -> list[PodState]:
        return self._read(PodState, *map(str, range(self.count)))

    def roster(self) -> Roster:
        return self._read(Roster, "roster")[0]

    def task(self) -> Task:
        return self._read(Task, "task")[0]

    def write(self, name: str | int, record: PodState | Roster | Task) -> None:
        with suppress(OSError):  # A full disk stops no training.
            replace_json(self._folder / f"{name}.json", dataclasses.asdict(record))

    def is_lost(self, roster: Roster, index: int, pod: PodState) -> bool:
        """Return whether a member was replaced, or has long been silent. Only this machine's clock is used."""
        if self._beats.get(index, (None,))[0] != pod.beat:
            self._beats[index] = pod.beat, time.monotonic()
        is_replaced = pod.token not in ("", *roster.members[index : index + 1])  # An unreadable file has no token.
        return is_replaced or time.monotonic() - self._beats[index][1] > SILENCE_LIMIT_S

    def missing(self, roster: Roster) -> list[int]:
        """Return the members that are lost, or are leaving."""
        return [index for index, pod in enumerate(self.pods()) if self.is_lost(roster, index, pod) or pod.is_leaving]

    def _read(self, kind: type[_Record], *names: str) -> list[_Record]:
        with suppress(OSError):
            os.listdir(self._folder)  # NFS would remember for a while which file a name stood for.
        return [read_record(kind, self._folder / f"{name}.json") for name in names]
