"""Restart and exact resume for Lightning's `Trainer`, from the package `lightning` or `pytorch_lightning`.

It uses private parts of the fit loop, as they are in Lightning 2.6.
"""

import importlib.util
import inspect
import os
import re
import signal
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, pairwise
from typing import Any, NoReturn

import torch

from relight.integrations.automatic_run import AutomaticOptions, add_for_now, note_unsupported
from relight.integrations.framework_run import CallbackOptions, FrameworkRun
from relight.integrations.lightning_state import FitProgress
from relight.record.policy import DivergencePolicy, Policy
from relight.runtime.signals import is_own_handler, restore_sigterm
from relight.torch_utils.patching import wrap
from relight.util.patches import Patch

__all__ = ["RelightCallback"]

_OLDEST = (2, 6)
_STRATEGIES = ("SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy")  # The last is its FSDP2.
_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def _callback_base() -> Any:
    """Return a class that derives from `Callback` in each package in use. A Trainer accepts only its own package's."""
    installed = _PACKAGES[0] if importlib.util.find_spec("lightning") else _PACKAGES[1]
    in_use = [name for name in _PACKAGES if name in sys.modules] or [installed]
    return type("Callback", tuple(importlib.import_module(name).Callback for name in in_use), {})


class RelightCallback(_callback_base()):  # type: ignore[misc]
    """Makes `fit` resumable: `Trainer(callbacks=[RelightCallback()])`. The arguments are those of `relight.protect`."""

    def __init__(
        self,
        *,
        dir: str | os.PathLike[str] | None = None,
        on_bad_batch: Policy | None = None,
        on_divergence: DivergencePolicy | None = None,
    ) -> None:
        self._options: CallbackOptions | AutomaticOptions = CallbackOptions(dir, on_bad_batch, on_divergence)
        self._fit: _Fit | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_fit": None}  # A module is pickled with its trainer, and that with its callbacks.

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Install the hooks this early, since `estimated_stepping_batches` opens the loader before training starts."""
        if stage == "fit":
            self._detach()
            why_not = _why_unsupported(trainer, pl_module) if self._options.is_automatic else None
            if why_not:
                note_unsupported(why_not)
            else:
                self._fit = _Fit(trainer, self._options)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.start()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if self._fit:
            self._fit.progress.merge_logged()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._detach()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._detach()

    def _detach(self) -> None:
        if self._fit:
            self._fit.hooks.close()
            self._fit = None


def add_automatically(trainer: Any, undo: ExitStack) -> None:
    """Add the callback for one call of `fit`."""
    add_for_now(RelightCallback(), lambda: trainer.callbacks, undo)


def _why_unsupported(trainer: Any, module: Any) -> str | None:
    """Return why the callback is not known to leave this training as it is, or None if it is."""
    version = sys.modules[_package_of(trainer).partition(".")[0]].__version__
    strategies = {kind.__name__ for kind in type(trainer.strategy).__mro__}
    if not _OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) < (3, 0):
        return f"relight's callback does not know Lightning {version}"
    if "DeepSpeedStrategy" in strategies or strategies.isdisjoint(_STRATEGIES):
        return f"relight's callback does not know Lightning's {type(trainer.strategy).__name__}"
    return (
        "its training_step takes `dataloader_iter`"
        if "dataloader_iter" in inspect.signature(module.training_step).parameters
        else None
    )


def _package_of(trainer: Any) -> str:
    return str(type(trainer.fit_loop).__module__).partition(".loops.")[0]


class _Fit:
    """Holds the `Run` and the hooks of one call of `fit`."""

    def __init__(self, trainer: Any, options: CallbackOptions | AutomaticOptions) -> None:
        self.trainer, self._options = trainer, options
        self.progress = FitProgress(trainer, with_scripts_hooks=not options.is_automatic)
        self.run: FrameworkRun | None = None
        self.hooks = ExitStack()
        wrap(self.hooks, Patch.LIGHTNING_FETCHER, self._around_setup)

    def start(self) -> None:
        """Make the `Run`, which loads the objects if there is something to resume."""
        trainer, strategy = self.trainer, self.trainer.strategy
        objects = {"model": trainer.lightning_module, **_numbered("optimizer", trainer.optimizers)}
        objects |= _numbered("scheduler", [config.scheduler for config in trainer.lr_scheduler_configs])
        owners = {
            "module": trainer.lightning_module,
            "datamodule": trainer.datamodule,
            "callbacks": list(trainer.callbacks),
        }
        # Lightning's SIGTERM handler saves nothing. It stays where it has to call the script's, or to tell ranks.
        present, original = (
            signal.getsignal(signal.SIGTERM),
            trainer._signal_connector._original_handlers.get(signal.SIGTERM),
        )
        if self._options.is_automatic:
            is_replaced = original is signal.SIG_DFL or is_own_handler(original)
        else:
            is_replaced = strategy.launcher is None or strategy.cluster_environment.creates_processes_externally
        if is_replaced:
            restore_sigterm(original)
        self.run = self._options.start({**objects, "trainer": self.progress}, owners, self._exit_at_sigterm)
        if self.run:
            self.hooks.callback(self.run.release)
        else:
            restore_sigterm(present)

    def _exit_at_sigterm(self) -> NoReturn:
        raise importlib.import_module(f"{_package_of(self.trainer)}.utilities.exceptions").SIGTERMException

    def _around_setup(self, original: Callable[..., None], fetcher: Any, combined: Any) -> None:
        is_for_training = fetcher is self.trainer.fit_loop._data_fetcher
        original(fetcher, _LoaderProxy(self, fetcher, combined) if is_for_training else combined)


class _LoaderProxy:
    """Stands between the training loop's fetcher and its CombinedLoader, and sends the batches through the `Run`."""

    def __init__(self, fit: _Fit, fetcher: Any, combined: Any) -> None:
        self._fit, self._fetcher, self._combined = fit, fetcher, combined
        self._batches: Generator[Any, None, None] | None = None
        fetcher.prefetch_batches = 0  # A resume would lose a prefetched batch. `_Lookahead` does that work.

    def __len__(self) -> int:
        return len(self._combined)

    def __iter__(self) -> Iterator[Any]:
        self._end_pass()
        combined = self._combined
        if combined._iterator is None:  # Its length needs an iterator, and `iter` would open the loaders.
            kind = sys.modules[type(combined).__module__]._SUPPORTED_MODES[combined._mode]["iterator"]
            combined._iterator = kind(combined.flattened, combined.limits)
        self._batches = self._pass()
        return self._batches

    def reset(self) -> None:
        self._end_pass()
        self._combined.reset()

    def _end_pass(self) -> None:
        if self._batches is not None:
            self._batches.close()

    def _pass(self) -> Generator[tuple[Any, int, int], None, None]:
        """Yield each batch of an epoch as a CombinedLoader does: with its index and its loader's."""
        combined, run = self._combined, self._fit.run
        # A single DataLoader can skip to its position. A combination has to fetch every batch again.
        is_single = isinstance(combined.iterables, torch.utils.data.DataLoader)
        loader = combined.iterables if is_single else _CombinedBatches(combined)
        has_length = self._fetcher.length is not None
        source = loader if has_length else _Lookahead(loader)
        for item in run.pass_over(source) if run else source:
            yield from self._blanks(run.batch if run else 0)
            batch, is_last = (item, False) if has_length else item
            self._fetcher.done |= is_last
            yield batch, self._fetcher.fetched, 0
        yield from self._blanks(run.batch + 1 if run and self._fetcher.fetched else 0)

    def _blanks(self, up_to: int) -> Iterator[tuple[None, int, int]]:
        """Yield None for each dropped batch. Lightning skips None, and needs the count to see an epoch's end."""
        while self._fetcher.fetched < up_to:
            yield None, self._fetcher.fetched, 0


class _CombinedBatches:
    """Yields a CombinedLoader's batches without their indices."""

    def __init__(self, combined: Any) -> None:
        self.combined = combined

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch, _, _ in self.combined)


class _Lookahead:
    """Yields each batch of a loader that has no length, with whether it is the last."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader

    def __iter__(self) -> Iterator[tuple[Any, bool]]:
        end = object()
        for batch, following in pairwise(chain(self.loader, [end])):
            yield batch, following is end


def _numbered(name: str, objects: list[Any]) -> dict[str, Any]:
    """Name the objects `name`, `name_2`, `name_3` and so on."""
    return {f"{name}_{number}" if number > 1 else name: obj for number, obj in enumerate(objects, 1)}
