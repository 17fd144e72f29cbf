"""Following the script's training loop, through hooks on its loaders, its backward passes and its optimizers."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from relight.guard import cuda, readers, torch_private
from relight.guard.batches import Batch, Batches
from relight.guard.faults import Forgiving
from relight.guard.gate import Gate
from relight.guard.interrupts import HeldInterrupt
from relight.guard.models import Models
from relight.guard.offence import Offence, Scene
from relight.guard.patches import wrap
from relight.guard.rollback import OptimizerBackup
from relight.guard.site import current_site, optimizer_steps_under_way
from relight.guard.steps import Steps
from relight.guard.torch_private import LoaderIterator, untraced
from relight.record.incident import Incident
from relight.record.policy import Policy

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_LONGEST_LEDGER = 4096


class Observer:
    """Told of the moments of the loop, in this order."""

    def between_batches(self) -> None:
        """Only when no gradients are pending, and not in a validation, for which the script may swap its weights."""

    def fetched(self, batch: Batch) -> None:
        pass

    def before_verdict(self) -> None:
        """The weights may change from here on."""

    def after_verdict(self) -> None:
        """The update will be applied, or skipped."""

    def stepped(self) -> None:
        pass

    def resumed(self) -> None:
        """A `Run` is back where its snapshot was taken."""


class Loop:
    def __init__(self, policy: Policy, report: Callable[[Incident], None]) -> None:
        self.models = Models()
        self.batches = Batches()
        self.steps = Steps()
        self.gate = Gate(policy, self.models, self.steps, report)
        self.observers: list[Observer] = []
        self.thread = threading.get_ident()
        self.updating = False
        self.batch_driven = False  # whether a new batch came before the latest step
        self.raised_on_cpu: tuple[Incident, bool] | None = None  # the latest, and whether in a training step
        self._between_batches_seen = False
        self._steps_share_batches = self._at_boundary = False
        self._interrupt = HeldInterrupt()
        self._backward_without_optimizer = False
        self._quiet_until_node = 0
        self._lines: set[object] = set()
        self._lines_of_last_step: set[object] = set()
        self._open_steps = 0  # calls of `step()`, one inside the other
        self._in_scaler = False
        self._scaler_stepped = False
        self._undo: ExitStack | None = None  # until the hook on a grouped reader has been added to it
        self._forgiving = Forgiving("Keeping a copy of the models' buffers")

    @property
    def may_have_trained(self) -> bool:
        """A script without an optimizer may update its weights by hand."""
        return self.steps.count > 0 or self._backward_without_optimizer

    def install(self, undo: ExitStack) -> None:
        self._undo = undo
        wrap(undo, Optimizer, "__init__", self._around_new_optimizer)
        wrap(undo, LoaderIterator, torch_private.NEXT_INDEX, self.batches.around_request)
        wrap(undo, LoaderIterator, "__next__", self._around_batch)
        wrap(undo, torch.autograd, "backward", partial(self._around_backward, "tensors"))
        wrap(undo, torch.autograd, "grad", partial(self._around_backward, "outputs"))
        wrap(undo, torch.amp.GradScaler, "step", self._around_scaler)
        undo.callback(register_optimizer_step_pre_hook(self._before_update).remove)
        undo.callback(register_optimizer_step_post_hook(self._after_update).remove)

    def adopt(self, optimizer: Optimizer) -> None:
        self.thread = threading.get_ident()
        self.steps.note_optimizer(optimizer)
        self.gate.weights.note_optimizer()
        self.gate.window.discard_passes()  # Any so far were those of a trial that the script has given up.
        self._note_no_forward_yet()
        with self._forgiving:
            self.models.add_optimizer(optimizer)
            self.gate.buffers.save(self.models.with_buffers(), only_new=True)

    def begin_batch(self) -> bool:
        """The script asks for a batch. Returns whether it does so with no gradients pending."""
        self.updating, self._between_batches_seen = False, True
        self.steps.note_batch()
        self._notice_discarded_gradients()
        clean = not self.gate.window.has_backward
        if clean:
            self.gate.settle()
            if torch.is_grad_enabled():
                self.save_buffers()
        self._note_no_forward_yet()
        return clean

    @contextmanager
    def batch_boundary(self) -> Iterator[bool]:
        """`begin_batch` for a `Run`, whose loader may or may not be a DataLoader that would call it again."""
        clean = self.begin_batch()
        self._at_boundary = True
        try:
            yield clean
        finally:
            self._at_boundary = False

    def save_buffers(self) -> None:
        with self._forgiving:
            self.gate.buffers.save(self.models.with_buffers())

    # For a notebook, whose cells may end anywhere in a step, and which lives on after an error

    def settle_for_now(self) -> None:
        """Raises if an op since the last verdict has had a bad value."""
        window = self.gate.window
        window.read_ledger()
        if offence := window.offence:
            try:
                self.gate.settle()
            finally:
                self.gate.window = window
                self.disown(offence)

    def disown(self, offence: Offence) -> None:
        """It has been reported. What was computed from it must still not reach the weights in a later cell."""
        window = self.gate.window
        window.offence = offence
        window.forgive()
        offence.scene.site.modules.clear()  # They would keep the model alive.
        if window.has_backward:
            for optimizer in self.models.optimizers:
                optimizer.zero_grad()
            window.discard_passes()

    def pause(self, *, keep_look: bool) -> None:
        """Let go of all that would keep the script's data alive. `keep_look`: but for a batch that awaits training."""
        self.updating, self.raised_on_cpu, self.gate.culprits.blamed = False, None, None
        self._interrupt.release()
        self._notice_discarded_gradients()
        self.batches.forget(keep_look=keep_look)
        if not self.gate.window.has_backward:
            self.save_buffers()

    # For the guarded ops

    def in_training_step(self) -> bool:
        """Whether an update is likely to follow, so that the gate can be left to read an op's record."""
        if self.updating or not self.models.any_optimizer() or torch.is_inference_mode_enabled():
            return False
        if torch_private.in_backward():
            return True
        if threading.get_ident() != self.thread:  # DataParallel's replicas take part in the step; a prefetcher not.
            return torch.is_grad_enabled() and bool(current_site().modules)
        forward_begun = torch_private.next_node_number() > self._quiet_until_node
        if not (torch.is_grad_enabled() or torch_private.in_custom_function()):
            return forward_begun or self.batches.in_training_batch()
        if self.gate.policy == "stop" or forward_begun or self.batches.in_loop():
            return True
        # The script may be preparing its data, and dropping one update would not undo a value swapped there.
        site = current_site()
        self._lines.add(line := (site.file, site.line))
        return bool(site.modules) or line in self._lines_of_last_step

    def scene(self, op: str) -> Scene:
        site = current_site()
        if torch_private.in_backward():
            site.phase = "backward"
        return Scene(op, site, self.steps.count, self.batches.in_hand(), torch_private.next_node_number() - 1)

    def keep_ledger_short(self) -> None:
        if len(self.gate.window.ledger) > _LONGEST_LEDGER:
            self.gate.window.read_ledger()
            if self.gate.policy == "stop":
                self.gate.settle()

    def around_save(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        window = self.gate.window
        window.read_ledger()
        if self.gate.policy == "skip" and window.offence and window.has_backward:
            self.gate.undo()  # The gate will report it, when it drops the update.
        else:
            self.gate.settle()
        return original(*args, **kwargs)

    # Hooks

    def _note_no_forward_yet(self) -> None:
        """Autograd numbers its nodes, so a forward pass shows without a hook on any module."""
        self._quiet_until_node = torch_private.next_node_number()

    def _notice_discarded_gradients(self) -> None:
        window = self.gate.window
        # FSDP2 accumulates out of sight while its gradient sync is off.
        if window.has_backward and all(
            each.grad is None and not hasattr(each, "device_mesh") for each in self.models.parameters
        ):
            window.discard_passes()

    def _around_new_optimizer(self, original: Callable[..., None], optimizer: Optimizer, *args: Any, **kw: Any) -> None:
        original(optimizer, *args, **kw)
        self.adopt(optimizer)

    def _around_batch(self, original: Callable[[LoaderIterator], Any], iterator: LoaderIterator) -> Any:
        if self.batches.fetching or threading.get_ident() != self.thread:
            return original(iterator)
        in_training = not self.steps.count or self.batches.has_trained_on(iterator)
        if not self._at_boundary and self.begin_batch() and in_training:
            for observer in self.observers:
                observer.between_batches()
        before = self.batches.latest
        try:
            data = self.batches.fetch(original, iterator)
        except StopIteration:  # A reader that is ahead now hands over its last batch.
            self._announce_batch(before)
            raise
        self._announce_batch(before)
        return data

    def _announce_batch(self, before: Batch | None) -> None:
        if (batch := self.batches.latest) is not None and batch is not before:
            if batch.stream.reader.grouped and self._undo:
                wrap(self._undo, *readers.move_within_group(), self._around_move_within_group)
                self._undo = None
            for observer in self.observers:
                observer.fetched(batch)

    def _around_move_within_group(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before = self.batches.latest
        self.batches.move_within_group()
        self._announce_batch(before)
        return original(*args, **kwargs)

    def _around_backward(self, first: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self.models.any_optimizer():
            self._backward_without_optimizer = True
        elif not torch_private.in_backward() and not cuda.is_capturing():
            self.thread, self.updating = threading.get_ident(), False
            given = args[0] if args else kwargs.get(first)
            outputs = [
                each for each in (given if isinstance(given, (list, tuple)) else [given]) if isinstance(each, Tensor)
            ]
            with torch_private.no_torch_function():
                self._notice_discarded_gradients()
                self.gate.note_backward()
                self.gate.window.note_backward(
                    outputs, current_site(), self.batches.in_hand(), by_hand=first == "outputs"
                )
            self.batches.note_training()
        return original(*args, **kwargs)

    def _around_scaler(self, original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kw: Any) -> Any:
        if not scaler.is_enabled() or cuda.is_capturing():
            return original(scaler, optimizer, *args, **kw)
        self._in_scaler, self._scaler_stepped = True, False
        try:
            result = original(scaler, optimizer, *args, **kw)
        finally:
            self._in_scaler = False
        if not self._scaler_stepped:  # After an overflow; unjudged, this window would be blamed on the next batch.
            self._note_no_forward_yet()
            self.gate.judge(optimizer, scaled=True)
        return result

    @untraced
    def _before_update(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        # The stack is read only where the count may be wrong: an exception in a step skips the hook after it.
        self._open_steps = optimizer_steps_under_way() if self._open_steps else 1
        if self._open_steps > 1 or cuda.is_capturing():
            return None
        self._scaler_stepped = True
        self.models.add_optimizer(optimizer)  # One that was unpickled or copied has run no __init__.
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if isinstance(optimizer, LBFGS):
            for observer in self.observers:
                observer.before_verdict()
            self.gate.optimizer_backup = OptimizerBackup(optimizer)
        elif not callable(closure):
            self._open_update(optimizer)
        elif "closure" in kwargs:
            return args, {**kwargs, "closure": self._judging(closure, optimizer)}
        else:
            return (args[0], self._judging(closure, optimizer), *args[2:]), kwargs
        return None

    def _judging(self, closure: Callable[..., Any], optimizer: Optimizer) -> Callable[..., Any]:
        """With a closure, the hook has fired before the forward pass."""
        open_update = self._open_update

        def judged_closure(*args: Any, **kwargs: Any) -> Any:
            self.updating = False
            loss = closure(*args, **kwargs)
            open_update(optimizer)
            return loss

        return judged_closure

    @untraced
    def _open_update(self, optimizer: Optimizer) -> None:
        self.models.search_once_more()
        for observer in self.observers:
            observer.before_verdict()
        try:
            self.gate.judge(optimizer, scaled=self._in_scaler, alone=torch_private.in_backward())
        finally:
            self._note_no_forward_yet()
        for observer in self.observers:
            observer.after_verdict()
        self.updating = True
        self._interrupt.hold()

    @untraced
    def _after_update(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._open_steps = 0 if self._open_steps == 1 else max(0, optimizer_steps_under_way() - 1)
        if self._open_steps or cuda.is_capturing():
            return
        if self.gate.optimizer_backup:
            self._open_update(optimizer)
            self.gate.optimizer_backup = None
        self.updating = False
        self.gate.after_update(optimizer)
        self.batches.note_update()
        counted = self.steps.note_step(optimizer)
        if counted:
            self.batch_driven, self._between_batches_seen = self._between_batches_seen, False
            self._lines_of_last_step, self._lines = self._lines, set()
        # With a loader the copy is made at the next batch, and so keeps what the script does to buffers in between.
        self._steps_share_batches |= not self.batch_driven
        if self._steps_share_batches or self.steps.count == 1:
            self.save_buffers()
        try:
            for observer in self.observers if counted else ():
                observer.stepped()
        finally:
            self._interrupt.release()
