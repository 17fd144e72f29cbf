"""The terminal view: what happened and where, what was saved, and what to do next."""

import shlex
from collections import Counter
from collections.abc import Sequence

from relight.incidents.causes.catalogue import cause_named
from relight.incidents.incident import Incident
from relight.record.checkpoint.exports import pretrained_folders
from relight.record.checkpoint.manifest import (
    LOOPS,
    LOOSE_TENSORS,
    MAIN_MODEL,
    OWNERS,
    POSITION,
    Checkpoint,
    SaveResult,
    resumable_step,
)
from relight.record.config import Program
from relight.record.events.reader import run_state_if_readable
from relight.record.folder import RunFolder
from relight.record.resuming import resumes_on_request
from relight.report.report import Report
from relight.util.files import display_path
from relight.util.format import counted, listed, samples_named

_MAX_IN_FULL = 3
_MAX_IN_BRIEF = 10
_ACTION_NOTES = {
    "skipped": " (step skipped)",
    "split": " (batch split; training went on)",
    "warned": " (a warning; training went on)",
    "restarted": " (restarted)",
    "rolled-back": " (rolled back; training went on)",
}
BEFORE_DIVERGENCE = "That is from before the loss diverged."
AFTER_DIVERGENCE = "Beware: the loss had diverged by then."
_ENTRY_WORDS = {MAIN_MODEL: "weights", POSITION: "the place in the data"}


def headline(incident: Incident, ranks: int = 1) -> str:
    """Return an incident's first line. It names the rank only if the run has several `ranks`."""
    guess = "" if incident.certain else "probably "
    when = "" if incident.step is None else f" at step {incident.step}"
    where = f" on rank {incident.rank}" if ranks > 1 and incident.rank is not None else ""
    return f"{guess}{cause_named(incident.cause).title}{where}{when}{_ACTION_NOTES.get(incident.action, '')}"


def incident_text(incident: Incident, ranks: int = 1) -> str:
    lines = incident.summary.splitlines()
    if incident.file:
        lines.append(f"{display_path(incident.file)}:{incident.line}   {incident.source or ''}".rstrip())
    return "\n  ".join([headline(incident, ranks), *lines, *incident.details])


def incident_line(incident: Incident, ranks: int = 1) -> str:
    if not incident.samples:
        return headline(incident, ranks)
    among = "" if incident.samples_exact else "among "
    return f"{headline(incident, ranks)}: {among}{samples_named(incident.samples)}"


def advice_text(advice: Sequence[str]) -> str:
    steps = [f"  {number}. {step}" for number, step in enumerate(advice, start=1)]
    return "\n".join(["Next:", *steps]) if steps else ""


def saved_text(checkpoint: Checkpoint) -> str:
    words, main = dict(_ENTRY_WORDS), checkpoint.entries.get(MAIN_MODEL)
    several_models = sum(entry.kind == "model" for entry in checkpoint.entries.values()) > 1
    if several_models and main and main.variable not in (None, MAIN_MODEL):
        words[MAIN_MODEL] += f" ({main.variable})"
    if checkpoint.lacks_weights:
        words[MAIN_MODEL] = f"part of the {words[MAIN_MODEL]}"
    for name, entry in checkpoint.entries.items():
        if entry.kind == LOOSE_TENSORS:
            words[name] = f"{name} ({listed([key for key in entry.state if key != OWNERS])})"
    names = [words.get(name, name) for name in checkpoint.entries if name != LOOPS]
    saved = f"Saved: {listed(names)} as of step {checkpoint.step}, in {display_path(checkpoint.path)}"
    if checkpoint.path.is_symlink():
        saved += f"\n  The disk was full, so that is a link to a temporary folder. Copy {checkpoint.path.resolve()}"
    pretrained = [f"from_pretrained({display_path(path)!r}) loads it." for path in pretrained_folders(checkpoint.path)]
    return "\n  ".join([saved, *pretrained, *checkpoint.notes])


def resume_advice(program: Program, folder: RunFolder) -> str:
    if program.cwd is None:  # A notebook or a prompt.
        return f"To resume: pass dir={display_path(folder.path)!r} to relight.Run or the callback."
    run_state, where = run_state_if_readable(folder), shlex.quote(display_path(folder.path))
    needs_flag = resumes_on_request(folder) or "--resume" in run_state.options
    if any(folder.jobs.glob("*/job.json")):  # `relight run` would train on the login node, and on one node's ranks.
        return f"To resume: submit the job again, with {'--resume ' * needs_flag}--dir {where}"
    if needs_flag and run_state.is_inside_launcher:
        return advice_inside_launcher(folder)
    if needs_flag:
        since = f" from step {step}" if (step := resumable_step(folder)) and not folder.trainings.exists() else ""
        return f"To resume{since}: relight resume {where}"
    return f"To resume: {program.command_with('--dir', display_path(folder.path))}"


def advice_inside_launcher(folder: RunFolder) -> str:
    where = shlex.quote(display_path(folder.path))
    return f"To resume: start the ranks as before, with relight run --resume --dir {where}"


def not_saved_text(why: str) -> str:
    return f"Not saved: {why}"


def save_result_text(result: SaveResult) -> str:
    """Return the lines that say what was saved, or why nothing was. Empty if there was nothing to save."""
    if result.problem:
        return not_saved_text(result.problem)
    lines = [saved_text(result.checkpoint)] if result.checkpoint else []
    return "\n".join([*lines, *(f"  {remark}" for remark in result.remarks)])


def ending_text(incidents: Sequence[Incident], saved: str, ranks: int = 1) -> str:
    """Return the message for the incidents that ended a run, root cause first."""
    advice = advice_text(incidents[0].advice if incidents else [])
    paragraphs = [f"relight: {incident_text(incident, ranks)}" for incident in incidents]
    return "\n\n".join(filter(None, [*paragraphs, "\n".join(filter(None, [saved, advice]))]))


def report_text(report: Report) -> str:
    """Return the report of one folder. report/trainings.py puts those of a command's trainings together."""
    ordered, ranks = report.stops_first, report.run_state.ranks
    in_full, in_brief = ordered[:_MAX_IN_FULL], ordered[_MAX_IN_FULL:]
    brief = [incident_line(incident, ranks) for incident in in_brief[:_MAX_IN_BRIEF]]
    if len(in_brief) > _MAX_IN_BRIEF:
        brief.append(f"... and {len(in_brief) - _MAX_IN_BRIEF} more: --json lists them all.")
    closing = [*saved_lines(report), advice_text(ordered[0].advice if ordered else [])]
    paragraphs = [
        status_line(report),
        *(incident_text(incident, ranks) for incident in in_full),
        "\n".join(brief),
        "\n".join([*report.run_state.notes, *gap_lines(report)]),
        "\n".join(filter(None, closing)),
    ]
    return "\n\n".join(filter(None, paragraphs))


def status_line(report: Report) -> str:
    run_state = report.run_state
    line = f"{display_path(report.folder.path)}: {run_state.program.title if run_state.program else 'the run'} "
    verbs = {"queued": "is queued", "running": "is running", "interrupted": "was interrupted"}
    line += verbs.get(report.status, report.status)
    if report.trainings:
        return f"{line} ({counted(len(report.trainings), 'training')})"
    if not (report.has_seen_training or run_state.incidents or report.status == "queued"):
        code = f" with exit code {run_state.exit_code}" if (run_state.exit_code or 0) > 0 else ""
        return f"{line}{code}, and no training {'has been seen yet' if report.status == 'running' else 'was seen'}"
    if run_state.steps is not None:
        line += f" after {counted(run_state.steps, 'step')}"
    actions = Counter(incident.action for incident in run_state.incidents)
    skipped = len({incident.step for incident in run_state.incidents if incident.action == "skipped"})
    facts = [
        counted(run_state.ranks, "rank") if run_state.ranks > 1 else "",
        f"exit code {run_state.exit_code}" if report.status == "failed" and (run_state.exit_code or 0) > 0 else "",
        f"{skipped} skipped" if skipped else "",
        counted(run_state.restarts, "restart") if run_state.restarts else "",
        counted(actions["rolled-back"], "rollback") if actions["rolled-back"] else "",
        counted(actions["warned"], "warning") if actions["warned"] else "",
        "" if actions or (report.status == "failed" and not run_state.exit_code) else "no incidents",
    ]
    return f"{line} ({', '.join(filter(None, facts))})" if any(facts) else line


def gap_lines(report: Report) -> list[str]:
    return [f"Not covered: {gap.what}: {gap.why}." for gap in report.gaps]


def saved_lines(report: Report) -> list[str]:
    lines = [f"Not usable: {problem}" for problem in report.damaged_checkpoints]
    if report.run_state.not_saved:
        lines.append(not_saved_text(report.run_state.not_saved))
    if report.checkpoint:
        lines.append(saved_text(report.checkpoint))
        if divergence := report.run_state.divergence:
            is_good = report.checkpoint.step <= divergence.good_step
            lines.append(f"  {BEFORE_DIVERGENCE if is_good else AFTER_DIVERGENCE}")
        if report.checkpoint.created < report.run_state.started:
            lines.append("  An earlier run in this folder saved it.")
        can_resume = report.run_state.resumable or resumes_on_request(report.folder)
        if can_resume and report.run_state.program and report.status in ("failed", "interrupted"):
            lines.append(resume_advice(report.run_state.program, report.folder))
    return lines
