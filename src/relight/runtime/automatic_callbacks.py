"""Giving Transformers' Trainer and Lightning their `RelightCallback` under `relight run`. Imports none of them."""

import importlib
from contextlib import ExitStack
from typing import Any

from relight.runtime.signals import in_main_thread
from relight.util.gaps import note_gap
from relight.util.patches import Function, Patch
from relight.util.shadowing import scripts_modules_hidden


def add_callbacks(undo: ExitStack) -> None:
    Patch.TRAINER_TRAIN.install(undo, lambda *args, **kwargs: _with_callback("transformers", *args, **kwargs))
    Patch.LIGHTNING_FIT.install(undo, lambda *args, **kwargs: _with_callback("lightning", *args, **kwargs))


def _with_callback(framework: str, original: Function, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as undo:
        try:
            with scripts_modules_hidden():  # By name, since the integrations build on this package.
                integration = importlib.import_module(f"relight.integrations.{framework}")
            if in_main_thread():
                integration.add_automatically(trainer, undo)
        except Exception as error:
            note_gap(f"The callback for {framework}", f"it could not be added ({error!r})")
        return original(trainer, *args, **kwargs)
