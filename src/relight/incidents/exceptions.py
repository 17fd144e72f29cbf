"""Turning an exception into an incident.

torch and its libraries tell most errors apart only by their wording. That text is read here, once, and everything
else decides from the incident's fields.
"""

import re
import traceback
from contextlib import suppress

from relight.incidents.causes.catalogue import recognize
from relight.incidents.incident import Incident
from relight.util.ansi import ANSI_ESCAPE
from relight.util.own_faults import is_own_mistake, own_line

MAX_QUOTED_CHARACTERS = 400


def incident_of_exception(error: BaseException) -> Incident:
    """Return an incident with the exception's cause, summary and advice, and nothing of where it happened."""
    text = f"{type(error).__name__}: {message_of(error)}".removesuffix(": ")
    summary = _summary_line(text)[:MAX_QUOTED_CHARACTERS]
    if is_own_mistake(error):
        details = [f"It was raised in {own_line(error)}: probably relight's fault, not the script's."]
        return Incident(cause="exception", summary=summary, details=details, error_type=type(error).__name__)
    frames = traceback.extract_tb(error.__traceback__)
    found = recognize(text, [(each.filename, each.name) for each in frames], (frames[-1].line or "") if frames else "")
    # A guess gives its advice, but not its name, on which restarts are decided.
    return Incident(
        cause=found.cause.name if found and found.certain else "exception",
        summary=summary,
        details=[f"Probable cause: {found.cause.title}."] if found and not found.certain else [],
        advice=found.advice if found else [],
        error_type=type(error).__name__,
        worker_died="DataLoader worker (pid" in summary,
        device_error="CUDA error" in summary or "cuDNN" in summary,
    )


def is_batch_of_one_error(error: BaseException) -> bool:
    """Return whether batch norm has refused a batch with a single value for each channel."""
    return "Expected more than 1 value per channel" in message_of(error)


def is_torchscript_error(error: BaseException) -> bool:
    """Return whether TorchScript's interpreter has raised this in the place of an op's own exception."""
    return "TorchScript" in message_of(error)


def message_of(error: BaseException) -> str:
    """Return the exception's text without colours, or nothing if its `__str__` fails."""
    with suppress(Exception):
        return re.sub(ANSI_ESCAPE, "", str(error)).strip()
    return ""


def _summary_line(text: str) -> str:
    lines = text.splitlines()
    if "Traceback (most recent call last)" not in text:
        return lines[0]
    # A worker's error arrives as a whole traceback inside the message of another.
    return next((line for line in reversed(lines) if re.match(r"[\w.]+(Error|Exception)\b", line)), lines[0])
