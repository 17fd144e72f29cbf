"""Finding the run and the checkpoint from which a script without a `Run` goes on."""

from contextlib import suppress
from pathlib import Path

from relight.record.checkpoint.manifest import LOOPS, Checkpoint, list_checkpoints
from relight.record.config import Program
from relight.record.events.reader import run_state_if_readable, trainings_in
from relight.record.folder import RunFolder, runs_at
from relight.record.loops import FrameSite, match_all
from relight.util.errors import RecordError
from relight.util.files import display_path
from relight.util.validate import from_json

_NO_PLACE = (
    "its checkpoints lack the place in the script's loops. That is kept for one process that relight has started "
    "itself, if its loops' iterations can be told apart. The Trainer and Lightning need --resume from the start"
)


def unfinished_run_of(program: Program) -> Path | None:
    """Return the folder of the latest run of this very command, unless that has finished."""
    with suppress(RecordError):
        for folder in runs_at(None):
            run_state = run_state_if_readable(folder.followed())
            if run_state.program and _command(run_state.program) == _command(program):
                return None if run_state.outcome == "finished" else folder.followed().path
    return None


def checkpoint_to_reenter(folder: RunFolder) -> Checkpoint | None:
    """Return the newest whole checkpoint with the script's open loops, or None if a `Run` or nothing is to resume.

    Raises RecordError if there is training to lose and no way back to it.
    """
    checkpoints, problems = list_checkpoints(folder)
    others = [saved for other in trainings_in(folder) if other != folder for saved in list_checkpoints(other)[0]]
    if any(saved.resumable for saved in (*checkpoints, *others)):
        return None
    for checkpoint in (saved for saved in checkpoints if LOOPS in saved.entries):
        try:
            for name in checkpoint.entries:
                checkpoint.verify(name)
        except RecordError as problem:
            problems.append(str(problem))
            continue
        try:
            match_all(frame_sites(checkpoint))
        except RecordError as problem:
            raise RecordError(refusal(checkpoints[0], str(problem))) from None
        return checkpoint
    if trained := [saved for saved in (*checkpoints, *others) if saved.step > 1]:
        raise RecordError(refusal(trained[0], "; ".join(problems) or _NO_PLACE))
    if problems:
        raise RecordError(f"cannot resume {display_path(folder.path)}: {'; '.join(problems)}.")
    return None


def frame_sites(checkpoint: Checkpoint) -> list[FrameSite]:
    try:
        return from_json(list[FrameSite], checkpoint.entries[LOOPS].state["frames"])
    except (KeyError, TypeError) as error:
        raise RecordError("its record of the script's loops cannot be read") from error


def refusal(checkpoint: Checkpoint, why: str) -> str:
    """Return the message for a resume that cannot be done, with the way to the weights."""
    run, where = display_path(checkpoint.path.parents[1]), display_path(checkpoint.path)
    return (
        f"cannot resume {run}: {why}.\n  Its checkpoints are untouched. To load the weights of step {checkpoint.step} "
        f"in the script: relight.restore(dir={where!r}, model=model)"
    )


def _command(program: Program) -> tuple[object, ...]:
    return program.identity, program.cwd, program.nproc, program.to_record()["arguments"]
