"""What a notification says. Services cut a long one short, so the way to go on comes before the advice."""

import socket
from dataclasses import dataclass
from typing import Literal

from relight.incidents.incident import Incident
from relight.record.resuming import is_ambiguous, resume_points
from relight.report.report import Report
from relight.report.text import (
    advice_text,
    headline,
    incident_text,
    not_saved_text,
    resume_advice,
    saved_text,
    status_line,
)
from relight.util.files import display_path
from relight.util.format import printable
from relight.util.secrets import known_secrets, scrubbed

Kind = Literal["success", "warning", "failure"]  # as Apprise names them


@dataclass(frozen=True)
class Message:
    title: str
    body: str
    kind: Kind


def of_incident(report: Report, incident: Incident) -> Message:
    """Return the message for an incident that the run has survived."""
    title = f"{display_path(report.folder.path)}: {headline(incident, report.lead.run_state.ranks)}"
    return _message(report, title, incident, "warning")


def of_end(report: Report) -> Message:
    cause, title = report.root_cause, status_line(report)
    if cause and report.status == "failed":
        title = f"{display_path(report.folder.path)} failed: {headline(cause, report.lead.run_state.ranks)}"
    kind: Kind = "failure" if report.status == "failed" else "success" if report.has_ended_well else "warning"
    return _message(report, title, cause, kind)


def _message(report: Report, title: str, incident: Incident | None, kind: Kind) -> Message:
    program, lead = report.run_state.program, report.lead
    paragraphs = [
        f"{status_line(report)}, on {socket.gethostname()}{f' in {program.cwd}' if program and program.cwd else ''}",
        f"{incident_text(incident, lead.run_state.ranks)}\nCause: {incident.cause}" if incident else "",
        "\n".join(filter(None, [_saved(report), _how_to_resume(report)])),
        advice_text(incident.advice if incident else []),
    ]
    texts = (f"relight: {title}", "\n\n".join(filter(None, paragraphs)))
    title, body = (printable(scrubbed(text, known_secrets())) for text in texts)
    return Message(title, body, kind)


def _saved(report: Report) -> str:
    if report.has_ended_well:  # What is left then is an older snapshot.
        return ""
    if checkpoint := report.lead.checkpoint:
        return saved_text(checkpoint)
    if why := report.lead.run_state.not_saved:
        return not_saved_text(why)
    return "No checkpoint is on disk."


def _how_to_resume(report: Report) -> str:
    program, root = report.run_state.program, report.folder
    if report.status == "finished" or not program or not resume_points(root) or is_ambiguous(root):
        return ""
    return "The run goes on. Should it end:\n" * (report.status == "running") + resume_advice(program, root)
