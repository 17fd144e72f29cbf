"""Watching the loss for a divergence."""

import functools
import math
from collections.abc import Callable

from torch.optim import Optimizer

from relight.guard.gate.gate import DivergenceHooks, Gate
from relight.health.divergence.detector import Change, DivergenceDetector, Reading
from relight.health.divergence.evidence import WeightGrowth, is_reinforcement_learning
from relight.health.divergence.onset import OnsetRecord, StepFacts
from relight.health.divergence.rounds import OptimizerRounds
from relight.incidents.incident import Incident
from relight.loop.listener import LoopListener, Verdict
from relight.loop.tracker import LoopTracker
from relight.record.config import RunConfig
from relight.record.events.reader import run_state_if_readable
from relight.record.events.writer import EventWriter
from relight.record.switches import is_on
from relight.runtime.divergence_response import DivergenceResponse, FoundDivergence
from relight.runtime.earlier_state import EarlierState
from relight.torch_utils.cuda import may_sync
from relight.torch_utils.modules import learning_rate_of
from relight.torch_utils.warn_once import WarnOnce
from relight.util.console import say

_RESULTS_OF_DIVERGENCE = ("non-finite", "probability-out-of-range")


class DivergenceWatch(LoopListener, DivergenceHooks):
    """Gives the detector each step's loss, and hands a divergence to the `response` once that is safe.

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
        self.agreed: Reading | None = None  # by the ranks, for the update that is being checked
        self.response = DivergenceResponse(loop, gate, earlier, events, report, config.on_divergence)
        self._loop, self._gate, self._earlier, self._events = loop, gate, earlier, events
        self._is_on = is_on("divergence") and config.replay_of is None
        self._warn_once, self._rounds = WarnOnce("Watching the loss"), OptimizerRounds()
        self._verdict, self._reading = Verdict(False, math.nan), Reading(math.nan)
        self._awaited: StepFacts | None = None  # a step whose verdict is open
        self._is_agreed = self._awaits_response = False
        self._begin_training()
        gate.divergence = self

    @property
    def awaits_rollback(self) -> bool:
        return self.response.policy == "rollback" and self.is_blown_up

    @property
    def is_blown_up(self) -> bool:
        return self._detector.has_harmed_weights or self._detector.has_exploded_at_once

    def own_reading(self) -> Reading:
        """Return this rank's reading of the update that is being checked."""
        with self._warn_once:
            return self._read(self._gate.last_check)
        return Reading(math.nan)

    def on_verdict(self, verdict: Verdict) -> None:
        self._is_agreed = self.agreed is not None
        self._verdict, self._reading, self.agreed = verdict, self.agreed or self._read(verdict), None

    def on_update(self, optimizer: Optimizer) -> None:
        self._rounds.note_update(optimizer, self._reading.loss)
        if self._awaits_response and self._rounds.is_complete and not self._rounds.is_leader(optimizer):
            self._respond()

    def on_step(self, step: int, loss: float) -> None:
        if (optimizer := self._loop.main_optimizer) is None or not self._is_on:
            return
        if not self._rounds.is_leader(optimizer) and self._rounds.change_leader(optimizer):
            self._end_rise()
            self._begin_training()
        batch = self._loop.batches.latest
        keys = batch.keys if batch and batch.fetcher and self._loop.batch_driven else None
        facts = StepFacts(step - 1, learning_rate_of(optimizer), keys, self._verdict.gradients)
        if self._verdict.is_open:
            self._awaited = facts
        else:
            self._add(facts, self._reading, was_skipped=self._verdict.skip)
        if self._awaits_response and self._rounds.is_complete:
            self._respond()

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
            if self._awaits_response or self._detector.conclude():
                self._awaits_response = False
                self.response.warn(self._found())

    def trace(self, incident: Incident) -> Incident:
        with self._warn_once:
            if incident.cause in _RESULTS_OF_DIVERGENCE and self.is_blown_up:
                if self._awaits_response or not self._detector.has_diverged:
                    self._awaits_response = False
                    self._detector.add(self._loop.step, Reading(math.inf))
                    self.response.warn(self._found())
                return self.response.as_result_of(self._found(), incident)
        return incident

    def _begin_training(self) -> None:
        self._detector = DivergenceDetector(lambda: self._rounds.has_several_losses or is_reinforcement_learning())
        self._growth, self._onset = WeightGrowth(), OnsetRecord(self._loop.models)
        self.response.forget_rollbacks()

    def _read(self, verdict: Verdict) -> Reading:
        gradient = math.hypot(*verdict.gradients.sizes) if verdict.gradients else math.nan
        if self._detector.is_blown_up(verdict.loss) and not self._detector.has_diverged and self._loop.main_optimizer:
            return Reading(verdict.loss, gradient, self._growth.factor(self._loop.main_optimizer))
        return Reading(verdict.loss, gradient)

    def _add(self, facts: StepFacts, reading: Reading, *, was_skipped: bool) -> None:
        detector, self._rounds.leading_loss = self._detector, reading.loss
        if was_skipped or reading.loss == math.inf:  # By itself, that is a bad batch or a GradScaler's overflow.
            reading = Reading(math.inf if self.is_blown_up else math.nan)
        had_diverged = detector.has_diverged
        change = detector.add(facts.step, reading, facts.learning_rate)
        self._onset.add(facts, detector.rise)
        if detector.rise is None and (optimizer := self._loop.main_optimizer):
            self._growth.note_usual_step(optimizer)
        self._earlier.hold(detector.good_step)
        if change is Change.DIVERGES:
            self._awaits_response = True
        elif change is Change.SETTLES and had_diverged:
            self._awaits_response = False
            if not self._events.rank:
                self._events.recovered()
                self._events.noted(f"The loss had come back by step {facts.step}.")
                say(f"relight: the loss has come back, at step {facts.step}.")

    def _end_rise(self) -> None:
        if self._detector.has_diverged and not self._events.rank:
            self._events.recovered()
        self._awaits_response = False
        self._detector.forget_rise()
        self._earlier.hold(None)

    @may_sync
    def _respond(self) -> None:
        self._loop.settle()
        if self._awaits_response:  # Unless that verdict has shown the loss to be back.
            self._awaits_response = False
            if self.response.act(found := self._found()):
                self._onset.forget_after(found.good_step)
                self._end_rise()
                self._growth = WeightGrowth()  # The weights that came back may be far smaller than the last usual ones.
                if optimizer := self._loop.main_optimizer:
                    self._growth.note_usual_step(optimizer)

    def _found(self) -> FoundDivergence:
        rise = self._detector.rise
        assert rise
        describe = functools.partial(self._onset.describe, rise, self._loop.step - 1)
        return FoundDivergence(rise.good_step, self._detector.level, self._is_agreed, describe)
