"""What the supervisor needs from a way of starting the script."""

from dataclasses import dataclass
from typing import Protocol

from relight.incidents.incident import Outcome
from relight.record.config import RunConfig
from relight.supervisor.restart import Fault
from relight.supervisor.spawn import Spawner


@dataclass(frozen=True)
class Attempt:
    """How one start of the script has ended."""

    outcome: Outcome
    exit_code: int  # or minus the signal
    fault: Fault | None = None  # if it failed for a reason that a restart can be decided on


class Launcher(Protocol):
    """Starts the script, as one process or as several ranks."""

    spawner: Spawner

    def run_attempt(self, config: RunConfig) -> Attempt:
        """Run the script to its end, and record and say whatever it could not itself."""
