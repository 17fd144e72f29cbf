"""Turning the script's calls of torch into the transitions of the loop tracker."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import LBFGS, Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from relight.guard.gate.gate import Gate
from relight.loop.data.batches import Batch
from relight.loop.listener import LoopListener
from relight.loop.tracker import LoopTracker
from relight.runtime.signals import DeferredSigint
from relight.runtime.workers import around_process_start
from relight.torch_utils import compat, cuda
from relight.torch_utils.callsite import optimizer_steps_under_way
from relight.torch_utils.compat import dynamo_skip
from relight.torch_utils.patching import wrap
from relight.util.patches import Function, Patch

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class TorchHooks(LoopListener):
    """Holds the hooks and patches on torch, and copes with closures, nested optimizers and the GradScaler."""

    def __init__(self, loop: LoopTracker, gate: Gate, undo: ExitStack) -> None:
        self._loop, self._gate, self._undo = loop, gate, undo
        self._sigint = DeferredSigint(optimizer_steps_under_way)
        self._open_steps = 0  # calls of `step()`, one inside the other
        self._in_scaler = self._scaler_stepped = False
        self._follows_groups = False

    def install(self) -> None:
        handlers: dict[Patch, Function] = {
            Patch.NEW_OPTIMIZER: self._around_new_optimizer,
            Patch.NEXT_INDEX: self._loop.batches.around_request,
            Patch.NEXT_BATCH: self._loop.fetch_batch,
            Patch.BACKWARD: partial(self._around_backward, "tensors"),
            Patch.GRAD: partial(self._around_backward, "outputs"),
            Patch.SCALER_STEP: self._around_scaler_step,
            Patch.SCALER_SCALE: self._around_scale,
            Patch.DDP_POST_FORWARD: self._around_ddp_forward,
            Patch.SAVE: self._around_save,
            Patch.PROCESS_START: around_process_start,
        }
        for patch, around in handlers.items():
            wrap(self._undo, patch, around)
        self._undo.callback(register_optimizer_step_pre_hook(self._before_step).remove)
        self._undo.callback(register_optimizer_step_post_hook(self._after_step).remove)

    def on_batch(self, step: int, batch: Batch) -> None:
        if batch.loader.prefetch.grouped and not self._follows_groups:
            self._follows_groups = True
            wrap(self._undo, Patch.SUBSTEP_END, self._around_substep_end)

    def on_cell_end(self) -> None:
        self._sigint.release()

    def _around_new_optimizer(self, original: Function, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._loop.register_optimizer(optimizer)

    def _around_substep_end(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        self._loop.next_in_group()
        return original(*args, **kwargs)

    def _around_ddp_forward(self, original: Function, parallel: Any, *args: Any, **kwargs: Any) -> Any:
        self._gate.consensus.note_forward(parallel)
        return original(parallel, *args, **kwargs)

    def _around_save(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        self._gate.before_save()
        return original(*args, **kwargs)

    def _around_backward(self, first: str, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if not compat.in_backward() and not cuda.is_capturing():
            given = args[0] if args else kwargs.get(first)
            items = given if isinstance(given, (list, tuple)) else [given]
            outputs = [item for item in items if isinstance(item, Tensor)]
            with compat.no_torch_function():
                self._loop.begin_backward(outputs, by_hand=first == "outputs")
        return original(*args, **kwargs)

    def _around_scale(self, original: Function, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        scaled = original(scaler, *args, **kwargs)
        self._gate.note_loss_scale(compat.scale_of(scaler))
        return scaled

    def _around_scaler_step(self, original: Function, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not scaler.is_enabled() or cuda.is_capturing():
            return original(scaler, optimizer, *args, **kwargs)
        self._in_scaler, self._scaler_stepped = True, False
        try:
            result = original(scaler, optimizer, *args, **kwargs)
        finally:
            self._in_scaler = False
        if not self._scaler_stepped:  # After an overflow. Unchecked, this window would be blamed on the next batch.
            self._loop.check_gradients(optimizer, scaled=True)
        return result

    @dynamo_skip
    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        # The stack is read only where the count may be wrong: an exception in a step skips the hook after it.
        self._open_steps = optimizer_steps_under_way() if self._open_steps else 1
        if self._open_steps > 1 or cuda.is_capturing():
            return None
        self._scaler_stepped = True
        self._loop.models.add_optimizer(optimizer)  # An unpickled or copied optimizer has run no __init__.
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if isinstance(optimizer, LBFGS):
            # L-BFGS moves the weights between its calls of the closure, so its step is checked afterwards.
            self._loop.announce_update()
            self._gate.rollback.back_up(optimizer)
        elif not callable(closure):
            self._begin_update(optimizer)
        elif "closure" in kwargs:
            return args, {**kwargs, "closure": self._checked(closure, optimizer)}
        else:
            return (args[0], self._checked(closure, optimizer), *args[2:]), kwargs
        return None

    def _checked(self, closure: Callable[..., Any], optimizer: Optimizer) -> Callable[..., Any]:
        """Return a closure that ends in the gate's check. The step's own hook has fired before the forward pass."""
        leave_update, begin_update = self._loop.leave_update, self._begin_update

        def checked_closure(*args: Any, **kwargs: Any) -> Any:
            leave_update()
            loss = closure(*args, **kwargs)
            begin_update(optimizer)
            return loss

        return checked_closure

    @dynamo_skip
    def _begin_update(self, optimizer: Optimizer) -> None:
        self._loop.begin_update(optimizer, scaled=self._in_scaler)
        self._sigint.hold()

    @dynamo_skip
    def _after_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._open_steps = 0 if self._open_steps == 1 else max(0, optimizer_steps_under_way() - 1)
        if self._open_steps or cuda.is_capturing():
            return
        if self._gate.rollback.weights_moved:
            self._begin_update(optimizer)
        try:
            self._loop.end_update(optimizer)
        finally:
            self._sigint.release()
