"""Recording the trainer's incidents, and telling the user of those that the run survives."""

import dataclasses
import shlex
from collections import Counter
from collections.abc import Callable

from relight.incidents.advice import RunContext
from relight.incidents.incident import Incident
from relight.record.events.writer import EventWriter
from relight.report.text import advice_text, incident_line, incident_text
from relight.util.console import say
from relight.util.files import display_path
from relight.util.format import counted

_MAX_LINES = 10
_MAX_WARNINGS_RECORDED = 1000


class Reporter:
    """Takes every incident of a training process: selects its advice, adds the rank, records it and prints it."""

    def __init__(self, events: EventWriter, context: Callable[[], RunContext]) -> None:
        self._events, self._context = events, context
        self._actions: Counter[str] = Counter()
        self._kinds_explained: set[tuple[object, ...]] = set()
        self.last_stop: Incident | None = None

    def complete(self, incident: Incident) -> Incident:
        """Return the incident as the user is to see it: with the advice that applies here, and with this rank."""
        is_own = self._events.rank_info and incident.rank is not None and not incident.from_peer
        rank = self._events.rank if is_own else incident.rank
        return dataclasses.replace(incident, advice=self._context().select(incident.advice), rank=rank)

    def report(self, incident: Incident) -> Incident:
        """Record an incident, and return it completed. A stop is not printed here: its exception tells the user."""
        completed = self.complete(incident)
        if incident is self.last_stop:  # The gate has reported it, and its exception has since ended the script.
            return completed
        if incident.action == "stopped":
            self.last_stop = incident
        self._actions[incident.action] += 1
        if self._events.rank_info and incident.is_secondary:  # The rank at fault reports it.
            if incident.action == "stopped":
                self._events.secondary_failure(completed)
            return completed
        if incident.action != "warned" or self._actions["warned"] <= _MAX_WARNINGS_RECORDED:
            self._events.incident(completed)
        if incident.action != "stopped":
            self._print(completed)
        return completed

    def revise(self, incident: Incident) -> Incident:
        """Record a better description of the last stop in its place, and return it completed."""
        self._events.diagnosed(completed := self.complete(incident))
        return completed

    def sum_up(self, steps: int) -> None:
        """Say how many steps were skipped and how many warnings given, at the end of a run that had any."""
        facts = []
        if skipped := self._actions["skipped"]:
            facts.append(f"{skipped} of {counted(steps, 'step')} skipped")
        if rollbacks := self._actions["rolled-back"]:
            facts.append(counted(rollbacks, "rollback"))
        if warned := self._actions["warned"]:
            facts.append(counted(warned, "warning"))
        if facts and not self._events.rank:
            folder = shlex.quote(display_path(self._events.folder.path))
            say(f"relight: {', '.join(facts)}. See: relight report {folder}")

    def _print(self, incident: Incident) -> None:
        """Print the first of each kind in full, a few more as one line, and then none, so as not to flood the log."""
        count, ranks = self._actions[incident.action], self._events.ranks
        kind = (incident.action, incident.cause, incident.module, incident.file, incident.line)
        if kind not in self._kinds_explained and len(self._kinds_explained) < _MAX_LINES:
            self._kinds_explained.add(kind)
            say(f"relight: {incident_text(incident, ranks)}\n{advice_text(incident.advice)}".rstrip())
        elif count <= _MAX_LINES:
            say(f"relight: {incident_line(incident, ranks)}")
        elif count == _MAX_LINES + 1:
            say("relight: there are more like these; from here on they are only recorded.")
