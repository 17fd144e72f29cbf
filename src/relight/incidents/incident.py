"""One thing that went wrong in a run."""

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from relight.incidents.causes.catalogue import cause_named
from relight.util.validate import field_types, from_json

Action = Literal["stopped", "skipped", "split", "restarted", "warned", "rolled-back"]
Outcome = Literal["finished", "failed", "interrupted"]
Phase = Literal["data", "forward", "backward", "optimizer"]

_INTERNAL_FIELDS = ("error_type", "worker_died", "device_error", "from_peer", "dropped")


@dataclass(frozen=True, kw_only=True)
class Incident:
    """One failure or warning. The field names are those of the event log, and a field that is unknown is None."""

    cause: str
    certain: bool = True
    action: Action = "stopped"
    step: int | None = None
    phase: Phase | None = None
    op: str | None = None
    module: str | None = None
    file: str | None = None
    line: int | None = None
    value: int | float | None = None
    size: int | None = None
    samples: list[int] | None = None
    samples_exact: bool | None = None
    rank: int | None = 0
    ranks: list[dict[str, Any]] | None = None
    holder: str | None = None
    summary: str = ""
    advice: Sequence[str] = field(default_factory=list)
    source: str | None = None
    details: Sequence[str] = field(default_factory=list)
    # Facts for relight's own decisions, which the report leaves out.
    error_type: str | None = None  # the class of the exception
    worker_died: bool = False  # the exception tells of a DataLoader worker's death
    device_error: bool = False  # CUDA or cuDNN raised it
    from_peer: bool = False  # the gate's verdict on a rank whose own batch was good; `rank` had the bad one
    dropped: bool = False  # its batch has been left out since a restart

    @property
    def is_secondary(self) -> bool:
        """Whether it only follows from a failure on another rank."""
        return self.from_peer or cause_named(self.cause).from_peer

    @property
    def has_non_finite_weights(self) -> bool:
        return self.cause == "non-finite" and self.phase == "optimizer"

    def with_details(self, *sentences: str) -> "Incident":
        return dataclasses.replace(self, details=[*self.details, *sentences])

    def with_advice(self, *steps: str) -> "Incident":
        return dataclasses.replace(self, advice=[*self.advice, *steps])

    def to_json(self) -> dict[str, Any]:
        """Return the fields of `relight report --json`."""
        return {name: value for name, value in dataclasses.asdict(self).items() if name not in _INTERNAL_FIELDS}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Incident":
        """Read an incident, passing over damaged fields and those that a later release has added."""
        intact = {}
        for name in fields.keys() & field_types(cls).keys():
            with contextlib.suppress(TypeError):
                intact[name] = from_json(field_types(cls)[name], fields[name])
        return cls(**intact)
