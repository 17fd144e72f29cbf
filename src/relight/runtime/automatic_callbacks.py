"""Giving Transformers' Trainer and Lightning their `RelightCallback` under `--resume`. Imports none of them."""

import importlib
from contextlib import ExitStack
from typing import Any

from relight.util.patches import Function, Patch
from relight.util.shadowing import scripts_modules_hidden


def add_callbacks(undo: ExitStack) -> None:
    Patch.TRAINER_TRAIN.install(undo, _around_train)
    Patch.LIGHTNING_FIT.install(undo, _around_fit)


def _around_train(original: Function, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if hasattr(trainer, "_run_epoch"):  # The callback needs transformers 5.3.
        _add_to(trainer.callback_handler.callbacks, "transformers")
    return original(trainer, *args, **kwargs)


def _around_fit(original: Function, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    _add_to(trainer.callbacks, "lightning")
    return original(trainer, *args, **kwargs)


def _add_to(callbacks: list[Any], framework: str) -> None:
    with scripts_modules_hidden():  # By name, since the integrations build on this package.
        kind = importlib.import_module(f"relight.integrations.{framework}").RelightCallback
    if not any(isinstance(callback, kind) for callback in callbacks):
        callbacks.append(kind())
