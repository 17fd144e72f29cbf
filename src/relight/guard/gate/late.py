"""Leaving the verdict on an update to the device, where a fused optimizer can act on it, and reading it later.

Other optimizers cannot be told on the device to drop an update, and undoing one would take a copy of their state in
each step.
"""

import functools
import math
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW
from torch.optim.lr_scheduler import LRScheduler

from relight.guard.gate.pending_checks import Check, failures_on_device, first_violation
from relight.guard.gate.window import CheckResult, judge_losses
from relight.loop.listener import GradientSizes, Update, Verdict
from relight.torch_utils import compat
from relight.torch_utils.finite import Transfer
from relight.torch_utils.module_compat import LAST_RATES
from relight.torch_utils.modules import parameters_of

FOUND_INF = "found_inf"  # torch's fused optimizers change nothing if this attribute is 1.
_GRAD_SCALE = "grad_scale"  # A GradScaler sets this one if it leaves the unscaling to the optimizer.
_STEPS_PER_NORM = 10


class Unsuitable(Exception):
    """The gate has to wait for this update after all."""


def can_judge_on_device(update: Update) -> bool:
    """Return whether the update is that of one of torch's fused optimizers, on an accelerator."""
    optimizer = update.optimizer
    if type(optimizer) not in (Adam, AdamW, SGD) or update.graph or update.in_backward:
        return False
    first = next((group["params"][0] for group in optimizer.param_groups if group["params"]), None)
    is_fused = all(group.get("fused") for group in optimizer.param_groups)
    return is_fused and first is not None and not (first.is_cpu or first.is_mps or compat.is_wrapper_subclass(first))


class LateCheck:
    """One update's check, whose numbers are on their way to the host. Making one may raise Unsuitable.

    Between `send` and `read` it keeps no model alive: the step may be the last of one training in a sweep.
    """

    def __init__(self, update: Update, parameters: list[Tensor], checks: list[Check], scale: Tensor | None) -> None:
        self.update, self._checks, self._scale = update, checks, scale
        self.parameters = [parameter for parameter in parameters if parameter.grad is not None]
        self._losses = [loss for backward in update.passes for loss in backward.losses]
        optimizer = update.optimizer
        self._of_scaler: Tensor | None = vars(optimizer).get(FOUND_INF)  # It has looked at the gradients already.
        # Fused SGD would leave the momentum of a dropped first update unset.
        has_state = type(optimizer) is not SGD or not any(group["momentum"] for group in optimizer.param_groups)
        if not self.parameters or not (has_state or all(each in optimizer.state for each in self.parameters)):
            raise Unsuitable
        if not all(check.tensors for check in checks) or (self._of_scaler is not None) != update.scaled:
            raise Unsuitable
        try:
            gradients: Any = [parameter.grad for parameter in self.parameters]
            self._largest = compat.largest_magnitudes(gradients) if self._of_scaler is None else self._of_scaler.view(1)
            is_not_finite = self._largest - self._largest != 0
            self._has_failed = torch.cat([*failures_on_device(checks), is_not_finite]).any()
        except torch.AcceleratorError:
            raise
        except RuntimeError as error:  # They are on several devices, or of an unusual kind, or memory is short.
            raise Unsuitable from error

    def send(self, step: int, schedulers: Sequence[LRScheduler]) -> None:
        """Tell the optimizer whether to drop the update, and start the numbers on their way."""
        self.step, optimizer, flag = step, self.update.optimizer, self._has_failed.float()
        setattr(optimizer, FOUND_INF, flag if self._of_scaler is None else flag + self._of_scaler)
        self._has_set_flag = self._of_scaler is None  # A GradScaler removes it by itself.
        self._has_scaled_gradients = vars(optimizer).get(_GRAD_SCALE) is not None
        self._groups = [{**group, "params": None} for group in optimizer.param_groups]
        self._schedulers = [(weakref.ref(each), _numbers_of(each)) for each in schedulers]
        results = (each for check in self._checks for each in check.tensors)
        scale = 1.0 if self._scale is None else self._scale
        self._transfer = Transfer([scale, self._norm(step), *self._losses, self._largest, *results], waits=False)
        self._let_go()

    def end_step(self) -> None:
        """Leave the optimizer as the script or its GradScaler had it."""
        if self._has_set_flag and (optimizer := self._optimizer()) is not None:
            delattr(optimizer, FOUND_INF)
        self._has_set_flag = False

    @property
    def is_ready(self) -> bool:
        return self._transfer.is_done

    def read(self) -> tuple[CheckResult, Verdict]:
        """Wait for the numbers. Return what the check has found, and the verdict if the update was good."""
        factor, norm, *numbers = self._transfer.numbers()
        losses, numbers = numbers[: len(self._losses)], numbers[len(self._losses) :]
        largest, numbers = numbers[: len(self._largest)], numbers[len(self._largest) :]
        self._take_back()
        sizes = None if self.update.scaled else GradientSizes(self._identities, largest, are_norms=False)
        factor = factor or math.nan
        norm /= factor if self._has_scaled_gradients else 1
        passed = Verdict(False, sum(losses) / factor if losses else math.nan, sizes, norm)
        if violation := first_violation(self._checks, numbers):
            return CheckResult(violation=violation), passed
        if self.update.scaled:
            non_finite = self.parameters if largest[0] else []
        else:
            non_finite = [each for each, size in zip(self.parameters, largest, strict=True) if not size < math.inf]
        return judge_losses(self.update.passes, losses, non_finite, is_scaled=self._scale is not None), passed

    def restore_settings(self) -> None:
        """Put back the learning rates and the schedulers, which have moved on since the update."""
        optimizer = self._optimizer()
        for group, saved in zip(optimizer.param_groups if optimizer else (), self._groups, strict=False):
            group.update(saved, params=group["params"])
        for reference, saved in self._schedulers:
            if scheduler := reference():
                vars(scheduler).update(saved)

    def _norm(self, step: int) -> Tensor | float:
        """Return the gradients' norm, for the report's chart. It takes another pass, and so only some steps have it."""
        if step % _STEPS_PER_NORM == 0:
            with suppress(torch.OutOfMemoryError), torch.no_grad():
                gradients: Any = [parameter.grad for parameter in self.parameters]
                wide = functools.reduce(torch.promote_types, {each.dtype for each in gradients}, torch.float32)
                return torch.stack(list(compat.norms(gradients, wide))).square().sum().sqrt()
        return math.nan

    def _let_go(self) -> None:
        sites = [check.context.site for check in self._checks] + [backward.site for backward in self.update.passes]
        self._modules = [(site, list(map(weakref.ref, site.modules))) for site in sites if site.modules]
        for site in sites:
            site.release_modules()
        self._optimizer, self._identities = weakref.ref(self.update.optimizer), list(map(id, self.parameters))
        self.update, self.parameters = replace(self.update, optimizer=None), []  # type: ignore[arg-type]

    def _take_back(self) -> None:
        for site, references in self._modules:
            site.modules[:] = [module for reference in references if (module := reference()) is not None]
        by_identity = {}
        if (optimizer := self._optimizer()) is not None:
            self.update.optimizer, by_identity = optimizer, {id(each): each for each in parameters_of(optimizer)}
        self.parameters = [by_identity[each] if each in by_identity else torch.empty(0) for each in self._identities]


def _numbers_of(scheduler: LRScheduler) -> dict[str, Any]:
    """Return what a scheduler's step may change, without what leads to the optimizer."""
    state = vars(scheduler).items()
    return {name: value for name, value in state if isinstance(value, (int, float)) or name == LAST_RATES}
