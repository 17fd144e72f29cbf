"""Loading a checkpoint into the script's own objects."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from relight.record.checkpoint.manifest import Checkpoint, is_checkpoint, list_checkpoints, read_checkpoint
from relight.record.events.reader import read_run_state
from relight.record.folder import RunFolder, runs_at
from relight.state.checkpoint_reader import CheckpointReader
from relight.util.console import say
from relight.util.errors import RecordError
from relight.util.files import display_path
from relight.util.format import listed
from relight.util.process import ProcessId

_MAX_REASONS = 5
_QUIET_WAIT_S = 2.0  # A longer wait for the checkpoint writer is announced.
_WRITER_WAIT_S = 3600.0


def restore(objects: Mapping[str, Any], where: Path | None) -> int:
    """Load the newest checkpoint that fits, and return its step. Nothing changes unless every object fits it."""
    passed_over: list[str] = []
    for checkpoint in _candidates(where, passed_over):
        source = CheckpointReader.of_checkpoint(checkpoint)
        try:
            names = source.match(objects)
            for name in names.values():
                checkpoint.verify(name)
        except RecordError as error:
            passed_over.append(f"{display_path(checkpoint.path)}: {error}")
            continue
        source.load(objects, names)
        headline = f"relight: restored {listed(list(objects))} from step {source.step} of {source.origin}"
        say("\n  ".join([headline, *checkpoint.notes, *(f"Passed over {why}" for why in passed_over[:_MAX_REASONS])]))
        return checkpoint.step
    reasons = passed_over[:_MAX_REASONS] or ["No earlier process has saved one."]
    raise RecordError("\n  ".join([f"no checkpoint in {where or 'relight-runs'} fits.", *reasons]))


def _candidates(where: Path | None, passed_over: list[str]) -> list[Checkpoint]:
    """Return the checkpoints to try, best first, and add what is wrong with any damaged ones to `passed_over`."""
    if where is not None and is_checkpoint(where):
        checkpoints = [read_checkpoint(where)]
    else:
        listings = [list_checkpoints(_once_written(run)) for run in runs_at(where)]
        checkpoints = [checkpoint for whole, _ in listings for checkpoint in whole]
        passed_over += [problem for _, problems in listings for problem in problems]
    here = ProcessId.current()
    # After a notebook's restart, this process's checkpoints hold fresh random weights. So does any of step 0.
    others = [checkpoint for checkpoint in checkpoints if not checkpoint.process.is_same(here)]
    return sorted(others, key=lambda checkpoint: (checkpoint.step > 0, checkpoint.created), reverse=True)


def _once_written(run: RunFolder) -> RunFolder:
    """Return the run once its checkpoint writer is done. A kernel restarts sooner than a large snapshot is written."""
    with suppress(RecordError):
        run_state = read_run_state(run)
        is_over = not any(process.may_be_alive() for process in run_state.processes)
        if run_state.writer and is_over and not run_state.writer.wait(_QUIET_WAIT_S):
            say(f"relight: waiting for the last snapshot of {display_path(run.path)} to reach the disk ...")
            run_state.writer.wait(_WRITER_WAIT_S)
    return run
