"""A `Run` for a framework that owns the loop."""

import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

from relight.integrations.ipython.notebook import Notebook
from relight.record.policy import DivergencePolicy, Policy, check_divergence_policy, check_policy
from relight.runtime.process import ProtectedProcess
from relight.runtime.run import Run
from relight.util.console import say

_released: weakref.WeakSet[ProtectedProcess] = weakref.WeakSet()  # scripts whose first training is over


class FrameworkRun(Run):
    """A `Run` that jumps to the epoch of a resume. A framework does not loop over the earlier ones as a script does."""

    _is_open = True  # until the framework's training ends

    @property
    def resuming(self) -> bool:
        return self._position.resuming

    def pass_over(self, loader: Iterable[Any]) -> Iterator[Any]:
        """Yield one epoch's batches, from the saved position if this is a resume."""
        self._position.skip_to_target()
        yield from self.batches(loader)

    def allow_snapshots(self, allowed: bool) -> None:
        """Switch snapshots on or off. They must be off while the framework holds batches that it has not trained on."""
        self._position.note_untrained_batches(not allowed)

    def release(self) -> None:
        """The framework's training has ended."""
        self._is_open = False

    def _is_training(self) -> bool:
        return self._is_open and not self.resuming


class CallbackOptions:
    """Holds a `RelightCallback`'s arguments, and makes a `Run` with them for each training."""

    is_automatic = False

    def __init__(
        self, folder: str | os.PathLike[str] | None, on_bad_batch: Policy | None, on_divergence: DivergencePolicy | None
    ) -> None:
        check_policy(on_bad_batch)
        check_divergence_policy(on_divergence)
        self._folder, self._on_bad_batch, self._on_divergence = folder, on_bad_batch, on_divergence

    def start(
        self, objects: dict[str, Any], owners: dict[str, Any], on_sigterm: Callable[[], NoReturn] | None = None
    ) -> FrameworkRun | None:
        """Return a `Run` for the objects, or None after a script's first training: a run folder has one position."""
        process = ProtectedProcess.active
        if process and process.training and not isinstance(process.mode, Notebook):
            if process.training.checkpointer.declared:
                say("relight: only a script's first training resumes. This one is protected, but would start over.")
                process.training.checkpointer.release_run()
                _released.add(process)
            if process in _released:
                return None
        return FrameworkRun(
            dir=self._folder, on_bad_batch=self._on_bad_batch, on_divergence=self._on_divergence, **objects
        )
