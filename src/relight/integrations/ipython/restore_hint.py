"""The lines that bring a checkpoint back after the kernel's restart, in the user's own names. Imports no torch."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from relight.record.checkpoint.manifest import MAIN_MODEL, Checkpoint
from relight.record.events.reader import read_run_state
from relight.record.folder import RUNS, RunFolder, runs_at
from relight.report.text import saved_text
from relight.util.errors import RecordError
from relight.util.files import display_path


def restore_hint(checkpoint: Checkpoint, own: RunFolder, variables: Mapping[str, Any], main: str | None) -> str:
    """Return the text that says what was saved, and what to run after the restart."""
    lines = [saved_text(checkpoint), "After a restart, run the cells that make the model, and then:"]
    lines += ["  import relight", f"  {restore_line(checkpoint, own, variables, main)}"]
    if checkpoint.resumable:
        lines.append(f"Or resume exactly: give relight.Run or the callback dir={_literal(own.path)}")
    return "\n".join(lines)


def restore_line(
    checkpoint: Checkpoint, own: RunFolder, variables: Mapping[str, Any] | None = None, main: str | None = None
) -> str:
    """Return the call of `relight.restore` that loads the checkpoint.

    If this kernel has saved it, `variables` are the kernel's, and `main` is an expression for the main model.
    """
    arguments: dict[str, str] = {}
    # A model such as `trainer.model` has no optimizer after a restart: a trainer makes that only once it trains.
    has_optimizer = "." not in (main or "")
    for name, entry in checkpoint.entries.items():
        variable = entry.variable if entry.variable and entry.variable.isidentifier() else None
        if entry.type == "state_dict":  # the type tag of salvaged weights, which go into a model; one set is enough
            arguments = arguments or {name: "model"}
        elif name == MAIN_MODEL:
            arguments[variable or name] = main or variable or name
        elif variable and entry.kind != "object" and (variables is None or (variable in variables and has_optimizer)):
            arguments.setdefault(variable, variable)
    if not (checkpoint.step and _is_found_first(checkpoint, own)):
        arguments["dir"] = _literal(checkpoint.path)
    return f"relight.restore({', '.join(f'{name}={value}' for name, value in arguments.items())})"


def _is_found_first(checkpoint: Checkpoint, own: RunFolder) -> bool:
    """Return whether a restore without `dir=` will find it. Another live kernel's snapshots would soon be newer."""
    with suppress(RecordError):
        others = [run for run in runs_at(None) if run != own]
        return checkpoint.path.is_relative_to(RUNS.absolute()) and not any(read_run_state(run).live for run in others)
    return False


def _literal(path: Path) -> str:
    return json.dumps(display_path(path), ensure_ascii=False)
