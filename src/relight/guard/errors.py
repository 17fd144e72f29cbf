"""The exceptions that the guard raises, and the facts that it adds to torch's own."""

import sys

from relight.incidents.incident import Incident
from relight.report.text import incident_text
from relight.util.own_faults import mark_for_script

_ATTRIBUTE = "_relight_incident"


class BadBatchError(RuntimeError):
    """Bad data was stopped before it reached the weights. The device is still usable."""


class BadIndexError(BadBatchError, IndexError):
    """The CPU raises IndexError for some bad indices and RuntimeError for others; code may expect either."""


def error_for(incident: Incident) -> BadBatchError:
    is_index = incident.cause in ("index-out-of-range", "label-out-of-range")
    error = (BadIndexError if is_index else BadBatchError)(incident_text(incident))
    setattr(error, _ATTRIBUTE, incident)
    mark_for_script(error)
    return error


def add_facts(error: Exception, incident: Incident) -> None:
    """Attach the incident to one of torch's own exceptions, and show it as a note."""
    setattr(error, _ATTRIBUTE, incident)
    if sys.version_info >= (3, 11):
        error.add_note(_note(incident))


def incident_in(error: BaseException) -> Incident | None:
    """Return the incident of an exception that the guard has raised or added to."""
    return vars(error).get(_ATTRIBUTE)


def shows_incident(error: BaseException) -> bool:
    """Return whether the exception's own text tells its incident in full. Python 3.10 has no notes."""
    return isinstance(error, BadBatchError) or (incident_in(error) is not None and sys.version_info >= (3, 11))


def take_incident(error: BaseException) -> Incident | None:
    """Return the exception's incident, and take its facts out of the text: they are about to be printed under it."""
    incident = incident_in(error)
    if incident and isinstance(error, BadBatchError):
        error.args = (incident.summary,)
    elif incident and _note(incident) in (notes := getattr(error, "__notes__", [])):
        notes.remove(_note(incident))
    return incident


def _note(incident: Incident) -> str:
    return f"relight: {incident_text(incident)}"
