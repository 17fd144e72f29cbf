"""What a run folder says, gathered once for every view."""

from dataclasses import dataclass
from typing import Any

from relight.incidents.incident import Incident
from relight.record.checkpoint.manifest import MAIN_MODEL, Checkpoint, list_checkpoints
from relight.record.events.reader import RunState, read_run_state
from relight.record.folder import RunFolder
from relight.util.files import display_path
from relight.util.timeouts import WRITER_WAIT_OF_REPORT_S

FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class Report:
    """A run's status, incidents and newest checkpoint."""

    folder: RunFolder
    status: str
    run_state: RunState
    checkpoint: Checkpoint | None
    damaged_checkpoints: list[str]

    @classmethod
    def of(cls, folder: RunFolder) -> "Report":
        run_state = read_run_state(folder)
        status: str = run_state.outcome or ("running" if run_state.live or _still_saving(run_state) else "failed")
        if run_state.queued:
            status = "queued"
        if status == "failed" and run_state.outcome is None and not run_state.stops:
            summary = "The run's processes are gone and recorded no end: they were killed, or the machine went down."
            run_state.incidents.append(Incident(cause="killed", certain=False, step=run_state.steps, summary=summary))
        checkpoints, damaged = list_checkpoints(folder)
        return cls(
            folder=folder,
            status=status,
            run_state=run_state,
            checkpoint=next(iter(checkpoints), None),
            damaged_checkpoints=damaged,
        )

    @property
    def stops_first(self) -> list[Incident]:
        """Every incident, in the order in which a reader wants them."""
        return sorted(self.run_state.incidents, key=lambda incident: incident.action != "stopped")

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "status": self.status,
            "steps": self.run_state.steps,
            "restarts": self.run_state.restarts,
            "checkpoint": self.checkpoint and _checkpoint_json(self.checkpoint),
            "incidents": [incident.to_json() for incident in self.run_state.incidents],
            "notes": self.run_state.notes,
            "dir": display_path(self.folder.path),
            "exit_code": self.run_state.exit_code,
        }


def _still_saving(run_state: RunState) -> bool:
    return not all(writer.wait(WRITER_WAIT_OF_REPORT_S) for writer in run_state.writers)


def _checkpoint_json(checkpoint: Checkpoint) -> dict[str, Any]:
    weights = str(checkpoint.file(MAIN_MODEL)) if MAIN_MODEL in checkpoint.entries else None
    return {"step": checkpoint.step, "exact": checkpoint.exact, "weights": weights}
