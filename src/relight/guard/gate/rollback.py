"""Undoing what a bad step did before the gate could see it."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from relight.guard.gate.optimizer_backup import OptimizerBackup
from relight.loop.hand_update import HandUpdate
from relight.loop.listener import LoopListener
from relight.loop.tracker import LoopTracker, StepPhase
from relight.torch_utils import compat, deepspeed_compat, module_compat
from relight.torch_utils.finite import finiteness
from relight.torch_utils.modules import modules_in, parameters_in, parameters_of
from relight.torch_utils.warn_once import WarnOnce
from relight.util.weak import WeakMap

# Batch norm's statistics change unannounced, so small buffers are always copied. A large one is mostly a constant
# mask or table, and is copied once it has been seen to change.
_SMALL_BYTES = 1 << 20


class _Buffers:
    """The buffers of one model, and a copy of them."""

    def __init__(self, model: nn.Module) -> None:
        self._slots = [slot for module in modules_in(model) for slot in module_compat.buffer_slots(module)]
        self._first_parameter = next(iter(parameters_in(model)), None)
        self._version_at_copy = 0
        self._versions: list[tuple[int, int]] | None = None
        self.have_changed = any(vars(module).get("track_running_stats") for module in modules_in(model))
        self._seen: list[tuple[int, type]] = []
        self._large_versions: dict[int, int] = {}
        self._changing: set[int] = set()
        self._copies: dict[int, Tensor] = {}
        self._groups: list[tuple[list[Tensor], list[Tensor]]] = []

    def save(self) -> None:
        buffers = self._buffers()
        newly_changing = {
            position
            for position, version in self._large_versions.items()
            if (buffer := buffers[position]) is not None and compat.version(buffer) != version
        }
        self._changing |= newly_changing
        seen = [(id(buffer), type(buffer)) for buffer in buffers]  # A lazy buffer changes only its type.
        try:
            if newly_changing or seen != self._seen:
                self._allocate(buffers)
            for copies, originals in self._groups:
                compat.copy_all(copies, originals)
        except RuntimeError:  # A buffer was resized in place.
            self._allocate(buffers)
        self._seen, self._version_at_copy = seen, self._weights_version()

    def restore(self, *, weights_moved: bool, only_non_finite: bool) -> None:
        # Other weights than at the copy mean that the script has loaded or trained since, and so has newer buffers.
        outdated = self._weights_version() != self._version_at_copy and not weights_moved
        buffers = self._buffers()
        for position, copy in self._copies.items():
            buffer, is_saved = buffers[position], self._slots[position][2]
            if buffer is None or buffer.shape != copy.shape:
                continue
            # A buffer that is not persistent is mostly a cache, which has to match its module's other attributes.
            if (is_saved and not outdated and not only_non_finite) or (not finiteness(buffer) and finiteness(copy)):
                buffer.data.copy_(copy)  # Through `.data`, so that a graph that is still needed stays valid.

    @property
    def has_large_copies(self) -> bool:
        return bool(self._changing)

    def note_changes(self) -> bool:
        """Return whether any buffer has been seen to change since the first call."""
        if not self.have_changed:
            versions = [(id(buffer), compat.version(buffer)) for buffer in self._buffers() if buffer is not None]
            self.have_changed, self._versions = self._versions not in (None, versions), versions
        return self.have_changed

    def covered(self) -> list[Tensor]:
        buffers = self._buffers()
        return [buffer for position in self._copies if (buffer := buffers[position]) is not None]

    def _buffers(self) -> list[Tensor | None]:
        return [owner[name] if name in owner else None for owner, name, _ in self._slots]  # noqa: SIM401 (TorchScript)

    def _weights_version(self) -> int:
        return 0 if self._first_parameter is None else compat.version(self._first_parameter)

    def _allocate(self, buffers: list[Tensor | None]) -> None:
        self._copies, self._large_versions = {}, {}
        groups: dict[object, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for position, buffer in enumerate(buffers):
            if type(buffer) is not Tensor or buffer.layout != torch.strided or buffer.is_meta:
                continue
            if buffer.nbytes > _SMALL_BYTES and position not in self._changing:
                self._large_versions[position] = compat.version(buffer)
                continue
            copies, originals = groups[buffer.device, buffer.dtype]
            copies.append(self._copies.setdefault(position, buffer.clone()))
            originals.append(buffer)
        self._groups = list(groups.values())


class BufferBackup:
    """The models' buffers as they were before the step. A forward pass changes them before the gate's check."""

    def __init__(self) -> None:
        self._models: WeakMap[nn.Module, _Buffers] = WeakMap()

    def save(self, models: list[nn.Module], *, only_new: bool = False) -> None:
        for model in models:
            new = model not in self._models
            if new:
                self._models[model] = _Buffers(model)
            if new or not only_new:
                with torch.no_grad():
                    self._models[model].save()

    @torch.no_grad()
    def restore(self, *, weights_moved: bool = False, only_non_finite: bool = False) -> None:
        """Put the copies back. `weights_moved` says that the bad step itself has changed the weights."""
        for _, buffers in self._models.items():
            buffers.restore(weights_moved=weights_moved, only_non_finite=only_non_finite)

    def __iter__(self) -> Iterator[_Buffers]:
        return (buffers for _, buffers in self._models.items())

    def forget(self, model: nn.Module) -> None:
        self._models.discard(model)

    def covered(self) -> list[Tensor]:
        """Return the buffers that `restore` may write to."""
        return [buffer for _, buffers in self._models.items() for buffer in buffers.covered()]


class Rollback(LoopListener):
    """Keeps what is needed to undo the present step: the buffers, the state of L-BFGS, and cleared gradients."""

    def __init__(self, loop: LoopTracker) -> None:
        self._loop = loop
        self._buffers = BufferBackup()
        self._older = BufferBackup()  # from before a step whose verdict is open, once the next has begun
        self._late: BufferBackup | None = None  # whichever of the two is that step's
        self._dropped: BufferBackup | None = None  # the same, once the verdict has turned out bad
        self._optimizer: OptimizerBackup | None = None
        self._earlier: list[OptimizerBackup] = []  # of updates in this round that a later verdict may take back
        self._cleared: list[tuple[Tensor, Tensor]] = []
        self._steps_share_batches = False
        self._warn_once = WarnOnce("Keeping a copy of the models' buffers")

    @property
    def weights_moved(self) -> bool:
        """Whether L-BFGS has changed the weights in a step that is yet to be checked."""
        return self._optimizer is not None

    @property
    def can_keep_two_steps(self) -> bool:
        return not any(buffers.has_large_copies for buffers in self._buffers)

    @property
    def buffers_change(self) -> bool:
        return any([buffers.note_changes() for buffers in self._buffers])  # noqa: C419 (Each has to look.)

    def keep_for_late_verdict(self) -> None:
        """Keep the buffers from before this step until `end_late_verdict`, though the next begins."""
        self._late = self._buffers

    def end_late_verdict(self, *, is_needed: bool) -> None:
        self._dropped, self._late = self._late if is_needed else None, None

    def restore_late(self) -> None:
        if self._dropped:
            self._dropped.restore(weights_moved=True)
            self._buffers, self._older = self._dropped, BufferBackup()

    def on_optimizer(self, optimizer: Optimizer) -> None:
        self._save_buffers(only_new=True)

    def on_batch_boundary(self, step: int, *, may_save: bool) -> None:
        self._earlier = []
        if torch.is_grad_enabled():
            self._save_buffers()

    def on_update(self, optimizer: Optimizer) -> None:
        self._optimizer = None
        if isinstance(optimizer, HandUpdate):  # The next forward pass may have run since.
            return
        if self._cleared:
            self._give_zeros_back(optimizer)
        # With a loader the copy is made at the next batch, and so keeps what the script does to buffers in between.
        self._steps_share_batches |= not self._loop.batch_driven
        if (self._steps_share_batches or self._loop.step == 1) and not self._earlier:
            self._save_buffers()

    def before_update_by_hand(self, update: HandUpdate, *, is_good: bool) -> None:
        """Do what `on_update` does for an optimizer. The script reads the gradients now, so they must not be None."""
        self._give_zeros_back(update)
        if is_good and not self._loop.batch_driven:
            self._save_buffers()

    def on_cell_end(self) -> None:
        if self._loop.phase is StepPhase.IDLE:
            self._save_buffers()

    def back_up(self, optimizer: Optimizer) -> None:
        """Copy the weights and state of an optimizer that changes them before the gate's check."""
        self._optimizer = OptimizerBackup([optimizer])

    def take_backup(self, backup: OptimizerBackup) -> None:
        """Have `restore` put back the state from before an update that has been applied."""
        self._optimizer = backup

    def back_up_for_round(self, optimizer: Optimizer) -> None:
        self._earlier.append(OptimizerBackup([optimizer]))

    def clear_gradients(self, parameters: list[Tensor]) -> None:
        """Take the gradients away, so that the optimizer leaves these parameters and their state alone."""
        parameters = [each for each in parameters if not deepspeed_compat.is_under_zero(each)]  # see `EngineUpdate`
        self._cleared += [(parameter, parameter.grad) for parameter in parameters if parameter.grad is not None]
        for parameter in parameters:
            parameter.grad = None

    def end_round(self) -> None:
        self._cleared, self._earlier = [], []

    def restore(self, *, only_non_finite: bool = False) -> None:
        """Put back the buffers, or only those that have turned NaN, and whatever L-BFGS has moved."""
        for model in self._loop.models.trained_by_others(self._loop.thread):
            self._buffers.forget(model)
        backups = self._backups(of_round=not only_non_finite)
        self._buffers.restore(weights_moved=bool(backups), only_non_finite=only_non_finite)
        for backup in backups:
            backup.restore()
        self._optimizer, self._earlier = None, []

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Undo the step for the block, and then leave everything as the step had."""
        buffers = [(buffer, buffer.detach().clone()) for buffer in self._buffers.covered()]
        moved = OptimizerBackup(
            [optimizer for backup in self._backups(of_round=True) for optimizer in backup.optimizers]
        )
        try:
            self.restore()
            yield
        finally:
            moved.restore()
            for buffer, values in buffers:
                buffer.data.copy_(values)

    def _backups(self, *, of_round: bool) -> list[OptimizerBackup]:
        """Return the backups to put back, newest first."""
        return list(filter(None, [self._optimizer, *(reversed(self._earlier) if of_round else ())]))

    def _save_buffers(self, *, only_new: bool = False) -> None:
        with self._warn_once:
            if models := self._loop.models.with_buffers():
                if self._late is self._buffers and not only_new:
                    self._buffers, self._older = self._older, self._buffers
                others = set(map(id, self._loop.models.trained_by_others(self._loop.thread)))
                self._buffers.save([model for model in models if id(model) not in others], only_new=only_new)

    def _give_zeros_back(self, optimizer: Optimizer) -> None:
        """Give a skipped step gradients of zero: a script may log them after the step, and would trip over None."""
        own = set(map(id, parameters_of(optimizer)))
        for parameter, gradient in self._cleared:
            if id(parameter) in own:
                parameter.grad = gradient.detach().zero_()
        self._cleared = [pair for pair in self._cleared if id(pair[0]) not in own]
