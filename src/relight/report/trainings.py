"""The terminal view of a command, under which there may have been several trainings."""

import shlex
from collections.abc import Sequence
from dataclasses import replace

from relight.incidents.incident import Incident
from relight.record.checkpoint.manifest import Checkpoint, SaveResult, resumable_step
from relight.record.events.reader import RunState
from relight.record.folder import RunFolder
from relight.report.report import Report
from relight.report.text import ending_text, report_text, save_result_text, saved_text, status_line
from relight.util.files import display_path
from relight.util.format import counted

_MAX_IN_FULL = 3
_MAX_STOPS_SHOWN = 3


def command_text(report: Report) -> str:
    """Return what `relight report` prints. Of many trainings, only those that matter most are shown in full."""
    if not report.trainings:
        return report_text(report)
    in_full = sorted(
        report.trainings, key=lambda training: (training is not report.lead, training.status == "finished")
    )
    blocks = [
        report_text(_as_its_script(training)) if training in in_full[:_MAX_IN_FULL] else training_lines(training)
        for training in report.trainings
    ]
    rest = [report_text(part) for part in report.parts[len(report.trainings) :] if part.stops_first or part.gaps]
    return "\n\n".join([status_line(report), *blocks, *rest])


def training_lines(training: Report) -> str:
    saved = f"\n{saved_text(training.checkpoint)}" if training.checkpoint else ""
    return status_line(_as_its_script(training)) + saved


def closing_text(report: Report, folders: Sequence[RunFolder]) -> str:
    """Return the last message of a command that has not finished, on those of its trainings that are in `folders`."""
    parts = [part for part in report.parts if part.folder in folders or part.folder == report.folder]
    own = [part for part in parts if part.folder in folders or not part.run_state.trainings.trainers]
    ended = [part for part in own if part.run_state.stops or _has_ended_early(part)]
    ended.sort(key=lambda part: part.folder != report.lead.folder)
    blocks = [_ending_of(part, is_one_of_several=len(report.trainings) > 1) for part in ended[:_MAX_IN_FULL]]
    if len(ended) > _MAX_IN_FULL:
        more, where = counted(len(ended) - _MAX_IN_FULL, "more training"), shlex.quote(display_path(report.folder.path))
        blocks.append(f"relight: {more} did not finish. See: relight report {where}")
    return "\n\n".join(blocks)


def first_stops(run_state: RunState) -> list[Incident]:
    """Return the first few of the incidents that have ended a training at its earliest failing step."""
    return [stop for stop in run_state.stops[:_MAX_STOPS_SHOWN] if stop.step == run_state.stops[0].step]


def last_saved_text(folder: RunFolder, run_state: RunState, checkpoint: Checkpoint | None) -> str:
    """Say what a training that has ended has left, and how far that is behind."""
    if run_state.open_handovers:
        return "The last snapshot is in memory, and is being written to disk."
    remarks = []
    if checkpoint and checkpoint.origin == "snapshot" and checkpoint.step < (run_state.steps or 0):
        why = "not all ranks could save their present state" if run_state.group else "the present state was lost"
        remarks.append(f"That is the last snapshot: {why}.")
    if checkpoint and run_state.resumable and (step := resumable_step(folder)) < checkpoint.step:
        remarks.append(f"A resume starts from the snapshot of step {step}.")
    return save_result_text(SaveResult(checkpoint, None if checkpoint else run_state.not_saved, remarks=remarks))


def _has_ended_early(training: Report) -> bool:
    has_trained = training.run_state.trainings.trainers and training.has_seen_training
    return bool(has_trained) and training.run_state.training_outcome in ("failed", "interrupted")


def _ending_of(training: Report, *, is_one_of_several: bool) -> str:
    run_state, checkpoint = training.run_state, training.checkpoint
    checkpoint = checkpoint if checkpoint and checkpoint.created >= run_state.started else None
    saved = last_saved_text(training.folder, run_state, checkpoint)
    script = run_state.script if is_one_of_several and run_state.trainings.trainers else None
    heading = [f"relight: in {shlex.join(script.words)}:"] if script else []
    if run_state.stops:
        return "\n".join([*heading, ending_text(first_stops(run_state), saved, run_state.ranks)])
    what = "stopped" if run_state.training_outcome == "interrupted" else "the script exited with an error"
    return "\n".join(filter(None, [*heading, f"relight: {what} at step {run_state.steps}", saved]))


def _as_its_script(training: Report) -> Report:
    """Return the report under the name of the script that has trained. Only the whole command can be resumed."""
    run_state = training.run_state
    return replace(training, run_state=replace(run_state, program=run_state.script, resumable=False, exit_code=None))
