"""What a Lightning `Trainer` holds beside the model, the optimizers and the schedulers."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from relight.state.serialize.objects import state_of
from relight.torch_utils.compat import address_of
from relight.torch_utils.tree import map_leaves

_SAVED_ELSEWHERE = ("optimizer_states", "lr_schedulers", "loops")
_MADE_BY_THE_SCRIPT = ("hyper_parameters", "hparams_type", "datamodule_hyper_parameters", "datamodule_hparams_type")
_LEFT_OUT = _SAVED_ELSEWHERE + _MADE_BY_THE_SCRIPT


class FitProgress:
    """Saves and loads the progress of `fit`.

    The state is Lightning's own checkpoint, so that every checkpoint hook takes part, plus the epoch's logged sums and
    metrics, which that checkpoint leaves out.
    """

    _relight_type_tag = "Progress"  # part of the checkpoint format

    def __init__(self, trainer: Any, *, with_scripts_hooks: bool) -> None:
        self._trainer, self._with_scripts_hooks = trainer, with_scripts_hooks
        self._logged: dict[str, dict[str, Tensor]] = {}  # awaiting the first `self.log` of their names

    def state_dict(self) -> dict[str, Any]:
        trainer, loop = self._trainer, self._trainer.fit_loop
        checkpoint = self._dump()
        own = trainer.lightning_module.state_dict()
        weights = checkpoint.get("state_dict", {})
        # The model is saved by itself. Only what a hook has added or replaced is kept here.
        checkpoint["state_dict"] = {key: value for key, value in weights.items() if not _is_same(value, own.get(key))}
        return {
            "checkpoint": {key: value for key, value in checkpoint.items() if key not in _LEFT_OUT},
            "loop": {key: value for key, value in loop.state_dict().items() if key != "state_dict"},
            "fetched": loop._data_fetcher.fetched if loop._data_fetcher else 0,
            "callback_metrics": dict(trainer._logger_connector._callback_metrics),
            "logged": self._logged | {key: _sums(result) for key, result in self._results().items()},
            "metrics": {name: [metric.metric_state, metric._update_count] for name, metric in self._metrics()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer, loop, module = self._trainer, self._trainer.fit_loop, self._trainer.lightning_module
        connector = trainer._checkpoint_connector
        checkpoint = self._dump() | state["checkpoint"]
        checkpoint["state_dict"] = module.state_dict() | state["checkpoint"]["state_dict"]
        # Or one whose folder is named for the time would forget its best.
        for callback in trainer.checkpoint_callbacks:
            if "dirpath" in (saved := checkpoint.get("callbacks", {}).get(callback.state_key, {})):
                saved["dirpath"] = callback.dirpath
        connector._loaded_checkpoint = checkpoint
        try:
            with self._hooks_chosen():
                module.on_load_checkpoint(checkpoint)
                connector.restore_datamodule()
                connector.restore_callbacks()
            connector.restore_precision_plugin_state()
        finally:
            connector._loaded_checkpoint = {}
        loop.load_state_dict(state["loop"])
        # Clear the loops' restart flags: with them Lightning would guess at the position, which is already exact.
        loop.epoch_loop.val_loop.on_iteration_done()
        loop.epoch_loop.on_iteration_done()
        loop.on_iteration_done()
        loop._data_fetcher.fetched = state["fetched"]
        trainer._logger_connector._callback_metrics.update(_to_device(module.device, state["callback_metrics"]))
        self._logged = _to_device(module.device, state["logged"])
        for name, metric in self._metrics():
            if name in state["metrics"]:
                values, metric._update_count = state["metrics"][name]
                vars(metric).update(_to_device(metric.device, values))

    def merge_logged(self) -> None:
        """Add the values logged before a resume to the epoch's sums, which a scheduler or a callback may act on."""
        for key, result in self._results().items() if self._logged else ():
            for name, earlier in self._logged.pop(key, {}).items():
                is_extreme = result.meta.is_max_reduction or result.meta.is_min_reduction
                merge = result.meta.reduce_fx if is_extreme else torch.add
                setattr(result, name, merge(earlier, getattr(result, name)))
        if self._trainer.is_last_batch:
            self._logged = {}

    def _dump(self) -> dict[str, Any]:
        trainer = self._trainer
        # A strategy may gather sharded state, and would then wait for ranks that have failed.
        local = {"lightning_module_state_dict": trainer.lightning_module.state_dict, "optimizer_state": state_of}
        with self._hooks_chosen(), ExitStack() as undo:
            for name in local.keys() - vars(trainer.strategy).keys():
                vars(trainer.strategy)[name] = local[name]
                undo.callback(vars(trainer.strategy).pop, name)
            checkpoint: dict[str, Any] = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        return checkpoint

    @contextmanager
    def _hooks_chosen(self) -> Iterator[None]:
        """Leave out the script's own checkpoint hooks, which may write files, unless it has added the callback."""
        owners = [] if self._with_scripts_hooks else [self._trainer.lightning_module, *self._trainer.callbacks]
        with ExitStack() as undo:
            for owner, name in itertools.product(owners, ("on_save_checkpoint", "on_load_checkpoint")):
                is_lightnings = getattr(owner, name).__module__.startswith(("lightning.", "pytorch_lightning."))
                if not is_lightnings and name not in vars(owner):
                    vars(owner)[name] = lambda *_: None
                    undo.callback(vars(owner).pop, name)
            yield

    def _results(self) -> dict[str, Any]:
        """Return the logged tensors that are being reduced over this epoch."""
        logged = self._trainer.fit_loop.epoch_loop._results.items()
        return {key: value for key, value in logged if value.is_tensor and value.meta.on_epoch and not value.has_reset}

    def _metrics(self) -> list[tuple[str, Any]]:
        """Return the module's torchmetrics by name. Their sums are not in the state dict."""
        modules = self._trainer.lightning_module.named_modules()
        return [(name, module) for name, module in modules if hasattr(type(module), "metric_state")]


def _sums(result: Any) -> dict[str, Tensor]:
    return {name: getattr(result, name) for name in ("value", "cumulated_batch_size") if hasattr(result, name)}


def _is_same(first: object, second: object) -> bool:
    return isinstance(first, Tensor) and isinstance(second, Tensor) and address_of(first) == address_of(second)


def _to_device(device: torch.device, value: Any) -> Any:
    return map_leaves(lambda leaf: leaf.to(device) if isinstance(leaf, Tensor) else leaf, value)
