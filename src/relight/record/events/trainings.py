"""What a run's event log says of the trainings under its command, and of what was not covered."""

from dataclasses import dataclass, field
from typing import Any

from relight.incidents.incident import Incident, Outcome
from relight.record.config import Program
from relight.record.folder import OWN_PLACE, RunFolder
from relight.util.process import ProcessId
from relight.util.validate import from_json


@dataclass(frozen=True)
class Gap:
    """Something that relight has not covered, and the reason."""

    what: str
    why: str
    unsaid: bool = field(default=False, compare=False)  # The process that found it has left it to the supervisor.


@dataclass(frozen=True)
class Trainer:
    """A process that has begun to train."""

    program: Program
    process: ProcessId
    followed: bool  # The supervisor has not started it as its trainer, and so does not watch it.
    can_replay: bool
    crc32: int | None  # of its script


@dataclass(kw_only=True)
class Trainings:
    """The trainers that write to this folder, and the places of all trainings under the run's command."""

    trainers: dict[int, Trainer] = field(default_factory=dict)  # by rank
    outcome: Outcome | None = None  # of a followed trainer that is no rank
    places: dict[str, str] = field(default_factory=dict)  # each with its key, in the order in which they began
    earlier_places: dict[str, str] = field(default_factory=dict)  # those of the folder's earlier starts
    earlier_homes: list[str] = field(default_factory=list)  # the working directories of those starts
    asides: list[Incident] = field(default_factory=list)  # failures of processes that have not trained
    gaps: list[Gap] = field(default_factory=list)

    @property
    def has_followed(self) -> bool:
        """Whether any process has trained that the supervisor has not started as its trainer."""
        return any(trainer.followed for trainer in self.trainers.values()) or bool(self.places.keys() - {OWN_PLACE})

    def folders_in(self, root: RunFolder) -> list[RunFolder]:
        """Return the run folder and the folders of the trainings of all its starts."""
        return list(dict.fromkeys([root, *map(root.of_training, self.earlier_places | self.places)]))

    def is_own_trainer(self, rank: int) -> bool:
        return rank in self.trainers and not self.trainers[rank].followed

    def leaves_out(self, rank: int) -> bool:
        """Return whether the training is done by others than the process that this rank's supervisor watches."""
        return self.has_followed and not self.is_own_trainer(rank)

    def next_start(self, home: str | None) -> "Trainings":
        """Return the state with which the next start begins. `home` is the working directory of this one."""
        homes = list(dict.fromkeys(filter(None, [*self.earlier_homes, home])))
        return Trainings(earlier_places=self.earlier_places | self.places, earlier_homes=homes)

    def apply(self, event: dict[str, Any]) -> None:
        match event["event"]:
            case "training":
                program, process = Program.from_record(event), from_json(ProcessId, event["process"])
                self.trainers[event.get("rank", 0)] = Trainer(
                    program, process, event["followed"], event["can_replay"], event.get("crc32")
                )
            case "training-end":
                self.outcome = event["outcome"]
            case "claim":
                self.places[event["place"]] = event["key"]
            case "restart" if event.get("whole"):
                self.earlier_places, self.places = self.earlier_places | self.places, {}
            case "release":
                self.places.pop(event["place"], None)
            case "aside":
                self.asides.append(Incident.from_json(event["incident"]))
            case "gap" if (gap := from_json(Gap, event)) not in self.gaps:
                self.gaps.append(gap)
