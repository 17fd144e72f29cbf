"""The gate: before each update it checks the window, and lets the update pass, skips it, or stops the run."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from relight.attribution.incidents import IncidentBuilder
from relight.attribution.violation import Violation
from relight.guard.advice import NO_SKIP_ADVICE, SKIP_ADVICE, WARN_ADVICE
from relight.guard.errors import BadBatchError, error_for, incident_in
from relight.guard.gate.consensus import RankConsensus
from relight.guard.gate.diagnosis import UpdateDiagnosis, severity_of, undescribed
from relight.guard.gate.late import LateCheck
from relight.guard.gate.open_verdict import OpenVerdict
from relight.guard.gate.optimizers import SharedGradients
from relight.guard.gate.pending_checks import MAX_PENDING_CHECKS, PendingChecks
from relight.guard.gate.rollback import Rollback
from relight.guard.gate.skips import SkipBudget
from relight.guard.gate.trial import Trial
from relight.guard.gate.weight_check import WeightCheck, any_nan
from relight.guard.gate.window import AccumulationWindow, CheckResult
from relight.incidents.incident import Incident
from relight.loop.engine_optimizer import EngineOptimizer
from relight.loop.hand_update import HandUpdate
from relight.loop.listener import LoopListener, Update, Verdict
from relight.loop.tracker import LoopTracker, StepPhase
from relight.record.policy import Policy
from relight.torch_utils import deepspeed_compat
from relight.torch_utils.cuda import may_sync
from relight.torch_utils.distributed import world_size
from relight.torch_utils.modules import parameters_of
from relight.torch_utils.warn_once import WarnOnce


class DivergenceHooks:
    """What the gate asks about a divergence. One often ends in infinity, and then no batch is at fault."""

    @property
    def is_blown_up(self) -> bool:
        """Whether earlier steps have driven the loss so high that an overflow now is their doing."""
        return False

    @property
    def awaits_rollback(self) -> bool:
        """Whether a non-finite update is to be skipped, since earlier weights are about to be put back."""
        return False

    def trace(self, incident: Incident) -> Incident:
        """Return the incident with which the run stops, as the result of a divergence if it is one."""
        return incident


class Gate(LoopListener):
    """Decides in `check` whether an update reaches the weights, from what the guarded ops have added to `pending`.

    Where no update follows, `flush` decides instead. It is a listener only to know of those moments.
    """

    def __init__(
        self, policy: Policy, loop: LoopTracker, builder: IncidentBuilder, report: Callable[[Incident], object]
    ) -> None:
        self.policy = policy
        self.is_working = True  # False after a check that has failed: the guard may then leave nothing to the next
        self.weights = WeightCheck(loop, builder)
        self.rollback = Rollback(loop)
        self.consensus = RankConsensus(loop.models)
        self.skips = SkipBudget()
        self.gradients = SharedGradients(loop)
        # It saves under `warn`, and returns the lines that say so.
        self.keep_good_state: Callable[..., str] = lambda live: ""
        self.divergence = DivergenceHooks()
        self._loop, self._builder, self._report = loop, builder, report
        self._window = AccumulationWindow()
        self._diagnosis = UpdateDiagnosis(loop, builder, self.weights, self.rollback)
        self._trial: Trial | None = None
        self._warn_once = WarnOnce("The check before an update")
        self._late = OpenVerdict(loop, self.weights, self.rollback, self._diagnosis, self._warn_once)

    @property
    def awaits_its_thread(self) -> bool:
        """Whether the loop's thread has run guarded ops that the next check has to answer for."""
        return self._window.has_checks_of(self._loop.thread)

    @property
    def last_check(self) -> Verdict:
        gradients = self._window.gradients
        norm = math.hypot(*gradients.sizes) if gradients and gradients.sizes else math.nan
        return Verdict(self.skips.skipping, self._window.loss, gradients, norm)

    @property
    def has_trial(self) -> bool:
        """Whether a bad update is being applied, which `end_step` will judge by its result."""
        return self._trial is not None

    def set_policy(self, policy: Policy) -> None:
        self.policy = policy

    def resume(self, skipped: int, holding_gradients: list[Optimizer]) -> None:
        """Take up what a snapshot has recorded of the gate."""
        self.skips.resume(skipped)
        self.gradients.waiting.add(*holding_gradients)

    def check(self, update: Update) -> Verdict:
        """Decide on an update whose gradients are ready. To skip it this clears them, and to stop the run it raises."""
        self.settle()
        was_working, self.is_working = self.is_working, False
        self.gradients.note_update(update)
        if update.begins_round:
            self.skips.begin_round()
            self.rollback.end_round()
            if not update.graph:  # A replay repeats the forward pass that was captured, unseen.
                self.consensus.begin_round()
        elif not self.skips.skipping and self._already_checked(update):
            self.is_working = was_working
            return self.last_check
        parameters, skipping = self.gradients.take_for_check(update), self.skips.skipping
        if was_working and not skipping and self._late.leave_to_device(update, parameters, self._window, self.policy):
            self.is_working = True
            return Verdict(skip=False, loss=math.nan, is_open=True)
        result, incident = self._close_window(update, [] if skipping else parameters), None
        if not skipping:
            # This rank answers the others whatever has happened above, and a lost connection is the script's error.
            severity = severity_of(result, update.scaled)
            worst = self.consensus.worst(severity, update.optimizer)
            incident = undescribed(worst.severity if worst else severity, self._loop.step)
            with self._warn_once:
                incident = self._diagnosis.incident_of(result, parameters, update, worst)
        if incident and incident.action == "warned":
            self._warn(incident)
        elif incident and not self._put_on_trial(incident, update, parameters):
            self._refuse(incident, update, parameters)
        elif skipping:
            self._drop_update(parameters)
        return self.last_check

    @may_sync
    def settle(self) -> None:
        """Wait for a verdict that was left to the device, and act on it. To stop the run it raises."""
        if found := self._late.read():
            incident, late = found
            if incident.action == "warned":
                self._warn(incident)
            else:
                self._skip_or_stop(incident, late.update, late)

    def begin_step(self) -> None:
        self._trial = None  # It is left over from a step that raised.
        self._late.end_step()

    def end_step(self) -> None:
        """Judge an update that was on trial. If it has spoiled the weights or the state, take it back and refuse it."""
        self._late.end_step()
        if (trial := self._trial) is None:
            return
        self._trial = None
        failed = trial.has_failed()
        worst = self.consensus.worst(int(failed), trial.update.optimizer)
        if failed or (worst and worst.severity):
            self.rollback.take_backup(trial.backup)
            self._refuse(trial.incident, trial.update, trial.parameters)

    def stop(self, incident: Incident) -> NoReturn:
        """Report the incident, and raise it in the script."""
        self.rollback.end_round()  # A notebook lives on, and would keep the gradients.
        incident = self.divergence.trace(replace(incident, action="stopped"))
        self._report(incident)
        raise error_for(incident)

    def stop_outside_step(self, incident: Incident) -> NoReturn:
        """Stop for a violation that there is no update to drop for."""
        self.stop(incident.with_advice(NO_SKIP_ADVICE) if self.policy == "skip" else incident)

    # Between updates

    def pending(self) -> PendingChecks:
        """Return the checks that the next `check` or `flush` answers for. If they have piled up, that may be now."""
        if len(self._window.pending) > MAX_PENDING_CHECKS:
            self._flush_if_bad()
        return self._window.pending

    @may_sync
    def _flush_if_bad(self) -> None:
        if self._window.first_violation() and self.policy != "skip":
            self.flush()

    def note_loss_scale(self, scale: Tensor | None) -> None:
        self._window.note_loss_scale(scale)

    def on_backward(self, outputs: Sequence[Tensor]) -> None:
        self.consensus.announce()
        self.gradients.note_backward()
        self._window.note_backward(outputs)

    def on_batch_boundary(self, step: int, *, may_save: bool) -> None:
        if self._late.is_ready:  # So a script that waits in each step anyway hears of it sooner.
            self.settle()
        if not self._window.is_empty:
            self.flush()

    def on_pass_end(self) -> None:
        self.settle()

    def on_cell_end(self) -> None:
        self._builder.forget_batch()

    def pending_violation(self) -> Violation | None:
        return self._window.first_violation()

    def flush(self, *, at_end_of_cell: bool = False) -> None:
        """Answer for a violation that no update will follow: stop, or under `skip` warn if it came from a batch."""
        self.settle()
        if (violation := self._window.first_violation()) is None:
            return
        self._window.defer_violation(violation)
        incident = self._builder.of_violation(violation)
        self._undo_step()
        stops = self.policy != "skip" or not violation.context.batches.recent
        if at_end_of_cell:
            self.mark_reported(violation)
        elif stops:  # A script that catches the error starts afresh.
            self._window = AccumulationWindow()
            self._loop.discard_gradients(also_by_hand=True)
        if stops:
            self.stop_outside_step(incident)
        incident = incident.with_details("No update followed, but what was computed from this batch is wrong.")
        self._report(replace(incident, action="warned"))

    def before_save(self) -> None:
        """Keep what a bad batch has done out of a file that the script is about to write."""
        self.settle()
        if self.policy == "skip" and self._window.first_violation() and self._loop.phase is StepPhase.GRADS_PENDING:
            self._undo_step()  # `check` will report it, when it skips the update.
        else:
            self.flush()

    def mark_reported(self, violation: Violation) -> None:
        """Mark a violation as reported, and clear the gradients computed from it.

        If a later backward pass reaches the same graph, that update is refused too, so a notebook cannot train on it.
        """
        self._window.defer_violation(violation)
        violation.context.site.release_modules()
        if self._loop.phase is StepPhase.GRADS_PENDING:
            for optimizer in self._loop.optimizers:
                optimizer.zero_grad()
            self._loop.discard_gradients()

    # When the script has ended

    def final_check(self) -> None:
        """Raise if the script has ended on a violation that no update has seen, on NaN weights, or on no training."""
        self.flush()
        if self.skips.last and 0 < self._loop.step <= self.skips.count:
            self.stop(
                self.skips.last.with_details(f"All {self._loop.step} steps were skipped, so nothing was trained.")
            )
        if incident := self._last_check_of_weights():
            self.stop(incident.with_advice(WARN_ADVICE))

    def recover(self, *, step_is_bad: bool, check_weights: bool) -> list[Incident]:
        """Undo the step that an error has cut short, and return the incidents that may lie behind that error."""
        incidents: list[Incident] = []
        with suppress(torch.AcceleratorError, torch.OutOfMemoryError):
            try:
                self.settle()
            except BadBatchError as earlier:
                incidents += filter(None, [incident_in(earlier)])
            if violation := self._window.take_violation():  # The value that was swapped in may have caused the error.
                incidents.append(self._builder.of_violation(violation))
            if self._trial:
                self.rollback.take_backup(self._trial.backup)
            if violation or step_is_bad:
                self._undo_step()
            self.rollback.restore(only_non_finite=True)
            if check_weights and (of_weights := self._last_check_of_weights()):
                incidents.insert(0, of_weights)
        return incidents

    def _last_check_of_weights(self) -> Incident | None:
        with WarnOnce("The last check of the weights"):
            incident = self.weights.check() if self._loop.step and not self.weights.spoiled else None
            if not incident or self.policy != "warn":
                return incident
            self._let_through(incident, None)
        return None

    # The parts of `check`

    def _close_window(self, update: Update, parameters: list[Tensor]) -> CheckResult:
        """Return what the window holds. If that check fails, answer at least for the values that were swapped."""
        unseen = self.weights.gradients_unseen = bool(update.graph and update.graph.has_backward)
        with_gradients = [] if unseen and not update.passes else parameters  # They would be the last replay's.
        engine = update.optimizer if isinstance(update.optimizer, EngineOptimizer) else None
        with self._warn_once:
            gradients = engine.gradients() if engine and parameters else None
            result = self._window.close(
                update.passes, with_gradients, parameters if self.weights.due else [], gradients
            )
            self.is_working = True
        if not self.is_working:
            self.weights.suspect()
            with self._warn_once:
                return CheckResult(violation=self._window.take_violation())
            return CheckResult()
        if engine and result.non_finite and deepspeed_compat.drops_non_finite(engine.engine):
            self._window.gradients = None  # They never reach the weights, and so are no sign of a divergence.
            if result.loss is None:  # With a finite loss it is an overflow, and no bad batch.
                return replace(result, non_finite=[])
        if result.non_finite and self.gradients.undecided.issuperset(map(id, result.non_finite)):
            # They are judged when their own optimizer steps, if it ever does. Then this update is taken back.
            result = replace(result, non_finite=[])
            self.gradients.forget_checked()
            with self._warn_once:
                self.rollback.back_up_for_round(update.optimizer)
        return result

    def _already_checked(self, update: Update) -> bool:
        # Ranks must agree on whether to ask each other, and only their backward passes are sure to be alike.
        nothing_new = not update.passes and (self._window.is_empty or world_size() > 1)
        return nothing_new and self.gradients.already_checked(update.optimizer)

    def _warn(self, incident: Incident) -> None:
        if not self.divergence.is_blown_up:  # Then an infinite loss is no news.
            self._report(incident)

    def _put_on_trial(self, incident: Incident, update: Update, parameters: list[Tensor]) -> bool:
        """Return whether the update is judged only by its result."""
        if incident.cause != "non-finite" or incident.phase == "optimizer" or self.rollback.weights_moved:
            return False
        if isinstance(update.optimizer, HandUpdate) and self.policy == "skip":  # Its result would show too late.
            return False
        self._trial = self._trial or Trial.begin(incident, update, parameters, self._loop.optimizers)
        self.gradients.forget_checked()
        return self._trial is not None

    def _refuse(self, incident: Incident, update: Update, parameters: list[Tensor]) -> None:
        """Deal with a bad update as the policy says."""
        if self.policy == "warn" and incident.cause == "non-finite":
            self._let_through(incident, update.optimizer)
        else:
            self._drop_update(parameters)
            self._skip_or_stop(incident, update)

    def _let_through(self, incident: Incident, optimizer: Optimizer | None) -> None:
        """Save the state from before the step if it is still good, and warn. The script goes on as under python."""
        saved = ""
        with self._warn_once:
            if optimizer is None or incident.phase == "optimizer":
                saved = self.keep_good_state(live=False)
            elif not self.weights.spoiled:  # Or the last good state has just been saved, for another optimizer.
                with self.rollback.undone():
                    saved = self.keep_good_state(live=not any_nan(parameters_of(optimizer)))
        self.weights.write_off(optimizer)
        self._report(replace(incident.with_details(*map(str.strip, saved.splitlines())), action="warned"))

    def _drop_update(self, parameters: list[Tensor]) -> None:
        self.rollback.clear_gradients(parameters)
        self._undo_step()

    def _undo_step(self) -> None:
        with self._warn_once:
            self.rollback.restore()

    def _skip_or_stop(self, incident: Incident, update: Update, late: LateCheck | None = None) -> None:
        offers = [WARN_ADVICE] if incident.cause == "non-finite" else []
        refusal = self.skips.refusal(late.step if late else self._loop.step)
        may_skip = self.policy == "skip" or (incident.cause == "non-finite" and self.divergence.awaits_rollback)
        if may_skip and world_size() > 1 and not self.consensus.groups(update.optimizer):
            refusal = "The other ranks cannot be told to skip it too"
        if late and (refusal or not may_skip or incident.phase == "optimizer"):
            self._window = AccumulationWindow()
            self._late.go_back_to(late)
        if incident.phase == "optimizer":  # The weights have been written to, and no skip undoes that.
            self.stop(incident.with_advice(*offers))
        if not may_skip:
            self.stop(incident.with_advice(SKIP_ADVICE, *offers))
        if refusal:
            self.stop(incident.with_details(f"{refusal}, so the run stops instead of skipping.").with_advice(*offers))
        self.skips.skip(incident)
        self._report(replace(incident, action="skipped"))
