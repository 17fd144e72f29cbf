"""What differs between a script, a replay and a notebook."""

import sys
from typing import TYPE_CHECKING

from relight.incidents.incident import Incident
from relight.record.folder import RunFolder

if TYPE_CHECKING:
    from relight.runtime.wiring import Training


class Mode:
    """The points at which a protected process asks what kind of program it is in. The defaults do nothing special."""

    takes_settings = True  # whether the script's own `dir=` and `on_bad_batch=` count
    advises_resume = True

    def can_protect(self) -> bool:
        """Return whether to go on, now that torch has been imported."""
        return True

    def wake(self) -> None:
        """The script asks for protection, which so far may have been waiting for a sign of training."""

    def on_protected(self, training: "Training") -> None:
        """The hooks on torch are in place."""

    def before_run(self) -> None:
        """The script is about to make a `Run`."""

    def on_run_made(self) -> None:
        """The script has made a `Run`, and so may be restarted."""

    def on_restore(self, step: int) -> None:
        """`relight.restore` has loaded a checkpoint."""

    def resume_point(self, own: RunFolder) -> tuple[RunFolder | None, int]:
        """Return the folder that a `Run` resumes from, and the last step that it may take from there."""
        return own, sys.maxsize

    def is_own_fork(self) -> bool:
        """Return whether the child that has just been forked is to stay protected."""
        return False

    def on_fork(self) -> None:
        """This is a forked child that is no loader's worker. It has dropped its parent's protection."""

    def takes_failure(self, incidents: list[Incident]) -> bool:
        """Return whether the mode deals with an uncaught error itself, so that nothing is recorded or saved."""
        return False

    def at_exit(self) -> None:
        """The interpreter is about to end."""
