"""Keeping the state from before a bad update that the policy `warn` lets through."""

import time

from relight.record.checkpoint.manifest import SaveResult
from relight.record.checkpoint.persist import prune
from relight.record.events.writer import EventWriter
from relight.report.text import save_result_text
from relight.runtime.checkpointer import Checkpointer
from relight.util.errors import RecordError

# A script that recovers at once may have a bad update at every other step.
_FREE_S = 10.0
_SHARE_OF_TIME = 0.05


class LastGoodState:
    """Writes checkpoints that stay when the run finishes, as often as a share of the time allows."""

    def __init__(self, checkpointer: Checkpointer, events: EventWriter) -> None:
        self._checkpointer, self._events = checkpointer, events
        self._spent_s, self._since = 0.0, time.monotonic()

    def keep(self, *, live: bool) -> str:
        """Write the `live` state, or else the last snapshot, and return the lines that say what was saved."""
        started, checkpointer = time.monotonic(), self._checkpointer
        if self._spent_s > _FREE_S + _SHARE_OF_TIME * (started - self._since):
            return ""
        try:
            if live:
                declared = checkpointer.declared
                state = declared.everything() if declared else checkpointer.discovered.for_snapshot()
                saved = SaveResult(checkpointer.write_live(state, "last-good"))
            else:
                saved = checkpointer.persist("last-good")
        except RecordError as problem:
            saved = SaveResult(problem=str(problem))
        prune(self._events.folder)
        self._spent_s += time.monotonic() - started
        return save_result_text(saved)
