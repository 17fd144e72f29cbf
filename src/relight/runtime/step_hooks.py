"""Turning one thread's calls of `optimizer.step()` into the transitions of its loop tracker."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.optim import LBFGS, Optimizer
from torch.utils.hooks import RemovableHandle

from relight.guard.errors import BadBatchError
from relight.guard.gate.gate import Gate
from relight.loop.engine_optimizer import EngineOptimizer
from relight.loop.listener import GraphContent, LoopListener, Verdict
from relight.loop.tracker import LoopTracker, StepPhase
from relight.runtime.engine_update import EngineUpdate
from relight.runtime.signals import DeferredSigint
from relight.torch_utils import compat, deepspeed_compat, module_compat
from relight.torch_utils.callsite import optimizer_steps_under_way
from relight.torch_utils.compat import dynamo_skip
from relight.torch_utils.overrides import takes_closure
from relight.torch_utils.warn_once import WarnOnce
from relight.util.console import say_once
from relight.util.gaps import note_gap
from relight.util.patches import Function

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_WHOLE_STEP_IN_A_GRAPH = (
    "relight: a CUDA graph holds the backward pass and the update, so its gradients are not checked. Snapshots go on, "
    "and one that holds NaN stops the run."
)


class StepHooks(LoopListener):
    """Copes with closures, nested optimizers, the script's own step hooks, the GradScaler and DeepSpeed."""

    def __init__(self, loop: LoopTracker, gate: Gate) -> None:
        self._loop, self._gate = loop, gate
        self._sigint = DeferredSigint(lambda: self._engine or optimizer_steps_under_way())
        self._open_steps = 0  # calls of `step()`, one inside the other
        self._engine: EngineUpdate | None = None  # the one under way
        self._last_hook: RemovableHandle | None = None
        self._in_scaler = self._scaler_stepped = False
        self._warn_once = WarnOnce("Following the optimizer's step")

    def on_verdict(self, verdict: Verdict) -> None:
        # Before the phase changes, or a Ctrl-C in between would seem to have cut the update short.
        if self._open_steps or self._engine:
            self._sigint.hold()

    def on_cell_end(self) -> None:
        self._sigint.release()

    def around_scaler_step(self, original: Function, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        self._in_scaler, self._scaler_stepped = True, False
        try:
            result = original(scaler, optimizer, *args, **kwargs)
        finally:
            self._in_scaler = False
        # After an overflow. Unchecked, this window would be blamed on the next batch.
        if not (self._scaler_stepped or self._engine):
            compat.unobserved(self._loop.check_gradients, optimizer, scaled=True)
        return result

    @contextmanager
    def making_engine(self) -> Iterator[None]:
        """Count no step in the block. DeepSpeed may take one with zero gradients, to make the optimizer's state."""
        self._engine = EngineUpdate()
        try:
            yield
        finally:
            self._engine = None

    def engine_update(self, optimizer: EngineOptimizer, apply: Callable[[], object]) -> None:
        """Check and count a DeepSpeed engine's update as one step, however often `apply` steps its basic optimizer."""
        self._gate.begin_step()
        self._loop.models.add_optimizer(optimizer, self._loop.thread)
        self._engine = update = EngineUpdate()
        try:
            self._check_engine(optimizer, update)
            optimizer.is_updating, update.is_dropped = True, self._gate.skips.skipping
            apply()
            compat.unobserved(self._end_update, optimizer)
        finally:
            self._engine, optimizer.is_updating = None, False
            self._sigint.release()

    def _check_engine(self, optimizer: EngineOptimizer, update: EngineUpdate) -> None:
        engine = optimizer.engine
        try:
            with self._warn_once:
                if (scale := deepspeed_compat.loss_scale(engine)) is not None:
                    self._gate.note_loss_scale(torch.tensor(scale, device="cpu"))
                compat.unobserved(self._loop.begin_update, optimizer, scaled=deepspeed_compat.expects_overflow(engine))
        except BadBatchError:  # The script may catch it, and must not train on these gradients then.
            update.is_dropped = True
            with suppress(RuntimeError):  # Another rank has gone already.
                engine.optimizer.step()
                engine.optimizer.zero_grad()
            raise

    def before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        if self._engine:
            self._engine.before_inner_step(optimizer)
            return None
        # The stack is read only where the count may be wrong: an exception in a step skips the hook after it.
        self._open_steps = optimizer_steps_under_way() if self._open_steps else 1
        if self._open_steps > 1:
            return None
        self._scaler_stepped = True
        self._remove_last_hook()
        self._gate.begin_step()
        self._loop.models.add_optimizer(optimizer, self._loop.thread)  # An unpickled one has run no __init__.
        if not module_compat.has_step_hooks(optimizer):
            return self._after_hooks(optimizer, args, kwargs)
        # The script's hooks may repair the gradients, or spoil them. torch calls this one after all of them.
        self._last_hook = optimizer.register_step_pre_hook(self._after_hooks)
        return None

    def after_step(self, optimizer: Optimizer) -> None:
        if self._engine:
            self._engine.after_inner_step()
            return
        self._open_steps = 0 if self._open_steps == 1 else max(0, optimizer_steps_under_way() - 1)
        if self._open_steps:
            return
        self._remove_last_hook()
        try:
            if self._gate.rollback.weights_moved:
                self._begin_update(optimizer)
            compat.unobserved(self._end_update, optimizer)
        finally:
            self._sigint.release()

    def replay(self, run_graph: Callable[[], object], graph: GraphContent) -> None:
        """Run a CUDA graph in which optimizers step. It has their gradients built in, so a skip leaves it out."""
        if graph.has_backward:
            note_gap("Checking the gradients", "a CUDA graph holds the backward pass and the update")
            say_once(_WHOLE_STEP_IN_A_GRAPH)
        self._gate.begin_step()
        optimizers = graph.optimizers.items()
        try:
            for optimizer, scaled in optimizers:
                self._loop.models.add_optimizer(optimizer, self._loop.thread)
                compat.unobserved(self._loop.begin_update, optimizer, scaled=scaled, graph=graph)
            self._sigint.hold()
            if not self._gate.skips.skipping:
                run_graph()
            for optimizer, _ in optimizers:
                compat.unobserved(self._end_update, optimizer)
        finally:
            self._sigint.release()

    @dynamo_skip
    def _after_hooks(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        if self._open_steps != 1:
            return None
        with self._warn_once:
            by_position = len(args) > 1 and self._is_closure(args[1], optimizer)
            if isinstance(optimizer, LBFGS):
                # L-BFGS moves the weights between its calls of the closure, so its step is checked afterwards.
                compat.unobserved(self._loop.announce_update)
                compat.unobserved(self._gate.rollback.back_up, optimizer)
            elif callable(kwargs.get("closure")):
                return args, {**kwargs, "closure": self._checked(kwargs["closure"], optimizer)}
            elif by_position:
                return (args[0], self._checked(args[1], optimizer), *args[2:]), kwargs
            else:
                self._begin_update(optimizer)
        return None

    def _is_closure(self, first: object, optimizer: Optimizer) -> bool:
        """Return whether `step`'s first argument is named as a closure, or is a function and no gradients await."""
        is_function = inspect.isroutine(first) or isinstance(first, functools.partial)
        return callable(first) and (
            takes_closure(optimizer) or (is_function and self._loop.phase is not StepPhase.GRADS_PENDING)
        )

    def _checked(self, closure: Callable[..., Any], optimizer: Optimizer) -> Callable[..., Any]:
        """Return a closure that ends in the gate's check. The step's own hook has fired before the forward pass."""
        leave_update, begin_update = self._loop.leave_update, self._begin_update

        def checked_closure(*args: Any, **kwargs: Any) -> Any:
            leave_update()
            loss = closure(*args, **kwargs)
            begin_update(optimizer)
            return loss

        vars(checked_closure).update(getattr(closure, "__dict__", {}))  # An optimizer may read its attributes.
        return checked_closure

    @dynamo_skip
    def _begin_update(self, optimizer: Optimizer) -> None:
        with self._warn_once:
            compat.unobserved(self._loop.begin_update, optimizer, scaled=self._in_scaler)

    def _end_update(self, optimizer: Optimizer) -> None:
        try:
            self._gate.end_step()
        finally:
            self._loop.leave_update()
        self._loop.end_update(optimizer)

    def _remove_last_hook(self) -> None:
        if self._last_hook:
            self._last_hook.remove()
            self._last_hook = None
