"""What the supervisor needs from a way of starting the script."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from relight.incidents.incident import Outcome
from relight.record.checkpoint.manifest import Checkpoint
from relight.record.config import RunConfig
from relight.record.events.reader import RunState
from relight.record.folder import RunFolder
from relight.record.resuming import resume_point
from relight.supervisor.exit import CRASHES
from relight.supervisor.restart import Fault
from relight.supervisor.spawn import Spawner


@dataclass(frozen=True)
class Attempt:
    """How one start of the script has ended."""

    outcome: Outcome
    exit_code: int  # or minus the signal
    fault: Fault | None = None  # if it failed for a reason that a restart can be decided on
    in_memory: Checkpoint | None = None  # a snapshot that a restart can load before it is on disk
    # Is told whether the script is restarted, and does the saving and the saying that depend on that.
    wrap_up: Callable[[bool], None] = lambda is_restarted: None


class Launcher(Protocol):
    """Starts the script, as one process or as several ranks."""

    spawner: Spawner

    def run_attempt(self, config: RunConfig) -> Attempt:
        """Run the script to its end, and record and say whatever it could not itself."""


def fault_of(folder: RunFolder, run_state: RunState) -> Fault:
    """Return the facts about a failed training whose processes the supervisor has not watched itself."""
    root = run_state.stops[0]
    rank = run_state.group.ranks[root.rank] if run_state.group and root.rank is not None else None
    crashed = bool(rank and rank.exit_code and -rank.exit_code in CRASHES and root.file is None)
    point = resume_point(folder)
    batch, saved_step = rank.batch if rank else None, point.step if point else 0
    return Fault(incident=root, crashed=crashed, under_way=run_state.under_way, batch=batch, saved_step=saved_step)
