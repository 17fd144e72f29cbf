"""Keeping a run that has the same trouble again and again from flooding the user."""

import math
from collections.abc import Hashable

from relight.incidents.incident import Incident

PAUSE_S = 600.0


class RateLimit:
    """Lets one incident of each kind through at once, and after that the latest one for each pause."""

    def __init__(self) -> None:
        self._sent_at: dict[Hashable, float] = {}
        self._waiting: dict[Hashable, Incident] = {}

    def due(self, news: list[Incident], now: float) -> list[Incident]:
        """Take in what has happened, and return what is to be sent."""
        passed = [self._waiting.pop(kind) for kind in list(self._waiting) if self._claim(kind, now)]
        for incident in news:
            if self._claim(kind := (incident.action, incident.cause), now):
                passed.append(incident)
            else:
                self._waiting[kind] = incident
        return passed

    def _claim(self, kind: Hashable, now: float) -> bool:
        if is_free := now - self._sent_at.get(kind, -math.inf) >= PAUSE_S:
            self._sent_at[kind] = now
        return is_free
