"""Turning the result of a window's check into an incident."""

import math
from dataclasses import replace

from torch import Tensor

from relight.attribution.incidents import IncidentBuilder
from relight.guard.gate.consensus import MaxSeverity
from relight.guard.gate.rollback import Rollback
from relight.guard.gate.weight_check import WeightCheck, any_nan
from relight.guard.gate.window import CheckResult
from relight.incidents.incident import Incident
from relight.loop.data.batches import CandidateBatches
from relight.loop.listener import Update
from relight.loop.tracker import LoopTracker
from relight.torch_utils import module_compat
from relight.torch_utils.callsite import current_site
from relight.torch_utils.distributed import own_rank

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
_MAX_NAN_OVERFLOWS = 10


class UpdateDiagnosis:
    """Tells a bad batch from spoiled weights, another rank's fault and an overflow that a GradScaler deals with."""

    def __init__(self, loop: LoopTracker, builder: IncidentBuilder, weights: WeightCheck, rollback: Rollback) -> None:
        self._loop, self._builder, self._weights, self._rollback = loop, builder, weights, rollback
        self._nan_overflows = 0  # updates in a row that a GradScaler has dropped for a NaN loss

    def incident_of(
        self, result: CheckResult, parameters: list[Tensor], update: Update, worst: MaxSeverity | None
    ) -> Incident | None:
        """Return what is wrong with the update, here or on the `worst` rank. Its action is "warned" if it may pass."""
        overflowed = update.scaled and bool(result.non_finite)
        nan_loss = result.loss is not None and math.isnan(result.loss)
        self._nan_overflows = self._nan_overflows + 1 if overflowed and nan_loss else 0
        own = severity_of(result, update.scaled)
        highest = worst.severity if worst else own
        is_written_off = update.optimizer in self._weights.written_off
        if (is_written_off or self._weights.spoiled) and not highest and not any_nan(parameters):
            self._weights.note_good_update(update.optimizer)
        elif is_written_off and _SEVERITIES[highest] in (None, "non-finite"):  # It has been said.
            return None
        if result.weights_finite:
            self._weights.note_finite()
        elif (
            (self._weights.due or own or nan_loss)
            and not self._rollback.weights_moved
            and (found := self._weights.check(step_is_bad=bool(own or nan_loss)))
        ):
            return found
        # The reduction has spread them, and no loss shows from where. One rank reports it for all.
        from_anywhere = worst and worst.severity == _ONLY_GRADIENTS and worst.first_rank != worst.last_rank
        if worst and (worst.severity > own or (from_anywhere and worst.first_rank != own_rank())):
            cause, rank = str(_SEVERITIES[worst.severity]), worst.first_rank
            summary = f"Rank {rank} has found a bad batch; its own message has the details."
            return Incident(cause=cause, step=self._loop.step, rank=rank, summary=summary, from_peer=True)
        if from_anywhere:
            incident = self._non_finite(result, parameters, overflowed)
            details = ["The gradients were summed over the ranks, so the batch of any of them may be the cause."]
            return replace(incident, rank=None, samples=None, samples_exact=None, details=details)
        if result.violation:
            return self._builder.of_violation(result.violation)
        if overflowed and self._nan_overflows != _MAX_NAN_OVERFLOWS:
            return None
        # If the script's hook has made finite gradients of a loss that is not, that is what it is there for.
        if not result.non_finite and (result.loss is None or module_compat.has_step_hooks(update.optimizer)):
            return None
        return self._non_finite(result, parameters, overflowed)

    def _non_finite(self, result: CheckResult, parameters: list[Tensor], overflowed: bool) -> Incident:
        likely = dict.fromkeys(batch for backward in reversed(result.passes) for batch in backward.batches.likely)
        batches = CandidateBatches(tuple(likely), (), all(backward.batches.sure for backward in result.passes))
        site = result.passes[0].site if result.passes else current_site()
        total = sum(parameter.grad is not None for parameter in parameters) or len(parameters)
        incident = self._builder.of_non_finite(site, batches, result.loss, result.non_finite, total)
        if overflowed:
            incident = incident.with_details(
                f"The GradScaler has dropped {self._nan_overflows} updates in a row; no scale cures a NaN loss."
            )
        return replace(incident, action="stopped" if result.non_finite and not overflowed else "warned")


def severity_of(result: CheckResult, scaled: bool) -> int:
    if result.violation:
        return _SEVERITIES.index(result.violation.range.kind.cause)
    return 0 if scaled or not result.non_finite else _ONLY_GRADIENTS + (result.loss is not None)


def undescribed(severity: int, step: int) -> Incident | None:
    """Return the incident that stands if relight fails to describe a bad update."""
    cause = _SEVERITIES[severity]
    return Incident(cause=cause, step=step, rank=own_rank(), summary="The details are unknown.") if cause else None
