"""Loading a checkpoint into the script's own objects."""

import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from torch.optim import Optimizer

from relight.loop.engine_optimizer import EngineOptimizer
from relight.record.checkpoint.manifest import MAIN_MODEL, Checkpoint, is_checkpoint, list_checkpoints, read_checkpoint
from relight.record.config import Program
from relight.record.events.reader import RunState, read_run_state, run_state_if_readable, trainings_in
from relight.record.folder import RunFolder, runs_at
from relight.report.text import AFTER_DIVERGENCE
from relight.state.changes import Settings, overridden, settings_of
from relight.state.checkpoint_reader import CheckpointReader
from relight.state.serialize.zero import with_stand_ins
from relight.util.console import say
from relight.util.errors import RecordError
from relight.util.files import display_path
from relight.util.format import listed
from relight.util.process import ProcessId

_MAX_REASONS = 5
_MAX_CHOICES = 2
_QUIET_WAIT_S = 2.0  # A longer wait for the checkpoint writer is announced.
_WRITER_WAIT_S = 3600.0


class _Candidate(NamedTuple):
    checkpoint: Checkpoint
    program: Program | None  # the script that saved it
    has_diverged: bool = False


def restore(objects: Mapping[str, Any], where: Path | None, program: Program) -> int:
    """Load the newest checkpoint that fits, of this program if it has one, and return its step.

    Nothing changes unless every object fits it.
    """
    objects = with_stand_ins(objects)
    passed_over: list[str] = []
    candidates = _candidates(where, program, passed_over)
    for position, (checkpoint, saved_by, has_diverged) in enumerate(candidates):
        try:
            source = CheckpointReader.of_checkpoint(checkpoint)
            names = source.match(objects)
            for name in source.entries_to_read(objects, names):
                checkpoint.verify(name)
        except RecordError as error:
            passed_over.append(f"{display_path(checkpoint.path)}: {error}")
            continue
        asked = settings_of(objects)
        source.load(objects, names)
        lines = [f"relight: restored {listed(list(objects))} from step {source.step} of {source.origin}"]
        if saved_by and saved_by.identity != program.identity and program.cwd:
            lines.append(f"It was saved by {saved_by.name}, not by this script.")
        lines += [AFTER_DIVERGENCE] * has_diverged
        lines += [*checkpoint.notes, *_left_behind(source, objects, names), *overridden(asked, _unscheduled(objects))]
        passed_over += _other_choices(candidates[position], candidates[position + 1 :], objects)
        say("\n  ".join([*lines, *(f"Passed over {why}" for why in passed_over[:_MAX_REASONS])]))
        return checkpoint.step
    reasons = passed_over[:_MAX_REASONS] or ["No earlier process has saved one."]
    raise RecordError("\n  ".join([f"no checkpoint in {where or 'relight-runs'} fits.", *reasons]))


def _unscheduled(objects: Mapping[str, Any]) -> Settings:
    """Return the optimizers' settings, less the momentum, which a cyclic scheduler moves without keeping its start."""
    found = settings_of(objects)
    for group in (group for groups in found.values() for group in groups if "max_momentum" in group):
        group.pop("betas" if "betas" in group else "momentum", None)
    return found


def _left_behind(source: CheckpointReader, objects: Mapping[str, Any], names: Mapping[str, str]) -> list[str]:
    """Return sentences on what belongs to the training and was not restored."""
    left = source.left_behind(objects, names)
    saved = [name for name in left if name in source.entries]
    optimizers = [obj for obj in objects.values() if isinstance(obj, Optimizer)]
    # An engine's scheduler has come back with its optimizer.
    optimizers = [obj for obj in optimizers if not (isinstance(obj, EngineOptimizer) and obj.engine.lr_scheduler)]
    sentences = []
    if saved and optimizers:
        how = ", ".join(f"{source.entries[name].variable or name}=..." for name in saved)
        sentences.append(f"Not restored, and so starting afresh: {listed(saved)}. Pass {how} too.")
    elif any("initial_lr" in optimizer.param_groups[0] for optimizer in optimizers) and not any(
        source.entries[name].kind == "object" for name in names.values()
    ):
        sentences.append("It has no scheduler, so the learning rate's schedule starts afresh.")
    if MAIN_MODEL in names and MAIN_MODEL in source.entries and MAIN_MODEL not in names.values():
        sentences.append(f"Not restored: {source.entries[MAIN_MODEL].variable}, which is the model that was trained.")
    if tensors := [name for name in left if name not in saved]:
        sentences.append(f"Not restored: {listed(tensors)}, which no module holds. They come with their optimizer.")
    return sentences


def _other_choices(chosen: _Candidate, rest: list[_Candidate], objects: Mapping[str, Any]) -> list[str]:
    """Name the checkpoints of other runs that also fit, and are newer or further on: the user may have meant one."""
    taken, choices, runs = chosen.checkpoint, [], {chosen.checkpoint.path.parent}
    for checkpoint, saved_by, _ in rest:
        is_newer = checkpoint.step and checkpoint.created > taken.created
        if (
            checkpoint.path.parent not in runs
            and (is_newer or checkpoint.step > taken.step)
            and len(runs) <= _MAX_CHOICES
        ):
            runs.add(checkpoint.path.parent)
            with suppress(RecordError):
                CheckpointReader.of_checkpoint(checkpoint).match(objects)
                who = saved_by.name if saved_by else "a script"
                why = f"it is {'newer' if is_newer else 'older'}, and {who} saved it"
                choices.append(f"{display_path(checkpoint.path)}: {why} at step {checkpoint.step}. dir= chooses it.")
    return choices


def _candidates(where: Path | None, program: Program, passed_over: list[str]) -> list[_Candidate]:
    """Return the checkpoints to try, best first, and add what is wrong with any damaged ones to `passed_over`."""
    found = []
    if where is not None and is_checkpoint(where):
        found.append(_Candidate(read_checkpoint(where), None))
    runs = [] if found else runs_at(where)
    for run in dict.fromkeys(folder for root in runs for folder in (root, *trainings_in(root))):
        whole, problems = list_checkpoints(_once_written(run))
        run_state = run_state_if_readable(run) if whole else RunState()
        good_step = run_state.divergence.good_step if run_state.divergence else math.inf
        found += [_Candidate(each, _saved_by(each, run_state), each.step > good_step) for each in whole]
        passed_over += problems
    here = ProcessId.current()

    def preference(candidate: _Candidate) -> tuple[bool, bool, bool, float]:
        is_own = candidate.program is not None and candidate.program.identity == program.identity
        return candidate.checkpoint.step > 0, is_own, not candidate.has_diverged, candidate.checkpoint.created

    # After a notebook's restart, this process's checkpoints hold fresh random weights. So does any of step 0.
    others = [candidate for candidate in found if not candidate.checkpoint.process.is_same(here)]
    return sorted(others, key=preference, reverse=True)


def _saved_by(checkpoint: Checkpoint, run_state: RunState) -> Program | None:
    while run_state.earlier and run_state.started > checkpoint.created:
        run_state = run_state.earlier
    return run_state.script


def _once_written(run: RunFolder) -> RunFolder:
    """Return the run once its checkpoint writer is done. A kernel restarts sooner than a large snapshot is written."""
    with suppress(RecordError):
        run_state = read_run_state(run)
        is_over = not any(process.may_be_alive() for process in run_state.processes)
        if run_state.writer and is_over and not run_state.writer.wait(_QUIET_WAIT_S):
            say(f"relight: waiting for the last snapshot of {display_path(run.path)} to reach the disk ...")
            run_state.writer.wait(_WRITER_WAIT_S)
    return run
