"""How a process has ended, as seen from outside."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from relight.supervisor.output.capture import Output
from relight.util import cgroup


@dataclass(frozen=True, kw_only=True)
class ExitStatus:
    """The end of a trainer or of a command."""

    exit_code: int  # or minus the signal
    tail: Callable[[], str]  # returns its last output
    oom_killed: bool | None  # whether the cgroup's OOM killer struck meanwhile; None if it keeps no count
    outputs: Sequence[Output] = ()
    ended_by_watchdog: bool = False

    def drain(self) -> None:
        """Wait until the process's last output has been passed on."""
        for output in self.outputs:
            output.drain()


def oom_killed_since(kills_before: int | None) -> bool | None:
    kills = cgroup.memory().oom_kills
    return None if kills is None or kills_before is None else kills > kills_before
