"""The process that `relight replay` starts. Imports no torch itself."""

from typing import TYPE_CHECKING

from relight.incidents.incident import Incident
from relight.record.folder import RunFolder
from relight.runtime.script_mode import ScriptMode
from relight.runtime.shutdown import ExitReason

if TYPE_CHECKING:
    from relight.replay.runner import Replay
    from relight.runtime.wiring import Training


class ReplayMode(ScriptMode):
    """Runs the script in a scratch folder, and hands its end to the `Replay` instead of saving anything."""

    takes_settings = False
    _replay: "Replay | None" = None

    def on_protected(self, training: "Training") -> None:
        from relight.replay.runner import Replay

        self._replay = Replay(training.gate, training.loop, training.builder, self.process.events, self.process.config)
        super().on_protected(training)

    def resume_point(self, own: RunFolder) -> tuple[RunFolder | None, int]:
        if self._replay is None:
            return super().resume_point(own)
        return None if self._replay.batch else self._replay.original, self._replay.step

    def is_own_fork(self) -> bool:
        return self._replay is not None and self._replay.forking

    def takes_failure(self, incidents: list[Incident]) -> bool:
        if self._replay and incidents:
            self._replay.end(self.process.reporter.complete(incidents[0]))
        return self._replay is not None

    def _finish(self) -> None:
        if self._replay:
            self._replay.end(None)
            self.process.shut_down(ExitReason(error=SystemExit(1)))  # The script did not reach the failing step.
