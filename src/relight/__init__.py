"""relight keeps a PyTorch training run from being lost, and says exactly why it failed."""

import importlib
import os
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from relight.client import Job, submit
    from relight.memory.estimate.summary import summary
    from relight.runtime.run import Run

__all__ = ["Job", "Run", "protect", "restore", "submit", "summary"]
# The first two import torch, which the commands and the job client must not.
_LATE = {
    "Run": "relight.runtime.run",
    "summary": "relight.memory.estimate.summary",
    "Job": "relight.client",
    "submit": "relight.client",
}


def __getattr__(name: str) -> Any:
    if name not in _LATE:
        raise AttributeError(f"module 'relight' has no attribute {name!r}")
    return getattr(importlib.import_module(_LATE[name]), name)


def __dir__() -> list[str]:
    """So that completion offers the late names, and not this file's imports."""
    return [*__all__, *(name for name in globals() if name.startswith("__"))]


def protect(
    *,
    dir: str | os.PathLike[str] | None = None,
    on_bad_batch: Literal["stop", "skip", "warn"] | None = None,
    on_divergence: Literal["warn", "stop", "rollback"] | None = None,
) -> None:
    """Switch on what `relight run` does: the guard, the gate, snapshots and the rescue.

    `dir` is the run folder; by default a new one under relight-runs/. `on_bad_batch` defaults to "stop", and
    `on_divergence` to "warn". Where protection is on already, as under `relight run`, only what is given changes, and a
    folder named earlier stays.
    """
    from relight.runtime.bootstrap import protect_this_process

    protect_this_process(dir, on_bad_batch, on_divergence)


def restore(*, dir: str | os.PathLike[str] | None = None, **objects: Any) -> int:
    """Load the newest checkpoint that fits into the named objects, say where it came from, and return its step.

    `dir` is a run folder, a folder of runs, or one checkpoint; by default relight-runs/. The present script's
    checkpoints come first, and one made by the present process is never used.
    If none fits, this raises an error that says why, and changes nothing.
    """
    from pathlib import Path

    from relight.runtime.own_program import own_program
    from relight.runtime.process import ProtectedProcess
    from relight.state.restore import restore
    from relight.state.serialize.objects import check_stateful

    check_stateful(objects, "relight.restore")
    process = ProtectedProcess.active
    step = restore(objects, None if dir is None else Path(dir), process.config.program if process else own_program())
    if process:
        process.mode.on_restore(step)
    return step


def load_ipython_extension(shell: Any) -> None:
    """What `%load_ext relight` calls."""
    importlib.import_module("relight.integrations.ipython.extension").load(shell)


def unload_ipython_extension(shell: Any) -> None:
    importlib.import_module("relight.integrations.ipython.extension").unload()
