"""The training loop as a state machine. This is where steps are counted."""

import enum
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from relight.loop.data.batches import Batch, BatchTracker
from relight.loop.engine_optimizer import EngineOptimizer
from relight.loop.listener import BackwardPass, GraphContent, LoopListener, Update, Verdict
from relight.loop.models import ModelRegistry
from relight.loop.steps import StepCounter
from relight.torch_utils import compat
from relight.torch_utils.callsite import current_site
from relight.torch_utils.loader_compat import LoaderIterator
from relight.torch_utils.modules import parameters_of
from relight.torch_utils.warn_once import WarnOnce
from relight.util.own_faults import is_for_script

_MAX_PASSES = 4096
_EVENTS = [method for name, method in vars(LoopListener).items() if name.startswith("on_")]


class StepPhase(enum.Enum):
    """Where in a step the script is. No hook sees a forward pass, so that has no phase: see `forward_begun`."""

    IDLE = enum.auto()  # no gradients await an update
    GRADS_PENDING = enum.auto()  # from a backward pass until the gate's check
    UPDATING = enum.auto()  # from the gate's verdict until `optimizer.step()` returns


class LoopTracker:
    """Owns the phase and the step count, and tells its listeners of each transition.

    `runtime/torch_hooks.py` calls the transitions. The only decision, whether an update may be applied, is the gate's.
    """

    def __init__(self, models: ModelRegistry, record_step: Callable[[int], None]) -> None:
        self.models = models
        self.batches = BatchTracker()
        self.phase = StepPhase.IDLE
        self.thread = threading.get_ident()  # the one whose loop this is
        self._steps = StepCounter(record_step)
        self._listeners: dict[object, list[tuple[Callable[..., None], WarnOnce]]] = {event: [] for event in _EVENTS}
        self._check: Callable[[Update], Verdict] = lambda _: Verdict(skip=False, loss=math.nan)
        self.has_open_verdict = False
        self.settle: Callable[[], None] = lambda: None  # waits for an open verdict, and raises if that stops the run
        self.notice_update: Callable[[], None] = lambda: None
        self._has_uncounted_update: Callable[[], bool] = lambda: False
        self._passes: list[BackwardPass] = []
        self.had_accumulating_pass = False  # whether the last pass before the latest update has added to `.grad`
        self._loss = math.nan
        self._first_forward_node = 0
        self._at_boundary = False
        self._backward_without_optimizer = False
        self._telling = 0  # calls of listeners that are under way
        self._gradient_after_backward: tuple[int, int] | None = None
        self._warn_once = WarnOnce("The search for an optimizer's model")

    def set_gate(self, check: Callable[[Update], Verdict], settle: Callable[[], None]) -> None:
        """Have `check` decide on each update. It raises to stop the run."""
        self._check, self.settle = check, settle

    def set_unannounced_updates(self, notice: Callable[[], None], has_come: Callable[[], bool]) -> None:
        """Have `notice` look for an update by hand wherever one may have come. `has_come` only tells, and may sync."""
        self.notice_update, self._has_uncounted_update = notice, has_come

    def add_listeners(self, *listeners: LoopListener) -> None:
        """Have each listener told of the events that it overrides. Calling the others too would slow every step."""
        for listener, event in itertools.product(listeners, _EVENTS):
            if (method := getattr(listener, event.__name__)) != MethodType(event, listener):
                self._listeners[event].append((method, WarnOnce(f"{type(listener).__name__}.{event.__name__}")))

    @property
    def step(self) -> int:
        """The number of steps passed, skipped ones included."""
        return self._steps.count

    def steps_by_now(self) -> int:
        """Return the number of steps, with an update by hand that has yet to be counted. For an incident."""
        return self.step + self._has_uncounted_update()

    @property
    def pending_passes(self) -> int:
        """The number of backward passes whose gradients await an update."""
        return len(self._passes)

    def set_step(self, step: int) -> None:
        """Count on from `step`, as after a resume. Nothing else moves the count from outside."""
        self._steps.set(step)

    @property
    def main_optimizer(self) -> Optimizer | None:
        return self._steps.main_optimizer

    @property
    def optimizers(self) -> list[Optimizer]:
        """The optimizers of this loop's thread."""
        return [optimizer for optimizer, use in self.models.uses.items() if use.thread == self.thread]

    @property
    def parameters(self) -> list[Tensor]:
        """The parameters of those optimizers. One that two of them share is listed twice."""
        return [parameter for optimizer in self.optimizers for parameter in parameters_of(optimizer)]

    @property
    def is_at_rest(self) -> bool:
        """Whether no gradients are pending and no listener is at work, so that another thread could take over."""
        return self.phase is StepPhase.IDLE and not self._telling

    @property
    def batch_driven(self) -> bool:
        """Whether a new batch came before the latest step. If not, only steps show where the loop is."""
        return self._steps.batch_driven

    @property
    def may_have_trained(self) -> bool:
        """Whether the weights may have changed. A script without an optimizer may update them by hand."""
        return self.step > 0 or self._backward_without_optimizer

    @property
    def forward_begun(self) -> bool:
        """Whether autograd has recorded an op since the last batch or update, as the numbers of its nodes show."""
        return compat.next_node_number() > self._first_forward_node

    # Transitions, in the order of a step

    def register_optimizer(self, optimizer: Optimizer) -> None:
        self._steps.note_optimizer(optimizer)
        self.discard_gradients()  # Any so far were those of a trial that the script has given up.
        self._expect_forward()
        with self._warn_once:
            self.models.add_optimizer(optimizer, self.thread)
        self._tell(LoopListener.on_optimizer, optimizer)

    def begin_batch(self, *, may_save: bool = False) -> bool:
        """Note that the script asks for a batch, and return whether it does so with no gradients pending."""
        return compat.unobserved(self._begin_batch, may_save)

    @contextmanager
    def batch_boundary(self) -> Iterator[bool]:
        """Do `begin_batch` for a `Run`, and keep a DataLoader that is read meanwhile from doing it again."""
        idle = self.begin_batch()
        self._at_boundary = True
        try:
            yield idle
        finally:
            self._at_boundary = False

    def fetch_batch(self, fetch: Callable[[LoaderIterator], Any], iterator: LoaderIterator) -> Any:
        """Return `fetch(iterator)`, the next batch of a DataLoader."""
        if self.batches.fetching or threading.get_ident() != self.thread:
            return fetch(iterator)
        if not self._at_boundary:
            self.begin_batch(may_save=not self.step or self.batches.has_trained_on(iterator))
        before = self.batches.latest
        try:
            data = self.batches.fetch(fetch, iterator)
        except StopIteration:  # A prefetcher now hands over its last batch.
            self._announce_batch(before)
            compat.unobserved(self._tell, LoopListener.on_pass_end)
            raise
        self._announce_batch(before)
        return data

    def next_in_group(self) -> None:
        """Move on to the next of the batches that a prefetcher has taken for one update."""
        before = self.batches.latest
        self.batches.move_within_group()
        self._announce_batch(before)

    def begin_backward(self, outputs: Sequence[Tensor], *, by_hand: bool) -> None:
        """Note a backward pass and its losses, and enter GRADS_PENDING."""
        self.notice_update()
        self._tell(LoopListener.on_any_backward)
        if not self.models.any_optimizer():
            self._backward_without_optimizer = True
            return
        self.leave_update()
        self._notice_zeroed_gradients()
        if self._passes and self._gradient_after_backward != self._first_gradient():
            for backward in self._passes:
                backward.rewritten = True
        self._tell(LoopListener.on_backward, outputs)
        self._add_pass([] if by_hand else [_value_of(loss) for loss in outputs if _is_loss(loss)], by_hand=by_hand)
        self.batches.note_training()

    def end_backward(self) -> None:
        self._gradient_after_backward = self._first_gradient()

    @contextmanager
    def as_one_backward(self, *, keep_earlier: bool) -> Iterator[list[Tensor]]:
        """Count the block's backward passes as one, whose losses it puts into the list, or as none if it raises."""
        earlier = [backward for backward in self._passes if keep_earlier or backward.by_hand]
        losses: list[Tensor] = []
        self._set_passes([])
        try:
            yield losses
        finally:
            self._set_passes(earlier)
        self._add_pass(losses, by_hand=False)

    def announce_update(self) -> None:
        """Tell the listeners that the weights may change. L-BFGS moves them before there is anything to check."""
        self._tell(LoopListener.on_before_update, self.step)

    def begin_update(self, optimizer: Optimizer, *, scaled: bool, graph: GraphContent | None = None) -> None:
        """Ask the gate, and enter UPDATING unless it raises. A skipped update goes on too, with no gradients."""
        with self._warn_once:
            self.models.search_once_more()
        self.announce_update()
        verdict = self.check_gradients(optimizer, scaled=scaled, graph=graph)
        self._tell(LoopListener.on_verdict, verdict)
        self.phase = StepPhase.UPDATING

    def check_gradients(self, optimizer: Optimizer, *, scaled: bool, graph: GraphContent | None = None) -> Verdict:
        """Hand the pending passes to the gate, and go back to IDLE. An update that a GradScaler drops ends here."""
        begins_round = self._steps.begins_round(optimizer)
        update = Update(optimizer, self._passes, begins_round, scaled, compat.in_backward(), graph)
        self.had_accumulating_pass = bool(self._passes) and not self._passes[-1].by_hand
        self._set_passes([])
        try:
            verdict = self._check(update)
        except Exception as error:
            if is_for_script(error):
                self._tell(LoopListener.on_stop)
            raise
        finally:
            self._expect_forward()
        self._loss, self.has_open_verdict = verdict.loss, verdict.is_open
        return verdict

    def end_update(self, optimizer: Optimizer) -> None:
        """Count the step if this optimizer is the one that counts, and go back to IDLE."""
        self.leave_update()
        self.batches.note_update()
        if not (use := self.models.uses[optimizer]).stepped:
            site = current_site()
            use.stepped, use.first_step = True, (site.file, site.line)
        counted = self._steps.note_step(optimizer)
        self._tell(LoopListener.on_update, optimizer)
        if counted:
            self._tell(LoopListener.on_step, self.step, self._loss)

    # Transitions out of the usual order

    @compat.dynamo_skip  # A compiled closure calls it.
    def leave_update(self) -> None:
        """Leave UPDATING with no step: a closure is called again, or an exception has cut the update short."""
        if self.phase is StepPhase.UPDATING:
            self.phase = StepPhase.IDLE

    def note_late_verdict(self, verdict: Verdict) -> None:
        self.has_open_verdict = False
        self._tell(LoopListener.on_late_verdict, verdict)

    def discard_gradients(self, *, also_by_hand: bool = False) -> None:
        """Forget gradients that no update will use. The script may still hold those of `autograd.grad`."""
        if self.phase is StepPhase.GRADS_PENDING:
            self._set_passes([backward for backward in self._passes if backward.by_hand and not also_by_hand])

    def end_cell(self, *, keep_batch: bool) -> None:
        """Let go of the script's data, but for a batch that awaits training if `keep_batch`."""
        self.leave_update()
        self.notice_update()
        self._notice_zeroed_gradients()
        self.batches.forget(keep_untrained=keep_batch)
        self._tell(LoopListener.on_cell_end)

    def resume(self, step: int) -> None:
        self.set_step(step)
        self._tell(LoopListener.on_resume, step)

    def _begin_batch(self, may_save: bool) -> bool:
        self.leave_update()
        self.notice_update()
        self._steps.note_batch()
        self._notice_zeroed_gradients()
        if idle := self.phase is StepPhase.IDLE:
            self._tell(LoopListener.on_batch_boundary, self.step, may_save=may_save)
        self._expect_forward()
        return idle

    def _add_pass(self, losses: Sequence[Tensor | float], *, by_hand: bool) -> None:
        self._passes.append(BackwardPass(losses, current_site(), self.batches.candidates(), by_hand))
        del self._passes[:-_MAX_PASSES]
        self.phase = StepPhase.GRADS_PENDING

    def _set_passes(self, passes: list[BackwardPass]) -> None:
        self._passes, self.phase = passes, StepPhase.GRADS_PENDING if passes else StepPhase.IDLE

    def _expect_forward(self) -> None:
        self._first_forward_node = compat.next_node_number()

    def _notice_zeroed_gradients(self) -> None:
        # DeepSpeed accumulates out of sight, and so does FSDP2 while its gradient sync is off.
        if self._passes and (parameters := self.parameters):
            if any(isinstance(optimizer, EngineOptimizer) for optimizer in self.optimizers):
                return
            with compat.no_torch_function():
                if all(parameter.grad is None and not hasattr(parameter, "device_mesh") for parameter in parameters):
                    self.discard_gradients()

    def _first_gradient(self) -> tuple[int, int] | None:
        """Return numbers that change when the script replaces the gradients or writes to them."""
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    if (gradient := parameter.grad) is not None:
                        return id(gradient), compat.version(gradient)
        return None

    def _tell(self, event: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Call the event's listeners. A fault in one of them keeps neither the others nor the script from going on."""
        self._telling += 1
        try:
            for method, warn_once in self._listeners[event]:
                try:
                    method(*args, **kwargs)
                except Exception as error:
                    if not warn_once.swallows(error):
                        raise
        finally:
            self._telling -= 1

    def _announce_batch(self, before: Batch | None) -> None:
        if (batch := self.batches.latest) is not None and batch is not before:
            compat.unobserved(self._tell, LoopListener.on_batch, self.step, batch)


def _is_loss(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.numel() == 1 and tensor.is_floating_point() and not tensor.is_meta


def _value_of(loss: Tensor) -> Tensor | float:
    """Copy a loss, since the script may change it in place, and the next replay of a CUDA graph overwrites it."""
    return loss.item() if loss.is_cpu else loss.detach().reshape(()).clone()
