"""The gate: before each update it judges the window, and lets the update pass, drops it, or stops the run."""

import dataclasses
import math
import weakref
from collections.abc import Callable
from typing import NoReturn

from torch import Tensor
from torch.optim import Optimizer

from relight.guard import ranks, torch_private
from relight.guard.batches import InHand
from relight.guard.culprit import Culprits
from relight.guard.errors import error_for
from relight.guard.faults import Forgiving
from relight.guard.models import Models, has_values, parameters_of
from relight.guard.rollback import BufferBackup, OptimizerBackup
from relight.guard.site import Site, current_site
from relight.guard.steps import Steps
from relight.guard.weights import WeightWatch
from relight.guard.window import Findings, Window
from relight.record.incident import Echo, Incident
from relight.record.policy import Policy

# What ranks tell each other. NaN gradients spread to every rank, so a cause that only its source can see ranks higher.
_SEVERITIES = (
    None,
    "non-finite",
    "non-finite",
    "device-assert",
    "probability-out-of-range",
    "label-out-of-range",
    "index-out-of-range",
)
_ONLY_GRADIENTS = 1
_NAN_STEPS_UNDER_A_SCALER = 10
_NOTHING_FOUND = Findings()


class Gate:
    def __init__(self, policy: Policy, models: Models, steps: Steps, report: Callable[[Incident], None]) -> None:
        self.policy = policy
        self.how_to_skip = 'relight.protect(on_bad_batch="skip")'
        self.window = Window()
        self.buffers = BufferBackup()
        self.weights = WeightWatch()
        self.culprits = Culprits(models)
        self.optimizer_backup: OptimizerBackup | None = None
        self.council = ranks.Council()
        self.dropping = False
        self.last_skipped: Incident | None = None
        self.last_update = Site()
        self._models, self._steps, self._report = models, steps, report
        self.holding_gradients: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # written since their last step
        self._judged: set[int] = set()
        self._before_backward: dict[int, tuple[int, int]] = {}
        self._cleared: list[tuple[Tensor, Tensor]] = []
        self._under_a_scaler: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._nan_under_scaler = 0
        self._forgiving = Forgiving("The check before an update")

    def note_backward(self) -> None:
        """To tell later which of the other optimizers' gradients this pass wrote to."""
        self.council.announce()
        if len(self._models.optimizers) > 1:
            self._before_backward = {id(each): _mark(each) for each in self._models.parameters}

    def judge(self, optimizer: Optimizer, *, scaled: bool = False, alone: bool = False) -> None:
        """Call when the gradients are ready. Raises to stop the run; to skip, clears them.

        `scaled`: a GradScaler deals with overflow. `alone`: other optimizers' gradients are not ready.
        """
        several = len(self._models.optimizers) > 1
        self.holding_gradients.discard(optimizer)
        if scaled:
            self._under_a_scaler.add(optimizer)
        if self._steps.begins_round(optimizer):
            self.dropping, self._cleared = False, []
            self.council.begin_round()
        elif not self.dropping and self._judged_already(optimizer):
            return
        with_others = several and self.window.has_backward and not alone
        parameters = self._with_written(optimizer, scaled=scaled) if with_others else parameters_of(optimizer)
        findings, incident = _NOTHING_FOUND, None
        with self._forgiving:
            findings = self.window.close([] if self.dropping else parameters, with_weights=self.weights.due)
        self._judged = {id(each.grad) for each in parameters} if several else set()
        if not self.dropping:
            # This rank answers the others whatever has happened above, and a lost connection is the script's error.
            worst = self._ask_the_others(optimizer, _severity(findings, scaled))
            with self._forgiving:
                incident = self._verdict(findings, parameters, scaled, worst)
        if incident and incident.action == "warned":
            self._report(incident)
        elif incident or self.dropping:
            self._drop(parameters)
            if incident:
                self._skip_or_stop(incident, optimizer)

    def after_update(self, optimizer: Optimizer) -> None:
        if self.weights.due:
            self.last_update = current_site()
        self.weights.note_update()
        if self._cleared:
            self._give_zeros_back(optimizer)

    def _give_zeros_back(self, optimizer: Optimizer) -> None:
        """A script may log its gradients after the step, and would trip over None."""
        own = set(map(id, parameters_of(optimizer)))
        for parameter, gradient in self._cleared:
            if id(parameter) in own:
                parameter.grad = gradient.detach().zero_()
        self._cleared = [pair for pair in self._cleared if id(pair[0]) not in own]

    def settle(self) -> None:
        """Call where no update will follow. An offence stops the run; under `skip`, one in a batch is a warning."""
        self.window.read_ledger()
        if offence := self.window.offence:
            self.window.forgive()
            incident = self.culprits.of_offence(offence)
            self.undo()
            if self.policy == "stop" or not offence.scene.batches.recent:
                self.window = Window()
                self.stop(incident)
            incident.action = "warned"
            incident.details.append("No update followed, but what was computed from this batch is wrong.")
            self._report(incident)

    def spoiled_weights(self) -> Incident | None:
        """Whether weights have turned non-finite, which no skip can undo. Costs a sync."""
        every = {id(each): each for each in self._models.parameters}
        parameters = [each for each in every.values() if has_values(each)]
        count, since = self._steps.count, self.weights.finite_at_step
        spoiled = self.weights.newly_spoiled(parameters, count)
        return self.culprits.of_weights(count, since, self.last_update, spoiled, len(parameters)) if spoiled else None

    def undo(self) -> None:
        with self._forgiving:
            self.buffers.restore(weights_moved=self.optimizer_backup is not None)
            self.undo_update()

    def undo_update(self) -> None:
        if self.optimizer_backup:
            self.optimizer_backup.restore()
            self.optimizer_backup = None

    def offer_skipping(self, incident: Incident) -> None:
        incident.advice.append(f"To drop such batches and go on: {self.how_to_skip}")

    def stop(self, incident: Incident) -> NoReturn:
        incident.action, self._cleared = "stopped", []  # A notebook lives on, and would keep those gradients.
        self._report(incident)
        raise error_for(incident)

    def _judged_already(self, optimizer: Optimizer) -> bool:
        # Ranks must agree on whether to ask each other, and only their backward passes are sure to be alike.
        nothing_new = self.window.is_empty or (ranks.world_size() > 1 and not self.window.has_backward)
        gradients = [id(each.grad) for each in parameters_of(optimizer) if each.grad is not None]
        return nothing_new and self._judged.issuperset(gradients)

    def _with_written(self, optimizer: Optimizer, *, scaled: bool) -> list[Tensor]:
        """Its own, and others that the last pass wrote to, lest the first be updated by what the second finds bad."""
        found = parameters_of(optimizer)
        for other in self._models.optimizers:
            if other is not optimizer:
                written = [each for each in parameters_of(other) if _mark(each) != self._before_backward.get(id(each))]
                if scaled or other not in self._under_a_scaler:
                    found = list({id(each): each for each in (*found, *written)}.values())
                self.holding_gradients.update([other] * bool(written))
        return found

    def _ask_the_others(self, optimizer: Optimizer, own: int) -> ranks.Worst | None:
        groups = self.council.groups(optimizer, self._models)
        return self.council.worst(own, groups, parameters_of(optimizer)[0]) if groups else None

    def _verdict(
        self, findings: Findings, parameters: list[Tensor], scaled: bool, worst: ranks.Worst | None
    ) -> Incident | None:
        overflowed = scaled and bool(findings.spoiled)
        nan_loss = findings.loss is not None and math.isnan(findings.loss)
        self._nan_under_scaler = self._nan_under_scaler + 1 if overflowed and nan_loss else 0
        own = _severity(findings, scaled)
        if findings.weights_finite:
            self.weights.note_finite(self._steps.count)
        elif (self.weights.due or own or nan_loss) and not self.optimizer_backup and (found := self.spoiled_weights()):
            return found
        # The reduction has spread them, and no loss shows from where. One rank reports it for all.
        from_anywhere = worst and worst.severity == _ONLY_GRADIENTS and worst.first_rank != worst.last_rank
        if worst and (worst.severity > own or (from_anywhere and worst.first_rank != ranks.own_rank())):
            summary = f"Rank {worst.first_rank} has found a bad batch; its own message has the details."
            return Echo(
                cause=str(_SEVERITIES[worst.severity]), step=self._steps.count, rank=worst.first_rank, summary=summary
            )
        if from_anywhere:
            incident = self._non_finite(findings, parameters, overflowed)
            details = ["The gradients were summed over the ranks, so the batch of any of them may be the cause."]
            return dataclasses.replace(incident, rank=None, samples=None, samples_exact=None, details=details)
        if findings.offence:
            return self.culprits.of_offence(findings.offence)
        if overflowed and self._nan_under_scaler != _NAN_STEPS_UNDER_A_SCALER:
            return None
        if findings.loss is None and not findings.spoiled:
            return None
        return self._non_finite(findings, parameters, overflowed)

    def _non_finite(self, findings: Findings, parameters: list[Tensor], overflowed: bool) -> Incident:
        hands = [each.batches for each in findings.passes]
        likely = tuple(dict.fromkeys(batch for hand in reversed(hands) for batch in hand.likely))
        batches = InHand(likely, (), all(hand.sure for hand in hands))
        site = findings.passes[0].site if findings.passes else current_site()
        total = sum(parameter.grad is not None for parameter in parameters)
        incident = self.culprits.of_non_finite(self._steps.count, site, batches, findings.loss, findings.spoiled, total)
        if overflowed:
            incident.details.append(
                f"The GradScaler has dropped {self._nan_under_scaler} updates in a row; no scale cures a NaN loss."
            )
        return dataclasses.replace(incident, action="stopped" if findings.spoiled and not overflowed else "warned")

    def _drop(self, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            if parameter.grad is not None:
                self._cleared.append((parameter, parameter.grad))
                parameter.grad = None
        self.undo()

    def _skip_or_stop(self, incident: Incident, optimizer: Optimizer) -> None:
        if incident.phase == "optimizer":
            self.stop(incident)
        if self.policy == "stop":
            self.offer_skipping(incident)
            self.stop(incident)
        refusal = self._steps.why_not_skip()
        if ranks.world_size() > 1 and not self.council.groups(optimizer, self._models):
            refusal = "The other ranks cannot be told to skip it too"
        if refusal:
            incident.details.append(f"{refusal}, so the run stops instead of skipping.")
            self.stop(incident)
        self.dropping, self.last_skipped = True, incident
        self._steps.note_skip()
        incident.action = "skipped"
        self._report(incident)


def _severity(findings: Findings, scaled: bool) -> int:
    if findings.offence:
        return _SEVERITIES.index(findings.offence.range.quantity.cause)
    return 0 if scaled or not findings.spoiled else _ONLY_GRADIENTS + (findings.loss is not None)


def _mark(parameter: Tensor) -> tuple[int, int]:
    gradient = parameter.grad
    return (0, 0) if gradient is None else (id(gradient), torch_private.version(gradient))
