"""Choosing what a rescue and the end of a run write: the live state, the last snapshot, or nothing."""

import gc
from contextlib import suppress
from dataclasses import replace

import torch
from torch import nn

from relight.guard.gate.weight_check import WeightCheck
from relight.incidents.incident import Outcome
from relight.loop.history import TrainingHistory
from relight.loop.tracker import LoopTracker, StepPhase
from relight.record.checkpoint.manifest import MAIN_MODEL, Checkpoint, SaveResult, list_checkpoints
from relight.record.checkpoint.persist import finalize_checkpoints
from relight.record.checkpoint.room import before_divergence, own_checkpoints
from relight.record.events.reader import run_state_if_readable
from relight.record.events.writer import EventWriter, Role
from relight.record.shm import SharedMemory
from relight.report.text import BEFORE_DIVERGENCE
from relight.runtime.checkpointer import Checkpointer
from relight.runtime.script_position import ScriptPosition
from relight.state.inventory import State
from relight.state.rescue import parameter_bytes, rescue
from relight.supervisor.handover import can_hand_over, restart_follows
from relight.supervisor.watchdog.watchdog import stop_request_in
from relight.supervisor.writer import WriterProcess
from relight.torch_utils.cuda import may_sync
from relight.torch_utils.devices import device_fault
from relight.util.console import say
from relight.util.errors import RecordError
from relight.util.files import display_path

_SLOW_TO_WRITE_BYTES = 1 << 30
_GONE = "the script no longer has the model that it trained."


class LastSave:
    """Saves the best state that there is when the training fails, is stopped or ends."""

    def __init__(
        self,
        checkpointer: Checkpointer,
        loop: LoopTracker,
        history: TrainingHistory,
        weights: WeightCheck,
        events: EventWriter,
        memory: SharedMemory,
        writer: WriterProcess,
        position: ScriptPosition,
    ) -> None:
        self._checkpointer, self._loop, self._history, self._weights = checkpointer, loop, history, weights
        self._events, self._memory, self._writer, self._position = events, memory, writer, position
        self._is_left_to_writer = False

    def leave_to_writer(self, *, has_lost_a_rank: bool) -> bool:
        """Do without a rescue if another rank has died and all will be restarted, and return whether that is so.

        They go on from the last snapshot, which the checkpoint writer hands over. A rescue would keep them waiting.
        """
        events, command, restarter = self._events, self._writer.command, self._writer.restarter
        if events.ranks == 1 or not (command and restarter and restarter.may_be_alive()):
            return False
        has_all_weights = not (events.rank or self._checkpointer.needs_all_ranks)  # Only such a rescue can be whole.
        if has_all_weights and (command.may_hide_failure or stop_request_in(command.root)):
            return False
        with suppress(torch.AcceleratorError):
            self._checkpointer.snapshotter.wait()
        is_possible = can_hand_over(run_state_if_readable(events.folder), events, self._memory)
        if is_possible and restart_follows(events, has_lost_a_rank=has_lost_a_rank):
            self._writer.start()
            self._is_left_to_writer = True
        return self._is_left_to_writer

    @may_sync
    def save_now(self, error: BaseException | None = None, *, non_finite_weights: bool = False) -> SaveResult:
        """Rescue the state: write the live one, or the last snapshot if that is better or the only one readable."""
        checkpointer = self._checkpointer
        with suppress(torch.AcceleratorError):
            checkpointer.snapshotter.wait()
        if checkpointer.ruined_at == self._loop.step and (good := before_divergence(self._events.folder)):
            return SaveResult(good, remarks=[BEFORE_DIVERGENCE])
        if not checkpointer.has_trained and (on_disk := list_checkpoints(self._events.folder)[0]):
            return SaveResult(on_disk[0])  # This process has added nothing to it.
        step, in_parts, updating = self._loop.step, checkpointer.needs_all_ranks, self._loop.phase is StepPhase.UPDATING
        _held = self._history.latest_objects()  # Garbage that has not been collected yet can still be saved.
        doubt = "the weights hold NaN." if non_finite_weights or self._weights.spoiled else None
        doubt = "the error came in the middle of an update." if updating else doubt
        is_gone = checkpointer.provider.automatic and self._history.has_ended_by(checkpointer.schedule.last_step or 0)
        doubt = _GONE if is_gone else doubt
        is_incomplete = self._history.latest is not None and self._history.latest.optimizer() is None
        snapshot = self._last_snapshot() if doubt or checkpointer.declared or in_parts or is_incomplete else None
        if is_gone and not in_parts:
            return self._save_after_training(snapshot, error)
        if snapshot and (doubt or (snapshot.step == step and (checkpointer.declared or in_parts))):
            return self._with_last_good(_fallback(snapshot, doubt))
        if in_parts and (doubt or checkpointer.schedule.last_step == step):
            return SaveResult()  # This rank's part of the snapshot is in, and waits for the others.
        try:
            live = checkpointer.write_live(self._state_to_rescue(error))
        except RecordError as problem:
            if snapshot := snapshot or self._last_snapshot():
                return _fallback(snapshot, str(problem))
            self._events.not_saved(str(problem))
            return SaveResult(problem=str(problem))
        remarks = [f"Beware: {doubt}"] if live and updating else []
        if snapshot and checkpointer.provider.automatic:
            remarks.append(f"The snapshot of step {snapshot.step} may have the rest: {display_path(snapshot.path)}")
        elif snapshot:
            remarks.append(f"A resume starts from the snapshot of step {snapshot.step}.")
        return SaveResult(live, remarks=remarks)

    def finalize(self, outcome: Outcome, *, in_step: bool) -> SaveResult:
        """Record the end and do the last writing in this process. What is kept depends on the outcome.

        A followed trainer's writer lives on. It learns the exit code, and keeps the state until the command is done.
        """
        checkpointer, is_followed = self._checkpointer, self._events.role is Role.FOLLOWED
        with suppress(Exception):
            if is_followed and outcome == "finished" and self._lacks_last_step():
                checkpointer.snapshot(checkpointer.discovered.for_snapshot, thorough=True)
            checkpointer.snapshotter.wait()
        if self._events.rank_info is None and not is_followed:
            self._writer.stop()
        self._events.ended(outcome, None)
        if self._is_left_to_writer:
            return SaveResult()
        result = finalize_checkpoints(self._memory, self._events, in_step=in_step)
        if not is_followed:
            with self._memory.all_held():  # A rank's writer may be joining the parts of all.
                self._writer.stop()
        return result

    def _last_snapshot(self) -> Checkpoint | None:
        """Write the newest snapshot, and return it or whatever newer or older checkpoint has to serve instead."""
        written = self._checkpointer.persist().checkpoint
        on_disk = [] if self._checkpointer.needs_all_ranks else own_checkpoints(self._events.folder)
        return next((saved for saved in on_disk if saved.resumable or not self._checkpointer.declared), written)

    def _save_after_training(self, snapshot: Checkpoint | None, error: BaseException | None) -> SaveResult:
        """Return the snapshot of a model that is gone. Models that the script has now are saved, but rank behind it."""
        remarks = []
        with suppress(RecordError):
            found = [named for named in self._state_to_rescue(error).objects if isinstance(named.obj, nn.Module)]
            others = [replace(named, name="other_model") if named.name == MAIN_MODEL else named for named in found]
            state, created = State(others, lacks_weights=True), snapshot.created - 0.001 if snapshot else None
            if others and not self._events.rank and (live := rescue(self._events.folder, state, 0, created=created)):
                remarks.append(
                    f"The script's present models, which may have been loaded from it, are in {display_path(live.path)}"
                )
        if snapshot is None:
            self._events.not_saved(_GONE)
            return SaveResult(problem="\n  ".join([_GONE, *remarks]))
        return SaveResult(snapshot, remarks=[*_fallback(snapshot, _GONE).remarks, *remarks])

    def _with_last_good(self, saved: SaveResult) -> SaveResult:
        """Mention a later good state than a `Run`'s snapshot. It lacks the position, so only `restore` loads it."""
        newest = next(iter(own_checkpoints(self._events.folder)), None)
        if newest and newest.origin == "last-good" and newest != saved.checkpoint:
            remark = f"The last good weights, of step {newest.step}, are in {display_path(newest.path)}"
            return replace(saved, remarks=[*saved.remarks, remark])
        return saved

    def _lacks_last_step(self) -> bool:
        """Return whether one more snapshot would have the weights that the training has ended with."""
        checkpointer = self._checkpointer
        last_step = checkpointer.schedule.last_step or 0
        is_cheap = checkpointer.provider.automatic and checkpointer.snapshotter.has_slots and not self._events.rank
        is_whole = not (self._weights.spoiled or self._history.has_ended_by(last_step) or checkpointer.needs_all_ranks)
        has_model = not (self._history.latest and self._history.latest.has_lost_its_model)
        return is_cheap and is_whole and has_model and last_step != self._loop.step

    def _state_to_rescue(self, error: BaseException | None) -> State:
        if not device_fault():  # Freeing a tensor after a device fault can abort the process.
            gc.collect()
        self._loop.models.search()
        state = self._position.added_to(self._checkpointer.provider.everything(error))
        if parameter_bytes(state.objects) > _SLOW_TO_WRITE_BYTES:
            if not self._loop.may_have_trained:
                raise RecordError("the model is large, and this run has not trained it.")
            say("relight: saving the weights ...")
        return state


def _fallback(snapshot: Checkpoint, why: str | None) -> SaveResult:
    what = "last good state" if snapshot.origin == "last-good" else "last snapshot"
    return SaveResult(snapshot, remarks=[f"That is the {what}: {why}"] if why else [])
