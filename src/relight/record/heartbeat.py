"""The heartbeat file, through which each rank's watchdog tells the others how its trainer is doing."""

import dataclasses
import json
import sys
import time
from dataclasses import dataclass, field
from typing import Literal

from relight.record.folder import RunFolder
from relight.util.errors import RecordError
from relight.util.file_times import modified_at
from relight.util.files import read_versioned_json, replace_file
from relight.util.timeouts import SILENCE_LIMIT_S
from relight.util.validate import from_json

FORMAT = 1

ProcessState = Literal["running", "stopped", "finished", "dead", "lost"]
Doing = Literal["collective", "loader", "compiling", "receiving", "other"]


@dataclass(frozen=True, kw_only=True)
class StackSample:
    """A trainer's own answer to where it is. The field names are those of the heartbeat file."""

    stacks: dict[str, list[tuple[str, int, str]]] = field(default_factory=dict)  # the training thread's comes first
    file: str | None = None  # the innermost frame of the user's own code
    line: int | None = None
    doing: Doing = "other"
    collective: str | None = None  # the one that it waits in
    in_step: bool = False  # in a forward pass, a backward pass or an update
    last_collective: str | None = None
    collectives: int | None = None  # how many it has begun in that group
    mark: int = 0  # changes with the stack and with the script's variables
    # While it waits for a loader
    samples: list[int] | None = None  # those that are being loaded
    worker: int | None = None  # the one whose batch is due, and its line
    worker_file: str | None = None
    worker_line: int | None = None


@dataclass(frozen=True, kw_only=True)
class Heartbeat:
    """A watchdog's latest view of its trainer. The field names are those of the heartbeat file."""

    rank: int
    attempt: str = ""
    state: ProcessState = "running"
    steps: int | None = None
    has_begun: bool = False  # whether it has had a batch or taken a step
    quiet_s: float = 0.0  # since the last sign of work
    limit_s: float = 0.0  # the quiet time that counts as a hang
    sight: StackSample | None = None  # None while it makes progress, or if it does not answer

    @property
    def is_alive(self) -> bool:
        return self.state in ("running", "stopped")

    @property
    def sample(self) -> StackSample:
        """Where the trainer is. It is empty unless the trainer runs and has answered."""
        return self.sight if self.sight and self.state == "running" else StackSample()


def write_heartbeat(folder: RunFolder, heartbeat: Heartbeat) -> None:
    """Replace a rank's heartbeat file, leaving the stacks out. Raises OSError."""
    fields = {"format": FORMAT, **vars(heartbeat), "sight": heartbeat.sight and vars(heartbeat.sight) | {"stacks": {}}}
    fields["limit_s"] = min(heartbeat.limit_s, sys.float_info.max)  # JSON has no infinity, but --hang-timeout does.
    replace_file(folder.heartbeat(heartbeat.rank), json.dumps(fields))


def read_heartbeat(folder: RunFolder, rank: int, attempt: str) -> Heartbeat | None:
    """Return a rank's heartbeat, marked as lost if it is stale. Return None if that attempt has written none."""
    try:
        heartbeat = from_json(Heartbeat, read_versioned_json(folder.heartbeat(rank), FORMAT))
        age_s = time.time() - modified_at(folder.heartbeat(rank), folder.path)
    except (RecordError, OSError, TypeError):
        return None
    if heartbeat.attempt != attempt:
        return None
    is_lost = age_s > SILENCE_LIMIT_S and heartbeat.is_alive
    return dataclasses.replace(heartbeat, state="lost", sight=None) if is_lost else heartbeat
