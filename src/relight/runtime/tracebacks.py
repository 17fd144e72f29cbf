"""Uncaught errors and their tracebacks, as far as they can be handled without torch."""

import os
import sys
import traceback
from dataclasses import replace
from types import TracebackType

from relight.incidents.exceptions import MAX_QUOTED_CHARACTERS, incident_of_exception
from relight.incidents.incident import Incident
from relight.util.entrypoints import PACKAGE
from relight.util.errors import chain_of
from relight.util.files import display_path
from relight.util.own_faults import is_own_mistake

OWN_FILES = f"{PACKAGE}{os.sep}"


def hide_own_frames(error: BaseException) -> None:
    """Remove relight's frames from the tracebacks of an error and of its causes, unless it is at fault."""
    for link in chain_of(error):
        if is_own_mistake(link):
            continue
        entries = []
        entry = link.__traceback__
        while entry is not None:
            if not entry.tb_frame.f_code.co_filename.startswith(OWN_FILES):
                entries.append(entry)
            entry = entry.tb_next
        trace = None
        for entry in reversed(entries):
            trace = TracebackType(trace, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
        link.__traceback__ = trace


def uncaught_error() -> BaseException | None:
    """Return an uncaught error that relight's hook never saw, because the script has replaced the hook.

    A prompt or a test runner also leaves errors in `sys.last_value`, and those do not count.
    """
    error, trace = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
    from_the_top = trace is not None and trace.tb_frame.f_globals.get("__name__") in ("__main__", "runpy")
    return error if from_the_top and not hasattr(sys, "ps1") else None


def incident_without_torch(error: BaseException) -> Incident:
    """Return the incident behind an error from its traceback alone, as for a script that has not imported torch."""
    text = "".join(traceback.format_exception_only(error)).strip()
    incident = replace(incident_of_exception(error), step=0, summary=text[:MAX_QUOTED_CHARACTERS])
    if isinstance(error, SyntaxError) and error.filename:
        summary, source = f"{type(error).__name__}: {error.msg}", (error.text or "").strip()
        return replace(incident, file=display_path(error.filename), line=error.lineno, summary=summary, source=source)
    libraries = ("<", sys.prefix + os.sep + "lib", sys.base_prefix + os.sep + "lib")
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(libraries):
            return replace(incident, file=display_path(frame.filename), line=frame.lineno, source=frame.line)
    return incident
