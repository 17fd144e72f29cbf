"""What a run folder says, gathered once for every view."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from relight.incidents.incident import Incident
from relight.record.checkpoint.manifest import MAIN_MODEL, Checkpoint, list_checkpoints
from relight.record.checkpoint.room import before_divergence
from relight.record.events.reader import RunState, read_run_state, trainings_in
from relight.record.events.trainings import Gap
from relight.record.folder import RunFolder
from relight.util.files import display_path
from relight.util.timeouts import WRITER_WAIT_OF_REPORT_S

FORMAT = 1
_NO_TRAINING = Gap("The training", "none was seen: no optimizer has stepped, and no weights were updated by hand")


@dataclass(frozen=True, kw_only=True)
class Report:
    """A run's status, incidents and newest checkpoint. After a divergence that is the newest from before it."""

    folder: RunFolder
    status: str
    run_state: RunState
    checkpoint: Checkpoint | None
    damaged_checkpoints: list[str]
    trainings: Sequence["Report"] = ()  # those under the command, unless there is just one, in the run folder itself

    @classmethod
    def of(cls, folder: RunFolder) -> "Report":
        whole = cls._of_folder(folder)
        if (folders := trainings_in(folder, whole.run_state)) in ([], [folder]):
            return whole
        parts = (whole if other == folder else cls._of_folder(other) for other in folders)
        trainings = [replace(part, status=part.run_state.training_outcome or part.status) for part in parts]
        has_failed = whole.status == "finished" and any(training.status == "failed" for training in trainings)
        return replace(whole, trainings=trainings, status="failed" if has_failed else whole.status)

    @classmethod
    def _of_folder(cls, folder: RunFolder) -> "Report":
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
            checkpoint=(run_state.divergence and before_divergence(folder)) or next(iter(checkpoints), None),
            damaged_checkpoints=damaged,
        )

    @property
    def lead(self) -> "Report":
        """The training that matters most: the first to fail, or else the last that is unfinished, or else the last."""
        if failed := [training for training in self.trainings if training.status == "failed"]:
            return min(failed, key=lambda training: training.run_state.stopped_at or math.inf)
        return max(reversed(self.trainings), key=lambda training: training.status != "finished", default=self)

    @property
    def parts(self) -> list["Report"]:
        """The reports of all folders of the run, each once."""
        is_listed = any(training.folder == self.folder for training in self.trainings)
        return [*self.trainings, *([] if is_listed else [replace(self, trainings=())])]

    @property
    def incidents(self) -> list[Incident]:
        """Those of all trainings, beginning with the lead's."""
        parts = sorted(self.parts, key=lambda part: part.folder != self.lead.folder)
        return [incident for part in parts for incident in part.run_state.incidents]

    @property
    def stops_first(self) -> list[Incident]:
        """Every incident, in the order in which a reader wants them."""
        return sorted(self.incidents, key=lambda incident: incident.action != "stopped")

    @property
    def root_cause(self) -> Incident | None:
        """The incident that has ended the run, or else the divergence that it has not got over."""
        is_diverged = any(part.run_state.divergence for part in self.parts)
        stops = [incident for incident in self.incidents if incident.action == "stopped"]
        divergences = [incident for incident in self.incidents if is_diverged and incident.cause == "divergence"]
        return next(iter(stops + divergences[::-1]), None)

    @property
    def has_ended_well(self) -> bool:
        """Whether the run has finished, and not with a loss that had diverged."""
        return self.status == "finished" and self.root_cause is None

    @property
    def has_seen_training(self) -> bool:
        return any(part.run_state.steps or part.checkpoint for part in self.parts)

    @property
    def gaps(self) -> list[Gap]:
        return list(dict.fromkeys(gap for part in self.parts for gap in part.run_state.trainings.gaps))

    def to_json(self) -> dict[str, Any]:
        lead = self.lead
        return {
            "format": FORMAT,
            "status": self.status,
            "steps": lead.run_state.steps,
            "restarts": lead.run_state.restarts,
            "checkpoint": lead.checkpoint and _checkpoint_json(lead.checkpoint),
            "incidents": [incident.to_json() for incident in self.incidents],
            "notes": [note for part in self.parts for note in part.run_state.notes],
            "dir": display_path(self.folder.path),
            "exit_code": self.run_state.exit_code,
            "resumes": [{"step": step, "check": check} for step, check in lead.run_state.resumes],
            "protection": self._protection_json(),
            "trainings": [each._training_json() for each in self.trainings or [self] * self.has_seen_training],
        }

    def _training_json(self) -> dict[str, Any]:
        return {
            "dir": display_path(self.folder.path),
            "program": self.run_state.script and self.run_state.script.name,
            "status": self.run_state.training_outcome or self.status,
            "steps": self.run_state.steps,
            "ranks": self.run_state.ranks,
            "checkpoint": self.checkpoint and _checkpoint_json(self.checkpoint),
            "incidents": [incident.to_json() for incident in self.run_state.incidents],
        }

    def _protection_json(self) -> dict[str, Any]:
        has_snapshots = any(part.run_state.device or part.checkpoint for part in self.parts)
        covered = ["guard", "gate", "rescue", *["snapshots"] * has_snapshots] if self.has_seen_training else []
        gaps = self.gaps or ([] if self.has_seen_training else [_NO_TRAINING])
        not_covered = [{"what": gap.what, "why": gap.why} for gap in gaps]
        return {"training_seen": self.has_seen_training, "covered": covered, "not_covered": not_covered}


def _still_saving(run_state: RunState) -> bool:
    return not all(writer.wait(WRITER_WAIT_OF_REPORT_S) for writer in run_state.writers)


def _checkpoint_json(checkpoint: Checkpoint) -> dict[str, Any]:
    weights = str(checkpoint.file(MAIN_MODEL)) if MAIN_MODEL in checkpoint.entries else None
    return {"step": checkpoint.step, "exact": checkpoint.exact, "weights": weights}
