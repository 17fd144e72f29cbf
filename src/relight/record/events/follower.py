"""Reading what is new in the event logs of a run that is under way."""

from contextlib import suppress
from dataclasses import replace

from relight.incidents.incident import Incident
from relight.record.events.reader import DAMAGED_EVENT, ChangingRunState, incident_in, parsed_event
from relight.record.folder import RunFolder
from relight.util.files import open_to_read


class EventFollower:
    """Follows the events after the time `since`, in a run folder and in those of its trainings."""

    def __init__(self, since: float) -> None:
        self._since, self._offsets = since, dict[RunFolder, int]()
        self._root_state = ChangingRunState()
        self._stops: list[Incident] = []  # of the present attempt

    def survived_in(self, root: RunFolder) -> list[Incident]:
        """Return the warnings, rollbacks and restarts since the last call."""
        folders = self._root_state.of(root).trainings.folders_in(root)
        events, found = [], []
        for line in (line for folder in folders for line in self._new_lines(folder)):
            with suppress(*DAMAGED_EVENT):
                if (event := parsed_event(line))["time"] >= self._since:
                    has_incident = event["event"] in ("incident", "diagnosis")
                    events.append((event["time"], event["event"], incident_in(event) if has_incident else None))
        for _, kind, incident in sorted(events, key=lambda each: each[0]):
            if kind == "restart":  # Where no rank has recorded a cause, the reader has inferred one.
                inferred = [each for each in self._root_state.of(root).incidents if each.action == "restarted"]
                found += [replace(each, action="restarted") for each in self._stops[:1] or inferred[-1:]]
                self._stops = []
            elif incident and incident.action == "stopped":
                self._stops[len(self._stops) - (kind == "diagnosis") :] = [incident]
            elif incident and incident.action in ("warned", "rolled-back"):
                found.append(incident)
        return found

    def _new_lines(self, folder: RunFolder) -> list[bytes]:
        with suppress(OSError), open_to_read(folder.events) as file:
            file.seek(offset := self._offsets.get(folder, 0))
            whole, end, _ = file.read().rpartition(b"\n")
            self._offsets[folder] = offset + len(whole) + len(end)
            return whole.splitlines()
        return []
