"""The hooks and patches on torch, which send each of the script's calls to the training of the calling thread."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from relight.loop.data.batches import Batch
from relight.loop.engine_optimizer import EngineOptimizer
from relight.loop.listener import LoopListener
from relight.record.checkpoint.room import is_on_same_disk, make_room
from relight.record.events.writer import EventWriter
from relight.runtime.gloo_threads import wait_for_gloo_threads
from relight.runtime.graph_hooks import GraphHooks
from relight.runtime.script_position import ScriptPosition
from relight.runtime.step_hooks import Arguments
from relight.runtime.threads import TrainingThreads
from relight.runtime.workers import around_process_start
from relight.state.inventory import size_of
from relight.torch_utils import compat, cuda, distributed, loader_compat, module_compat
from relight.torch_utils.compat import dynamo_skip
from relight.torch_utils.loader_compat import LoaderIterator
from relight.torch_utils.patching import contained, wrap
from relight.torch_utils.warn_once import WarnOnce
from relight.util.patches import Function, Patch

_FILE_OVERHEAD_BYTES = 1 << 20


class TorchHooks(LoopListener):
    """Installs the hooks and patches. No error of relight's own gets from one of them to the script."""

    def __init__(
        self,
        threads: TrainingThreads,
        position: ScriptPosition,
        events: EventWriter,
        undo: ExitStack,
        on_rank: Callable[[], None],
    ) -> None:
        self._threads, self._events, self._undo, self._on_rank = threads, events, undo, on_rank
        self._position = position
        self._graphs, self._follows_groups = GraphHooks(threads), False
        self._warn_once = WarnOnce("Following the optimizer's step")

    def install(self) -> None:
        handlers: dict[Patch, Function] = {
            Patch.NEW_OPTIMIZER: self._around_new_optimizer,
            Patch.NEXT_INDEX: self._around_request,
            Patch.NEXT_BATCH: self._around_fetch,
            Patch.OPEN_LOADER: self._position.around_open,
            Patch.BACKWARD: self._around_backward,
            Patch.GRAD: self._around_grad,
            Patch.SCALER_STEP: self._around_scaler_step,
            Patch.SCALER_SCALE: self._around_scale,
            Patch.DDP_POST_FORWARD: self._around_ddp_forward,
            Patch.NEW_ENGINE: self._around_new_engine,
            Patch.ENGINE_UPDATE: self._around_engine_update,
            Patch.NEW_ZERO_REDUNDANCY: self._around_new_zero_redundancy,
            Patch.GRAPH_CAPTURE: self._graphs.around_capture_end,
            Patch.GRAPH_REPLAY: self._graphs.around_replay,
            Patch.GRAPH_WARMUP: cuda.around_warmup,
            Patch.SAVE: self._around_save,
            Patch.PROCESS_START: around_process_start,
            Patch.NEW_GROUP: self._around_new_group,
        }
        for patch, around in handlers.items():
            self._wrap(patch, around)
        self._undo.callback(register_optimizer_step_pre_hook(self._before_step).remove)
        self._undo.callback(register_optimizer_step_post_hook(self._after_step).remove)

    def on_batch(self, step: int, batch: Batch) -> None:
        if batch.loader.prefetch.grouped and not self._follows_groups:
            self._follows_groups = True
            self._wrap(Patch.SUBSTEP_END, self._around_substep_end)

    def _wrap(self, patch: Patch, around: Function) -> None:
        wrap(self._undo, patch, contained(around, patch.feature or "Following the training"))

    def _around_new_optimizer(self, original: Function, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        compat.unobserved(self._threads.claim().loop.register_optimizer, optimizer)

    def _around_new_engine(self, original: Function, engine: Any, /, *args: Any, **kwargs: Any) -> None:
        with self._threads.claim().steps.making_engine():
            original(engine, *args, **kwargs)
        if optimizer := EngineOptimizer.of(engine):
            compat.unobserved(self._threads.claim().loop.register_optimizer, optimizer)

    def _around_new_zero_redundancy(self, original: Function, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        if hasattr(optimizer, "optim"):  # The optimizer of this rank's parameters is a part of it.
            self._threads.claim().loop.models.uses.discard(optimizer.optim)

    def _around_engine_update(self, original: Function, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (optimizer := EngineOptimizer.of(engine)) is None:
            return original(engine, *args, **kwargs)
        return self._threads.claim().steps.engine_update(optimizer, lambda: original(engine, *args, **kwargs))

    def _around_new_group(self, original: Function, /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if distributed.rank_and_size():
            self._on_rank()
        else:  # As after `destroy_process_group`: freeing the group waits for its threads, with the GIL held.
            wait_for_gloo_threads()

    def _around_request(self, original: Function, iterator: LoaderIterator, /) -> Any:
        request = functools.partial(self._threads.current().loop.batches.around_request, original)
        return self._position.passes.around_request(request, iterator)

    def _around_fetch(self, original: Function, iterator: LoaderIterator, /) -> Any:
        if not loader_compat.has_yielded(iterator):
            self._position.passes.before_first_fetch(iterator)
        self._position.fetching = iterator
        try:
            return self._threads.current().loop.fetch_batch(original, iterator)
        except StopIteration:
            self._position.passes.note_end(iterator)
            raise
        finally:
            self._position.fetching = None

    def _around_substep_end(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        self._threads.current().loop.next_in_group()
        return original(*args, **kwargs)

    def _around_ddp_forward(self, original: Function, parallel: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._threads.current().gate.consensus.note_forward(parallel)
        return original(parallel, *args, **kwargs)

    def _around_save(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if training := self._threads.own():
            compat.unobserved(training.loop.notice_update)
            compat.unobserved(training.gate.before_save)
        content, target, *_ = *args, *kwargs.values(), None, None
        if is_on_same_disk(folder := self._events.folder, target):
            make_room(folder, compat.unobserved(size_of, content) + _FILE_OVERHEAD_BYTES)
        return original(*args, **kwargs)

    def _around_backward(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if compat.in_backward() or self._is_captured_backward():
            return original(*args, **kwargs)
        training = self._threads.claim()
        outputs = _tensors(args[0] if args else kwargs.get("tensors"))
        compat.unobserved(training.loop.begin_backward, outputs, by_hand=False)
        result = original(*args, **kwargs)
        with compat.no_torch_function():
            training.loop.end_backward()
        if training.by_hand.may_apply():
            compat.unobserved(training.by_hand.after_backward, outputs)
        return result

    def _around_grad(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        # A thread that only asks for gradients, as for a saliency map, is not taken for one that trains.
        if compat.in_backward() or self._is_captured_backward() or not (training := self._threads.own()):
            return original(*args, **kwargs)
        if training.by_hand.may_apply() and args[1:] and isinstance(args[1], Iterator):  # as `model.parameters()`
            args = (args[0], tuple(args[1]), *args[2:])
        outputs = _tensors(args[0] if args else kwargs.get("outputs"))
        compat.unobserved(training.loop.begin_backward, outputs, by_hand=True)
        gradients = original(*args, **kwargs)
        if training.by_hand.may_apply():
            compat.unobserved(
                training.by_hand.after_grad, outputs, _tensors(args[1] if args[1:] else kwargs.get("inputs")), gradients
            )
        return gradients

    def _around_scale(self, original: Function, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        scaled = original(scaler, *args, **kwargs)
        self._threads.claim().gate.note_loss_scale(compat.unobserved(module_compat.scale_of, scaler))
        return scaled

    def _around_scaler_step(self, original: Function, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        if scaler.is_enabled():
            if not cuda.is_capturing():
                return self._threads.claim().steps.around_scaler_step(original, scaler, *args, **kwargs)
            self._graphs.note_captured_step(args[0] if args else kwargs["optimizer"], scaled=True)
        return original(scaler, *args, **kwargs)

    def _is_captured_backward(self) -> bool:
        """Return whether the backward pass that begins now only goes into a graph, and if so note that."""
        if is_captured := cuda.is_capturing():
            self._graphs.note_captured_backward()
        return is_captured

    @dynamo_skip
    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        with self._warn_once:
            if not cuda.is_capturing():
                (training := self._threads.claim()).by_hand.forget()
                return training.steps.before_step(optimizer, args, kwargs)
            self._graphs.note_captured_step(optimizer, scaled=False)
        return None

    @dynamo_skip
    def _after_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with self._warn_once:
            if not cuda.is_capturing():
                self._threads.current().steps.after_step(optimizer)


def _tensors(given: object) -> list[Tensor]:
    return [item for item in (given if isinstance(given, (list, tuple)) else [given]) if isinstance(item, Tensor)]
