"""Carrying out `--on-divergence`: warning, stopping or rolling back."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from relight.guard.gate.gate import Gate
from relight.incidents.advice import Advice, Need
from relight.incidents.causes.catalogue import cause_named
from relight.incidents.incident import Action, Incident
from relight.loop.hand_update import HandUpdate
from relight.loop.tracker import LoopTracker
from relight.record.checkpoint.manifest import Checkpoint
from relight.record.events.writer import EventWriter
from relight.record.policy import DivergencePolicy
from relight.runtime.earlier_state import EarlierState
from relight.util.errors import RecordError
from relight.util.files import display_path

_MAX_ROLLBACKS = 3  # in a row without progress
_STEPS_OF_PROGRESS = 20  # from one rollback to the snapshot that the next goes back to
_ROLLBACK_ADVICE = Advice.when(
    Need.POLICY, "To put the earlier weights back and go on, whenever this happens: {rollback}"
)


class FoundDivergence(NamedTuple):
    """What the response needs to know of a divergence."""

    good_step: int
    level: float  # to which the loss would have to come back
    is_agreed: bool  # All ranks have found it, at the same step.
    describe: Callable[[], Incident]


class DivergenceResponse:
    """Keeps the state from before a divergence, and follows the policy."""

    def __init__(
        self,
        loop: LoopTracker,
        gate: Gate,
        earlier: EarlierState,
        events: EventWriter,
        report: Callable[[Incident], object],
        policy: DivergencePolicy,
    ) -> None:
        self.policy = policy
        self._loop, self._gate, self._earlier, self._events, self._report = loop, gate, earlier, events, report
        self.forget_rollbacks()

    def forget_rollbacks(self) -> None:
        self._rollbacks, self._rolled_back_at = 0, -math.inf

    def act(self, found: FoundDivergence) -> bool:
        """Follow the policy, and return whether the earlier state is back."""
        if self.policy == "warn":
            self.warn(found)
            return False
        good = self._earlier.keep(found.good_step, found.level, together=found.is_agreed)
        why_not = self._roll_back(found, good) if self.policy == "rollback" else None
        if why_not or self.policy == "stop":
            self._earlier.discard_ruined(good)
            incident = self._incident(found, "stopped", *filter(None, [why_not]))
            self._gate.stop(incident if why_not else incident.with_advice(_ROLLBACK_ADVICE))
        return True

    def warn(self, found: FoundDivergence) -> None:
        good = self._earlier.keep(found.good_step, found.level, together=False)
        kept = good and f"The snapshot of step {good.step}, from before, is kept in {display_path(good.path)}"
        if self._events.ranks > 1:
            kept = "The last snapshot from before is kept."
        incident = self._incident(found, "warned", kept or "No snapshot from before it is left.")
        self._report(incident.with_advice(_ROLLBACK_ADVICE) if self.policy == "warn" else incident)

    def as_result_of(self, found: FoundDivergence, incident: Incident) -> Incident:
        """Return the incident of a stop that the divergence has led to, and keep only the state from before."""
        # Only the gate's verdict on an update stops every rank here.
        stops_all = found.is_agreed and incident.cause == "non-finite" and incident.phase != "optimizer"
        self._earlier.discard_ruined(self._earlier.keep(found.good_step, found.level, together=stops_all))
        details = [f"That is where a divergence has ended, which began at step {found.good_step}."]
        advice = [*cause_named("divergence").advice, *[_ROLLBACK_ADVICE] * (self.policy == "warn")]
        return replace(incident, details=details, samples=None, samples_exact=None, advice=advice)

    def _roll_back(self, found: FoundDivergence, good: Checkpoint | None) -> str | None:
        """Put the earlier state back and say so, or return why that is not done."""
        if self._events.ranks > 1 and not found.is_agreed:
            return "It was not rolled back: the ranks share no DDP or FSDP2 model, through which they could agree."
        if isinstance(self._loop.main_optimizer, HandUpdate) and not self._loop.batch_driven:
            return "It was not rolled back: without an optimizer or a DataLoader, there is no safe moment for that."
        has_progressed = good is None or good.step >= self._rolled_back_at + _STEPS_OF_PROGRESS
        self._rollbacks = 0 if has_progressed else self._rollbacks
        if self._rollbacks >= _MAX_ROLLBACKS:
            return f"{_MAX_ROLLBACKS} rollbacks in a row have brought no progress, so the run stops."
        try:
            step = self._earlier.put_back(good)
        except RecordError as problem:
            return f"It was not rolled back: {problem}."
        self._rollbacks, self._rolled_back_at = self._rollbacks + 1, self._loop.step
        done = f"The weights and the optimizer of step {step} are back, and go on at step {self._loop.step}."
        self._report(self._incident(found, "rolled-back", done))
        return None

    def _incident(self, found: FoundDivergence, action: Action, *details: str) -> Incident:
        rank, is_echo = (None, bool(self._events.rank)) if found.is_agreed else (self._events.rank, False)
        incident = found.describe().with_details(*details)
        return replace(incident, action=action, rank=rank, from_peer=is_echo, advice=cause_named("divergence").advice)
