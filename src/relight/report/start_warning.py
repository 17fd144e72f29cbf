"""The warning before a doomed start. A module apart, so that a healthy start imports next to nothing."""

import contextlib
import ctypes


def start_warning() -> str | None:
    """Return a warning if this interpreter's torch can use none of the machine's GPUs. Never raises."""
    # Without a driver there is nothing to check, and a fault in the check must not cost the user a run.
    with contextlib.suppress(Exception):
        ctypes.CDLL("libnvidia-ml.so.1")
        from relight.diagnose.doctor.preflight import preflight

        if diagnosis := preflight():
            from relight.report.doctor import warning_text

            return warning_text(diagnosis)
    return None
