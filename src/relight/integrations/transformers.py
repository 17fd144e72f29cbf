"""Restart and exact resume for Transformers' `Trainer`."""

import inspect
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from accelerate import skip_first_batches
from transformers import Trainer, TrainerCallback
from transformers.trainer_callback import ExportableState

from relight.integrations.automatic_run import AutomaticOptions, add_for_now, note_unsupported
from relight.integrations.framework_run import CallbackOptions, FrameworkRun
from relight.record.policy import DivergencePolicy, Policy
from relight.torch_utils.distributed import FSDP1
from relight.torch_utils.modules import instances_of, unwrap_optimizer

__all__ = ["RelightCallback"]

# What training has changed. The rest of a TrainerState follows from the arguments, which a resume may have changed.
_STATE_PROGRESS = ("epoch", "global_step", "total_flos", "num_input_tokens_seen", "log_history")
_STATE_BEST = ("best_metric", "best_global_step", "best_model_checkpoint")
_EPOCH_ARGUMENTS = {"epoch", "train_dataloader", "steps_in_epoch", "num_update_steps_per_epoch", "epochs_trained"}
_TRAINER_SUMS = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step", "current_flos")


class RelightCallback(TrainerCallback):  # type: ignore[misc]
    """Makes `train` resumable: `Trainer(callbacks=[RelightCallback()])`. It takes `relight.protect`'s arguments."""

    def __init__(
        self,
        *,
        dir: str | os.PathLike[str] | None = None,
        on_bad_batch: Policy | None = None,
        on_divergence: DivergencePolicy | None = None,
    ) -> None:
        self._options: CallbackOptions | AutomaticOptions = CallbackOptions(dir, on_bad_batch, on_divergence)
        self._epochs: _Epochs | None = None
        self._trainer: Callable[[], Any] = _unknown

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = self._trainer() or next(
            each for each in instances_of(Trainer) if getattr(each, "state", None) is state
        )
        if not hasattr(trainer, "_run_epoch"):
            raise RuntimeError("RelightCallback needs transformers 5.3 or newer. `relight run` protects without it.")
        self._detach()
        if state.global_step >= state.max_steps:  # The Trainer has loaded a final checkpoint of its own.
            return
        progress = _TrainerProgress(trainer)
        objects = {"model": trainer.model, "optimizer": unwrap_optimizer(trainer.optimizer), "trainer": progress}
        objects |= {"scheduler": trainer.lr_scheduler, "scaler": trainer.accelerator.scaler}
        owners = {"trainer": trainer, "callbacks": list(trainer.callback_handler.callbacks)}
        if run := self._options.start({name: obj for name, obj in objects.items() if obj is not None}, owners):
            self._epochs = _Epochs(trainer, run, progress)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._epochs:
            self._epochs.step_begins()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._epochs:
            self._epochs.step_ends()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._detach()

    def _detach(self) -> None:
        if self._epochs:
            self._epochs.detach()
            self._epochs = None


def add_automatically(trainer: Any, undo: ExitStack) -> None:
    """Add the callback for one call of `train`, if that is known to leave the training as it is."""
    parameters = inspect.signature(trainer._run_epoch).parameters if hasattr(trainer, "_run_epoch") else {}
    if not parameters.keys() >= _EPOCH_ARGUMENTS:
        note_unsupported("relight's callback needs the Trainer's loop as it is from Transformers 5.3 on")
    elif trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2:
        note_unsupported(f"the Trainer's model cannot be saved: {FSDP1}")
    else:
        (callback := RelightCallback())._trainer = weakref.ref(trainer)
        add_for_now(callback, lambda: trainer.callback_handler.callbacks, undo)


def _unknown() -> None:
    return None


class _TrainerProgress:
    """Saves and loads the Trainer's counters, log and callbacks. The state's keys are part of the format."""

    _relight_type_tag = "_Progress"  # part of the checkpoint format

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.epoch = 0
        self.skipped = 0  # batches of this epoch that came before the Trainer's own checkpoint
        self.taken = 0  # batches since

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "place": [self.epoch, self.skipped, self.taken],
            "state": {name: getattr(trainer.state, name) for name in _STATE_PROGRESS + _STATE_BEST},
            "sums": {name: getattr(trainer, name) for name in _TRAINER_SUMS if hasattr(trainer, name)},
            "callbacks": {name: callback.state().get("attributes", {}) for name, callback in self._callbacks()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer = self._trainer
        self.epoch, self.skipped, self.taken = state["place"]
        vars(trainer.state).update(state["state"])
        if "_tr_loss" in state["sums"]:
            state["sums"]["_tr_loss"] = state["sums"]["_tr_loss"].to(trainer.args.device)
        vars(trainer).update(state["sums"])
        for name, callback in self._callbacks():
            vars(callback).update(state["callbacks"].get(name, {}))

    def _callbacks(self) -> list[tuple[str, Any]]:
        """Return the callbacks that have a state, each with the name of its class."""
        callbacks = self._trainer.callback_handler.callbacks
        return [(type(callback).__name__, callback) for callback in callbacks if isinstance(callback, ExportableState)]


class _Epochs:
    """Stands in for the Trainer's `_run_epoch`: a callback has no other way to its loader, or to a later epoch."""

    def __init__(self, trainer: Any, run: FrameworkRun, progress: _TrainerProgress) -> None:
        self._trainer, self._run, self._progress = trainer, run, progress
        self._run_epoch = trainer._run_epoch
        self._length = 0
        self._random_from: str | None = None  # a checkpoint of the Trainer's whose random state is still to load
        self._has_resumed = run.resuming
        trainer._run_epoch = self

    def detach(self) -> None:
        self._run.release()
        if vars(self._trainer).get("_run_epoch") is self:
            del self._trainer._run_epoch

    def __call__(self, *, epoch: int, **given: Any) -> None:
        # A Trainer that has been told to resume too may begin before the `Run`'s epoch or after it.
        try:
            for number in range(self._progress.epoch if self._run.resuming else epoch, epoch + 1):
                if not self._trainer.control.should_training_stop:
                    self._run_one(number, given)
        except BaseException:
            self.detach()
            raise

    def step_begins(self) -> None:
        if self._random_from:  # The Trainer's own resume would load its random state at this point.
            self._trainer._load_rng_state(self._random_from)
            self._random_from = None

    def step_ends(self) -> None:
        """Correct the fraction of the epoch, which the Trainer has counted from the resume, and allow snapshots."""
        progress = self._progress
        self._trainer.state.epoch = progress.epoch + (progress.skipped + progress.taken) / self._length
        self._run.allow_snapshots(True)

    def _run_one(self, epoch: int, given: dict[str, Any]) -> None:
        """Call the Trainer's own `_run_epoch`, with the `given` arguments cut down to the rest of the epoch."""
        trainer, progress, loader = self._trainer, self._progress, given["train_dataloader"]
        checkpoint = given["resume_from_checkpoint"] if epoch == given["epochs_trained"] else None
        if not self._run.resuming:
            progress.epoch, progress.skipped, progress.taken = epoch, 0, 0
        if checkpoint and not self._has_resumed and (skipped := given["steps_trained_in_current_epoch"]):
            progress.skipped, self._random_from, checkpoint = skipped, checkpoint, None
        if progress.skipped:
            loader = getattr(trainer, "get_resumed_dataloader", skip_first_batches)(loader, progress.skipped)
        self._run.allow_snapshots(self._random_from is None)
        self._length, done = given["steps_in_epoch"], progress.skipped + progress.taken
        updates_done = done // trainer.args.gradient_accumulation_steps
        rest = {
            "train_dataloader": _Loader(loader, self._run, progress),
            "steps_in_epoch": self._length - done,
            "num_update_steps_per_epoch": given["num_update_steps_per_epoch"] - updates_done,
            "resume_from_checkpoint": None if self._has_resumed else checkpoint,
        }
        self._run_epoch(epoch=epoch, **(given | rest))


class _Loader:
    """Stands in for the Trainer's loader, and sends its batches through the `Run`."""

    def __init__(self, loader: Any, run: FrameworkRun, progress: _TrainerProgress) -> None:
        self._loader, self._run, self._progress = loader, run, progress

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        for batch in self._run.pass_over(self._loader):
            self._progress.taken += 1
            self._run.allow_snapshots(False)
            yield batch
