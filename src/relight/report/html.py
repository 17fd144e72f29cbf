"""The HTML view: one file that needs no network and has no script."""

import re
from datetime import datetime
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from relight.incidents.incident import Incident
from relight.record.metrics import latest_figures
from relight.report.plot import steps_svgs
from relight.report.report import Report
from relight.report.text import gap_lines, incident_line, incident_text, saved_lines, status_line
from relight.report.trainings import training_lines
from relight.util.ansi import ANSI_ESCAPE
from relight.util.files import read_tail
from relight.util.format import format_bytes
from relight.util.secrets import known_secrets, scrubbed

_MAX_IN_FULL = 5
_MAX_IN_BRIEF = 1000
_LOG_BYTES = 64 << 10
_LOG_LINES = 200
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def report_html(report: Report) -> str:
    lead = report.lead
    run_state = lead.run_state
    in_full, in_brief = _divided(report.stops_first)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["format_bytes"] = format_bytes
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    page = template.render(
        status=report.status,
        title=status_line(report),
        started=datetime.fromtimestamp(run_state.started).astimezone() if run_state.started else None,
        in_full=[_card(incident, run_state.ranks) for incident in in_full],
        in_brief=[incident_line(incident, run_state.ranks) for incident in in_brief[:_MAX_IN_BRIEF]],
        left_out=max(0, len(in_brief) - _MAX_IN_BRIEF),
        saved=[
            *(map(training_lines, report.trainings) if report.trainings else saved_lines(report)),
            *gap_lines(report),
        ],
        charts=steps_svgs(lead.folder),
        ranks=latest_figures(lead.folder),
        log=_end_of_log(report.folder.output),
    )
    return _UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", page)


def _divided(incidents: list[Incident]) -> tuple[list[Incident], list[Incident]]:
    """Return the first incident of each kind, and the rest."""
    first: dict[object, Incident] = {}
    rest = []
    for incident in incidents:
        kind = (incident.action, incident.cause, incident.rank, incident.file, incident.line)
        if kind not in first and len(first) < _MAX_IN_FULL:
            first[kind] = incident
        else:
            rest.append(incident)
    return list(first.values()), rest


def _card(incident: Incident, ranks: int) -> dict[str, Any]:
    headline, *lines = incident_text(incident, ranks).split("\n")
    body = "\n".join(line.removeprefix("  ") for line in lines)
    return {"action": incident.action, "headline": headline, "body": body, "advice": incident.advice}


def _end_of_log(path: Path) -> str:
    """Return the log's end as a terminal would have shown it, without credentials: the page may be passed on."""
    data = read_tail(path, _LOG_BYTES + 1)  # One more byte shows whether the first line is cut.
    text = data[-_LOG_BYTES:].decode(errors="replace")
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in re.sub(ANSI_ESCAPE, "", text).rstrip().split("\n")]
    whole = lines[1:] if len(data) > _LOG_BYTES and len(lines) > 1 else lines
    return "\n".join(scrubbed("\n".join(whole), known_secrets(), thorough=True).split("\n")[-_LOG_LINES:])
