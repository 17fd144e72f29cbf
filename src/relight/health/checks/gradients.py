"""Checks that gradients arrive, are used, and are cleared."""

import itertools

from torch import Tensor
from torch.optim import Optimizer

from relight.health.checks.base import Check, Finding, Observed
from relight.health.sampling import elements_in, has_dense_gradient, norms_of
from relight.torch_utils import compat
from relight.torch_utils.modules import distinct, is_dense, parameters_in, parameters_of
from relight.util.format import listed

_INSPECTIONS_WITHOUT_GRADIENT = 4
_STEPS_WITHOUT_SIGNAL = 16


class NotInOptimizer(Check):
    """Finds parameters that get new gradients and stay the same, and that no optimizer has.

    A small part of what is trained was most likely forgotten. A large one may be a backbone or a teacher.
    """

    name = "not-in-optimizer"

    def __init__(self, observed: Observed) -> None:
        super().__init__(observed)
        self._norms: dict[int, tuple[float, float]] = {}  # of each suspect and its gradient, at the last inspection
        self._is_ruled_out = False

    def inspect(self, optimizer: Optimizer) -> None:
        if self._is_ruled_out:
            return
        models = self.observed.loop.models
        owned = set(map(id, models.parameters))
        others = distinct([each for root in models.roots for each in parameters_in(root) if id(each) not in owned])
        suspects = [each for each in others if each.is_leaf and each.requires_grad and has_dense_gradient(each)]
        norms = norms_of(part for each in suspects for part in (each, each.grad) if part is not None)
        now = {id(each): (norms[2 * at], norms[2 * at + 1]) for at, each in enumerate(suspects)}
        before, self._norms = self._norms, now
        seen = [each for each in suspects if id(each) in before]
        # Something else updates them, as a copy in float32 does.
        self._is_ruled_out = any(before[id(each)][0] != now[id(each)][0] for each in seen)
        left_out = [each for each in seen if before[id(each)][1] != now[id(each)][1] and not self._is_ruled_out]
        self.has_suspect = bool(suspects) and not seen
        self.finding = self._describe(left_out) if left_out else None

    def _describe(self, left_out: list[Tensor]) -> Finding:
        names = self.observed.names_of(left_out)
        trained = [each for each in self.observed.loop.models.parameters if each.grad is not None]
        return Finding(
            summary=f"The parameters of {listed(names)} get gradients, but are in no optimizer, and so never change.",
            cure="Give them to the optimizer, and make that after the model is complete. If they are meant to stay as "
            "they are, requires_grad_(False) saves their time and memory.",
            is_bug=not trained or elements_in(left_out) < elements_in(trained) / 2,
            module=names[0],
        )


class NoGradient(Check):
    """Finds an optimizer's trainable parameters that never get a gradient.

    If the first layers are among them, the graph is most likely cut. Any others may be a head that is not in use.
    """

    name = "no-gradient"
    needs_all_gradients = True

    def __init__(self, observed: Observed) -> None:
        super().__init__(observed)
        self._reached: set[int] = set()
        self._inspections = 0

    def inspect(self, optimizer: Optimizer) -> None:
        trainable = [each for each in parameters_of(optimizer) if each.requires_grad]
        verdict = self.observed.verdict  # An optimizer may clear its gradients as it steps.
        self._reached.update(verdict.gradients.parameters if verdict and verdict.gradients else ())
        self._reached.update(id(each) for each in trainable if each.grad is not None or optimizer.state.get(each))
        self._inspections += 1
        missed = [each for each in trainable if id(each) not in self._reached]
        is_settled = missed and self._inspections >= _INSPECTIONS_WITHOUT_GRADIENT
        self.finding = self._describe(missed, trainable) if is_settled else None

    def _describe(self, missed: list[Tensor], trainable: list[Tensor]) -> Finding:
        names, own, leading = self.observed.names_of(missed), set(map(id, trainable)), 0
        for root in self.observed.loop.models.roots:
            in_order = [each for each in parameters_in(root) if id(each) in own]
            if not self._reached.isdisjoint(map(id, in_order)):
                leading += len(list(itertools.takewhile(lambda each: id(each) not in self._reached, in_order)))
        return Finding(
            summary=f"The parameters of {listed(names)} are trainable and in the optimizer, but have had no gradient "
            "at any step that was inspected.",
            cure="If they are to learn, see that the forward pass uses them, and look downstream for detach(), "
            "no_grad, .data, torch.tensor(...), argmax, or a checkpoint that lacks use_reentrant=False. If not, call "
            "requires_grad_(False) on them.",
            is_bug=len(missed) == len(trainable) or leading >= max(2, len(trainable) / 10),
            module=names[0],
        )


class NeverCleared(Check):
    """Finds gradients that nothing clears between an update and the next, so that new ones are added to them."""

    name = "gradients-never-cleared"

    def __init__(self, observed: Observed) -> None:
        super().__init__(observed)
        self._uncleared: dict[int, tuple[int, int]] = {}  # each gradient's id and version, by its parameter's id
        self._passes = self._times = 0

    def inspect(self, optimizer: Optimizer) -> None:
        gradients = ((each, each.grad) for each in parameters_of(optimizer) if each.grad is not None)
        self._uncleared = {id(each): (id(grad), compat.version(grad)) for each, grad in gradients if is_dense(grad)}
        self._passes = 0

    def on_backward(self, optimizer: Optimizer) -> None:
        kept = self._still_there(optimizer)
        if not self._passes:
            kept = {key: grad for key, grad in kept.items() if compat.version(grad) == self._uncleared[key][1]}
        # A write through `.data` does not count as one, so the values decide.
        self._uncleared = {
            key: self._uncleared[key] for key, norm in zip(kept, norms_of(kept.values()), strict=True) if norm
        }
        self._passes += 1

    def on_update(self, optimizer: Optimizer) -> None:
        if self._passes:
            kept = self._still_there(optimizer) if self.observed.loop.had_accumulating_pass else {}
            added_to = [key for key, grad in kept.items() if compat.version(grad) != self._uncleared[key][1]]
            self._times, self._passes = self._times + 1 if added_to else 0, 0
            self.has_suspect = self._times == 1
            stale = [each for each in parameters_of(optimizer) if id(each) in added_to]
            self.finding = self._describe(stale, optimizer) if self._times > 1 else None

    def _still_there(self, optimizer: Optimizer) -> dict[int, Tensor]:
        gradients = {id(each): each.grad for each in parameters_of(optimizer) if id(each) in self._uncleared}
        return {
            key: grad for key, grad in gradients.items() if grad is not None and id(grad) == self._uncleared[key][0]
        }

    def _describe(self, stale: list[Tensor], optimizer: Optimizer) -> Finding:
        are_all = len(stale) * 2 > sum(each.grad is not None for each in parameters_of(optimizer))
        names = self.observed.names_of(stale)
        whose = f"the model that {type(optimizer).__name__} trains" if are_all else listed(names)
        return Finding(
            summary=f"The gradients of {whose} are not cleared, so each update uses the sum of all earlier ones.",
            cure="Call optimizer.zero_grad() once for each optimizer.step().",
            is_bug=True,
            module=None if are_all else names[0],
        )


class NoSignal(Check):
    """Finds a training whose gradients are all exactly 0 from its first step on."""

    name = "no-learning-signal"
    needs_all_gradients = True

    def __init__(self, observed: Observed) -> None:
        super().__init__(observed)
        self._steps, self._has_had_signal, self._has_had_loss = 0, False, False

    def on_update(self, optimizer: Optimizer) -> None:
        if self._has_had_signal or not (verdict := self.observed.verdict) or not verdict.gradients:
            return
        self._has_had_signal = any(verdict.gradients.sizes)
        self._has_had_loss |= verdict.loss != 0
        self._steps += bool(verdict.gradients.sizes)
        self.finding = self._describe() if self._steps >= _STEPS_WITHOUT_SIGNAL and not self._has_had_signal else None

    def _describe(self) -> Finding:
        if self._has_had_loss:
            what = "All gradients have"
            cure = "Look for an op whose slope is 0: a softmax over a dimension of size 1, round, sign or a clamp. "
            cure += "Weights that all start at 0 do this too."
        else:
            what = "The loss and all gradients have"
            cure = "Look at the labels and the mask of one batch: all may be ignored (-100), as after truncation. "
            cure += "A cross-entropy over one class is 0 too, and so is a loss whose weight or advantages are 0."
        summary = f"{what} been exactly 0 in each of the first {self._steps} steps, so nothing is learned."
        return Finding(summary=summary, cure=cure, is_bug=True)
