"""The one update whose verdict the gate has left to the device, from then until the gate has read it."""

import functools
import threading
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from relight.guard.gate.diagnosis import UpdateDiagnosis, severity_of, undescribed
from relight.guard.gate.late import LateCheck, Unsuitable, can_judge_on_device
from relight.guard.gate.rollback import Rollback
from relight.guard.gate.weight_check import WeightCheck
from relight.guard.gate.window import AccumulationWindow
from relight.incidents.incident import Incident
from relight.loop.listener import Update
from relight.loop.tracker import LoopTracker, StepPhase
from relight.record.policy import Policy
from relight.torch_utils.distributed import world_size
from relight.torch_utils.warn_once import WarnOnce


class OpenVerdict:
    """Decides whether an update can do without waiting, and undoes what has followed one that the device dropped."""

    def __init__(
        self,
        loop: LoopTracker,
        weights: WeightCheck,
        rollback: Rollback,
        diagnosis: UpdateDiagnosis,
        warn_once: WarnOnce,
    ) -> None:
        self._loop, self._weights, self._rollback = loop, weights, rollback
        self._diagnosis, self._warn_once = diagnosis, warn_once
        self._check: LateCheck | None = None

    @property
    def is_ready(self) -> bool:
        """Whether there is a verdict that can be read without waiting."""
        return self._check is not None and self._check.is_ready

    def leave_to_device(
        self, update: Update, parameters: list[Tensor], window: AccumulationWindow, policy: Policy
    ) -> bool:
        """Have the optimizer drop the update if it is bad, and return whether that could be arranged."""
        if not can_judge_on_device(update) or policy == "warn" or self._weights.due or self._weights.spoiled:
            return False
        # The next forward pass would run on buffers that a skip has yet to put back.
        if not self._rollback.can_keep_two_steps or (policy == "skip" and self._rollback.buffers_change):
            return False
        # A rank that ran ahead of a stalled collective would have an update queued, and could not save its weights.
        if world_size() > 1 or len(self._loop.optimizers) > 1:
            return False
        check = None
        with self._warn_once, suppress(Unsuitable), torch.no_grad():
            check = window.close_late(functools.partial(LateCheck, update, parameters))
        if check:
            schedulers = [each for each in self._loop.models.companions if isinstance(each, LRScheduler)]
            check.send(self._loop.step, schedulers)
            self._check, self._weights.gradients_unseen = check, False
            self._rollback.keep_for_late_verdict()
        return check is not None

    def end_step(self) -> None:
        if self._check:
            self._check.end_step()

    def read(self) -> tuple[Incident, LateCheck] | None:
        """Wait for the verdict, and return the update's incident if it has one."""
        check, loop = self._check, self._loop
        if check is None or loop.phase is StepPhase.UPDATING or threading.get_ident() != loop.thread:
            return None
        result, verdict = check.read()
        self._check, incident = None, undescribed(severity_of(result, check.update.scaled), check.step)
        with self._warn_once:
            incident = self._diagnosis.incident_of(result, check.parameters, check.update, None)
        is_dropped = incident is not None and incident.action != "warned"
        loop.note_late_verdict(replace(verdict, skip=is_dropped))
        self._rollback.end_late_verdict(is_needed=is_dropped)
        return (replace(incident, step=check.step), check) if incident else None

    def go_back_to(self, check: LateCheck) -> None:
        """Undo what the script has done since an update that the device has dropped."""
        self._loop.discard_gradients(also_by_hand=True)
        self._rollback.clear_gradients(check.parameters)
        with self._warn_once:
            self._rollback.restore_late()
        check.restore_settings()
        self._loop.set_step(check.step)
