"""Watching the loss, and warning, stopping or rolling back when it diverges."""

import math
from collections.abc import Callable
from dataclasses import replace

from torch.optim import Optimizer

from relight.guard.gate.gate import DivergenceHooks, Gate
from relight.health.divergence.detector import Change, DivergenceDetector, Reading
from relight.health.divergence.evidence import WeightGrowth, is_reinforcement_learning
from relight.health.divergence.onset import OnsetRecord, StepFacts
from relight.incidents.advice import Advice, Need
from relight.incidents.causes.catalogue import cause_named
from relight.incidents.incident import Action, Incident
from relight.loop.hand_update import HandUpdate
from relight.loop.listener import LoopListener, Verdict
from relight.loop.tracker import LoopTracker
from relight.record.checkpoint.manifest import Checkpoint
from relight.record.config import RunConfig
from relight.record.events.reader import run_state_if_readable
from relight.record.events.writer import EventWriter
from relight.record.switches import is_on
from relight.runtime.earlier_state import EarlierState
from relight.torch_utils.cuda import may_sync
from relight.torch_utils.modules import learning_rate_of, parameters_of
from relight.torch_utils.warn_once import WarnOnce
from relight.util.console import say
from relight.util.errors import RecordError
from relight.util.files import display_path

_MAX_ROLLBACKS = 3  # in a row without progress
_STEPS_OF_PROGRESS = 20  # from one rollback to the snapshot that the next goes back to
_ROLLBACK_ADVICE = Advice.when(
    Need.POLICY, "To put the earlier weights back and go on, whenever this happens: {rollback}"
)
_RESULTS_OF_DIVERGENCE = ("non-finite", "probability-out-of-range")


class DivergenceWatch(LoopListener, DivergenceHooks):
    """Gives the detector each step's loss, and acts on what it finds.

    Ranks that share the gate's all_reduce give it the highest of their readings, and so all decide alike.
    """

    def __init__(
        self,
        loop: LoopTracker,
        gate: Gate,
        earlier: EarlierState,
        events: EventWriter,
        report: Callable[[Incident], object],
        config: RunConfig,
    ) -> None:
        self.policy = config.on_divergence
        self.agreed: Reading | None = None  # by the ranks, for the update that is being checked
        self._loop, self._gate, self._earlier, self._events, self._report = loop, gate, earlier, events, report
        self._is_on = is_on("divergence") and config.replay_of is None
        self._warn_once = WarnOnce("Watching the loss")
        self._verdict, self._reading = Verdict(False, math.nan), Reading(math.nan)
        self._awaited: StepFacts | None = None  # a step whose verdict is open
        self._is_together = self._is_to_act = False
        self._leader = self._first_weight = self._latest = self._last_of_round = 0  # ids
        self._begin_training()
        gate.divergence = self

    def own_reading(self) -> Reading:
        """Return this rank's reading of the update that is being checked."""
        with self._warn_once:
            return self._read(self._gate.last_check)
        return Reading(math.nan)

    def on_verdict(self, verdict: Verdict) -> None:
        self._is_together = self.agreed is not None
        self._verdict, self._reading, self.agreed = verdict, self.agreed or self._read(verdict), None

    def on_update(self, optimizer: Optimizer) -> None:
        if id(optimizer) == self._leader:
            self._last_of_round = self._latest
        elif self._leader:
            self._has_several_losses |= abs(self._reading.loss - self._leaders_loss) > 0
        self._latest = id(optimizer)
        if self._is_to_act and self._latest == self._last_of_round != self._leader:
            self._act()

    def on_step(self, step: int, loss: float) -> None:
        if (optimizer := self._loop.main_optimizer) is None or not self._is_on:
            return
        if id(optimizer) != self._leader:
            self._follow(optimizer)
        batch = self._loop.batches.latest
        keys = batch.keys if batch and batch.fetcher and self._loop.batch_driven else None
        facts = StepFacts(step - 1, learning_rate_of(optimizer), keys, self._verdict.gradients)
        if self._verdict.is_open:
            self._awaited = facts
        else:
            self._add(facts, self._reading, was_skipped=self._verdict.skip)
        # Another optimizer of the same round may still need the present weights for its backward pass.
        if self._is_to_act and self._last_of_round in (self._leader, 0):
            self._act()

    def on_late_verdict(self, verdict: Verdict) -> None:
        if facts := self._awaited:
            self._awaited = None
            self._add(facts._replace(gradients=verdict.gradients), self._read(verdict), was_skipped=verdict.skip)

    def on_resume(self, step: int) -> None:
        if self._is_on and (divergence := run_state_if_readable(self._events.folder).divergence):
            self._detector.resume_diverged(divergence.good_step, divergence.level)

    @may_sync
    def final_check(self) -> None:
        """Warn of a rise that the training has ended in."""
        with self._warn_once:
            if self._is_to_act or self._detector.conclude():
                self._is_to_act = False
                self._warn()

    def _begin_training(self) -> None:
        self._detector = DivergenceDetector(lambda: self._has_several_losses or is_reinforcement_learning())
        self._growth, self._onset = WeightGrowth(), OnsetRecord(self._loop.models)
        self._has_several_losses, self._leaders_loss = False, math.nan  # as in a GAN
        self._rollbacks, self._rolled_back_at = 0, -math.inf

    def _follow(self, optimizer: Optimizer) -> None:
        """Take up a new leading optimizer, and start afresh if it trains another model."""
        first_weight = id(next(iter(parameters_of(optimizer)), None))
        if self._first_weight not in (0, first_weight):
            self._end_rise()
            self._begin_training()
        self._leader, self._first_weight, self._last_of_round = id(optimizer), first_weight, 0

    def _read(self, verdict: Verdict) -> Reading:
        gradient = math.hypot(*verdict.gradients.sizes) if verdict.gradients else math.nan
        if self._detector.is_blown_up(verdict.loss) and not self._has_diverged and self._loop.main_optimizer:
            return Reading(verdict.loss, gradient, self._growth.factor(self._loop.main_optimizer))
        return Reading(verdict.loss, gradient)

    @property
    def awaits_rollback(self) -> bool:
        return self.policy == "rollback" and self.is_blown_up

    @property
    def _has_diverged(self) -> bool:
        return self._detector.rise is not None and self._detector.rise.has_diverged

    @property
    def is_blown_up(self) -> bool:
        return self._detector.has_harmed_weights or self._detector.has_exploded_at_once

    def _add(self, facts: StepFacts, reading: Reading, *, was_skipped: bool) -> None:
        detector, self._leaders_loss = self._detector, reading.loss
        if was_skipped or reading.loss == math.inf:  # By itself, that is a bad batch or a GradScaler's overflow.
            reading = Reading(math.inf if self.is_blown_up else math.nan)
        had_diverged = self._has_diverged
        change = detector.add(facts.step, reading, facts.learning_rate)
        self._onset.add(facts, detector.rise)
        if detector.rise is None and (optimizer := self._loop.main_optimizer):
            self._growth.note_usual_step(optimizer)
        self._earlier.hold(detector.good_step)
        if change is Change.DIVERGES:
            self._is_to_act = True
        elif change is Change.SETTLES and had_diverged:
            self._is_to_act = False
            if not self._events.rank:
                self._events.recovered()
                self._events.noted(f"The loss had come back by step {facts.step}.")
                say(f"relight: the loss has come back, at step {facts.step}.")

    def _end_rise(self) -> None:
        if self._has_diverged and not self._events.rank:
            self._events.recovered()
        self._is_to_act = False
        self._detector.forget_rise()
        self._earlier.hold(None)

    @may_sync
    def _act(self) -> None:
        self._loop.settle()
        if not self._is_to_act:  # That verdict has shown the loss to be back.
            return
        self._is_to_act = False
        if self.policy == "warn":
            self._warn()
            return
        good = self._keep(together=self._is_together)
        why_not = self._roll_back(good) if self.policy == "rollback" else None
        if self.policy == "rollback" and why_not is None:
            return
        if good:
            self._earlier.give_up_later(good)
        incident = self._incident("stopped", *filter(None, [why_not]))
        self._gate.stop(incident if why_not else incident.with_advice(_ROLLBACK_ADVICE))

    def _warn(self) -> None:
        good = self._keep(together=False)
        kept = good and f"The snapshot of step {good.step}, from before, is kept in {display_path(good.path)}"
        if self._events.ranks > 1:
            kept = "The last snapshot from before is kept."
        incident = self._incident("warned", kept or "No snapshot from before it is left.")
        self._report(incident.with_advice(_ROLLBACK_ADVICE) if self.policy == "warn" else incident)

    def _roll_back(self, good: Checkpoint | None) -> str | None:
        """Put the earlier state back and say so, or return why that is not done."""
        if self._events.ranks > 1 and not self._is_together:
            return "It was not rolled back: the ranks share no DDP or FSDP2 model, through which they could agree."
        if isinstance(self._loop.main_optimizer, HandUpdate) and not self._loop.batch_driven:
            return "It was not rolled back: without an optimizer or a DataLoader, there is no safe moment for that."
        has_progressed = good is None or good.step >= self._rolled_back_at + _STEPS_OF_PROGRESS
        self._rollbacks = 0 if has_progressed else self._rollbacks
        if self._rollbacks >= _MAX_ROLLBACKS:
            return f"{_MAX_ROLLBACKS} rollbacks in a row have brought no progress, so the run stops."
        try:
            self._earlier.put_back(good)
        except RecordError as problem:
            return f"It was not rolled back: {problem}."
        self._rollbacks, self._rolled_back_at = self._rollbacks + 1, self._loop.step
        done = (
            f"The weights and the optimizer of step {good and good.step} are back, and go on at step {self._loop.step}."
        )
        self._report(incident := self._incident("rolled-back", done))
        self._onset.forget_after(incident.step or 0)
        self._end_rise()
        return None

    def _keep(self, *, together: bool) -> Checkpoint | None:
        assert self._detector.rise
        return self._earlier.keep(self._detector.rise.good_step, self._detector.level, together=together)

    def _incident(self, action: Action, *details: str) -> Incident:
        assert self._detector.rise
        incident = self._onset.describe(self._detector.rise, self._loop.step - 1).with_details(*details)
        is_echo = self._is_together and bool(self._events.rank)
        rank = None if self._is_together else self._events.rank
        return replace(incident, action=action, rank=rank, from_peer=is_echo, advice=cause_named("divergence").advice)

    def trace(self, incident: Incident) -> Incident:
        """Return the incident of a stop as the result of a divergence if it is one, and keep the state from before."""
        with self._warn_once:
            if incident.cause in _RESULTS_OF_DIVERGENCE and self.is_blown_up and (rise := self._detector.rise):
                is_new = self._is_to_act or not rise.has_diverged
                if is_new:
                    self._is_to_act = False
                    self._detector.add(self._loop.step, Reading(math.inf))
                    self._warn()
                # Only the gate's verdict on an update stops every rank here.
                stops_all = self._is_together and incident.cause == "non-finite" and incident.phase != "optimizer"
                if good := self._keep(together=stops_all):
                    self._earlier.give_up_later(good)
                traced = replace(incident, details=[], samples=None, samples_exact=None)
                traced = traced.with_details(
                    f"That is where a divergence has ended, which began at step {rise.good_step}."
                )
                return replace(
                    traced, advice=[*cause_named("divergence").advice, *[_ROLLBACK_ADVICE] * (self.policy == "warn")]
                )
        return incident
