"""Saving the training state while the script trains: snapshots into the slots, and checkpoints on disk."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from relight.guard.gate.weight_check import WeightCheck
from relight.loop.history import TrainingHistory
from relight.loop.listener import LoopListener, Verdict
from relight.loop.tracker import LoopTracker, StepPhase
from relight.record.checkpoint.handover import wait_for_earlier_writers
from relight.record.checkpoint.manifest import Checkpoint, Origin, SaveResult
from relight.record.checkpoint.persist import persist, prune
from relight.record.checkpoint.room import make_room_beside_script
from relight.record.checkpoint.shards import RankPart
from relight.record.config import RunConfig
from relight.record.events.writer import EventWriter
from relight.record.folder import RunFolder
from relight.record.shm import PersistState, SharedMemory
from relight.runtime.resume import Saved, newest_resumable
from relight.runtime.schedule import SnapshotSchedule
from relight.runtime.script_position import ScriptPosition
from relight.runtime.signals import workers_may_die
from relight.state.checkpoint_reader import CheckpointReader
from relight.state.distributed.rank_ownership import part_of, without_replicas
from relight.state.inventory import State
from relight.state.provider import DeclaredState, DiscoveredState, StateProvider
from relight.state.rescue import rescue
from relight.state.snapshot.snapshotter import Snapshotter
from relight.supervisor.writer import WriterProcess
from relight.torch_utils import distributed
from relight.torch_utils.cuda import may_sync
from relight.torch_utils.modules import walking_once
from relight.torch_utils.warn_once import WarnOnce
from relight.util.console import say
from relight.util.errors import RecordError
from relight.util.gaps import note_gap

_MAX_FAILURES_SAID = 5


class Checkpointer(LoopListener):
    """Takes the trainer's snapshots and writes its checkpoints. Nothing else in the trainer fills the slots.

    `provider` says what is saved, and `schedule` when. `LastSave` chooses what a rescue and the end write.
    """

    def __init__(
        self,
        loop: LoopTracker,
        history: TrainingHistory,
        weights: WeightCheck,
        events: EventWriter,
        memory: SharedMemory,
        writer: WriterProcess,
        config: RunConfig,
        position: ScriptPosition,
    ) -> None:
        # After a restart the slots hold what a single process resumes from.
        self.discovered = DiscoveredState(loop, history, automatic=not config.restarted or events.rank_info is not None)
        self.provider: StateProvider = self.discovered
        self.snapshotter = Snapshotter(memory, weights.suspect, lambda: wait_for_earlier_writers(events.folder))
        self.schedule = SnapshotSchedule(self.snapshotter, config.snapshot_every)
        self._loop, self._weights, self._events, self._memory, self._writer = loop, weights, events, memory, writer
        self._enabled = config.replay_of is None
        self._position, self._is_regular, self._first_step = position, config.snapshot_every is not None, 0
        self._left_to_rank_0 = False  # rank 0 has all that there is to save
        self.needs_all_ranks = False  # whether rank 0's part of a snapshot is of no use without the others
        self._history, self._said_device = history, False
        self.ruined_at: int | None = None  # the step at which a divergence has stopped the run
        self._said_failures: set[str] = set()
        self._warn_once, self._warn_once_disk = WarnOnce("Taking a snapshot"), WarnOnce("Writing a checkpoint")

    # Who is in charge

    @property
    def declared(self) -> DeclaredState | None:
        """The state of the `Run` that is in charge, if one is."""
        return self.provider if isinstance(self.provider, DeclaredState) else None

    @property
    def has_trained(self) -> bool:
        """Whether this process has taken a step."""
        return self._loop.step != self._first_step

    def declare(self, state: DeclaredState) -> None:
        self.provider = state

    def switch_off(self) -> None:
        """Save nothing more, since what the script has now must not hide the run's checkpoints."""
        self._enabled, self._first_step = False, self._loop.step

    def release_run(self, *, persist: bool = True) -> None:
        """Go back from a `Run` to automatic snapshots, for a process that goes on to other training."""
        if self.declared:
            self.provider = self.discovered.switch_on()
            # The snapshots to come lack the position in the data, and will push this one out of its slot.
            if problem := persist and self.persist().problem:
                say(f"relight: {problem}")

    # Snapshots

    def is_due(self, batch_index: int) -> bool:
        """Return whether this process should take a snapshot now. A replay takes none."""
        is_needed = (
            self._enabled and not self._weights.spoiled and not (self._left_to_rank_0 and self.provider.automatic)
        )
        return is_needed and self.schedule.is_due(self._loop.step, batch_index)

    def on_batch_boundary(self, step: int, *, may_save: bool) -> None:
        with self._warn_once:
            self.snapshotter.poll()
        is_due = may_save and self.provider.automatic and self.is_due(step) and self._loop.models.any_optimizer()
        # An untrained model must not replace the snapshot of one that is gone.
        if is_due and not self._history.has_ended_by(self.schedule.last_step or 0):
            self._position.at_fetch(self._snapshot_with_place)

    def on_pass_end(self) -> None:
        self.finish_copy()

    def on_before_update(self, step: int) -> None:
        if self.provider.automatic and self.schedule.last_step is None:
            # With no loader this is the last moment before the first update, but the batch may yet prove bad.
            self.snapshot(self.discovered.for_snapshot, hold=True)
        with self._warn_once:
            self.snapshotter.before_update()

    def on_verdict(self, verdict: Verdict) -> None:
        with self._warn_once:
            self.end_hold(keep=not verdict.skip)
        if self._weights.are_cleared:  # So it is something else that is not finite, such as a buffer or a mask.
            self.snapshotter.accept_non_finite()

    def on_late_verdict(self, verdict: Verdict) -> None:
        with self._warn_once:
            self.end_hold(keep=not verdict.skip)

    def on_stop(self) -> None:
        # A script that catches the error may then leave the function that holds the model.
        if self.provider.automatic and not self._events.rank_info and self.schedule.last_step != self._loop.step:
            self.snapshot(self.discovered.for_snapshot, thorough=True)

    def on_step(self, step: int, loss: float) -> None:
        if self._position.is_step_driven and self.provider.automatic and self.is_due(step):
            # A rank keeps both slots for positions: the newer one may be missing on a rank that dies.
            also_now = self._is_regular and not self._events.rank_info
            self._position.after_step(self._snapshot_with_place, also_now=also_now)

    def _snapshot_with_place(self) -> None:
        is_fetching = self._position.fetching is not None
        self.snapshot(lambda: self._position.added_to(self.discovered.for_snapshot()), overlap=is_fetching)

    def snapshot_position(self) -> None:
        """Take a snapshot now, at the top of an iteration, and wait for it. The rescue that follows has no position."""
        if self._position.is_at_top and not self._weights.spoiled:
            self.snapshot(lambda: self._position.added_to(self.discovered.for_snapshot()), thorough=True)
            with self._warn_once:
                self.snapshotter.wait()

    def on_cell_end(self) -> None:
        self.discovered.search_again()

    @may_sync
    def snapshot(
        self,
        state: Callable[[], State],
        *,
        exact: bool = False,
        overlap: bool = False,
        hold: bool = False,
        thorough: bool = False,
    ) -> None:
        """Copy the state into a slot, or write it to disk where there are no slots.

        With `overlap` the copy may run beside the forward pass. With `hold` it counts only after `end_hold`.
        `thorough` is for a snapshot that may be the last.
        """
        if not self._enabled or self.ruined_at == self._loop.step:
            return
        if self._loop.has_open_verdict and (hold or not (overlap and self.snapshotter.has_slots)):
            self._loop.settle()
        step, schedule, hold = self._loop.step, self.schedule, hold or self._loop.has_open_verdict
        if not self._said_device:
            self._said_device = True
            self._events.on_device(next((parameter.device.type for parameter in self._loop.models.parameters), None))
        schedule.begin_snapshot(step)
        with self._warn_once, torch.no_grad(), workers_may_die(), walking_once():
            ranks_agree_on_steps = schedule.decision or self.provider.automatic
            share, part = self._own_share(state(), f"{step}-{schedule.repeats}" if ranks_agree_on_steps else None)
            in_parts = part is not None or (self._events.ranks > 1 and self._position.is_kept)
            self._left_to_rank_0 = bool(self._events.rank) and not in_parts
            self.needs_all_ranks = part is not None and not part.first_has_weights
            if in_parts and self.provider.automatic:
                schedule.plan(self._agree)
            # The writer of a single process keeps its own time.
            for_disk = schedule.claim_disk(in_parts=in_parts) and self._events.rank_info
            disk = PersistState.WANTED if for_disk else PersistState.NOT_ASKED
            if not share.has_values:
                return
            if self.snapshotter.has_slots:
                self._writer.start()
                options: dict[str, Any] = {"exact": exact, "overlap": overlap, "hold": hold, "part": part, "disk": disk}
                self._say_failures(self.snapshotter.take(share, step, thorough=thorough, **options))
            if not self.snapshotter.has_slots:  # `take` may have had to give them up.
                self._write_snapshot(share, exact, part)

    def snapshot_between_cells(self, *, has_trained: bool) -> None:
        """Bring the slots up to date and wait for the copy: a notebook may lie idle for hours now, and then die."""
        self.end_hold(keep=False)
        if has_trained and self.schedule.last_step != self._loop.step and self._loop.phase is not StepPhase.UPDATING:
            self.discovered.search_again()
            self.snapshot(self.discovered.for_snapshot, thorough=True)
        self.snapshotter.wait()

    def finish_copy(self) -> None:
        """Have the last snapshot count now, where a long evaluation may come before the next step."""
        with self._warn_once:
            self.snapshotter.finish_copy()

    def drop_unfinished_copy(self) -> None:
        """Give up a snapshot that the device may never finish."""
        self.snapshotter.wait(for_device=False)

    def end_hold(self, *, keep: bool) -> None:
        """Let a snapshot that was taken with `hold` count, or drop it."""
        if keep:
            if not self._loop.has_open_verdict:
                self.snapshotter.release()
        elif self.snapshotter.abandon_held():
            self.schedule.cancel_snapshot()

    def snapshot_step(self) -> int | None:
        """Return the step of the newest snapshot in memory."""
        with self._memory.newest() as slot:
            return int(slot.manifest()["step"]) if slot else None

    # Checkpoints on disk

    @may_sync
    def write_live(self, state: State, origin: Origin = "rescue") -> Checkpoint | None:
        """Write this rank's share of the state as it is now. Raises RecordError."""
        share, part = self._own_share(state, f"{self._loop.step}-{'live' if origin == 'rescue' else origin}")
        if not (share.objects or share.orphans):
            return None
        if origin != "rescue":
            make_room_beside_script(self._events.folder, share.size)
        return rescue(self._events.folder, share, self._loop.step, origin=origin, part=part)

    def persist(self, origin: Origin = "snapshot") -> SaveResult:
        """Write the newest snapshot to disk."""
        with suppress(RuntimeError):  # A copy that a device fault has overtaken never counts.
            self.snapshotter.wait()
        try:
            return SaveResult(persist(self._memory, self._events.folder, origin=origin))
        except RecordError as problem:
            return SaveResult(problem=str(problem))

    def find_latest(self, folder: RunFolder, is_wanted: Callable[[Saved], bool]) -> CheckpointReader | None:
        """Return the newest state, in a slot or on disk, from which a `Run` can resume. Raises RecordError."""
        return newest_resumable(folder, self._memory, is_wanted, self._events.rank_info)

    def note_resume(self, step: int) -> None:
        self._first_step = step
        self.needs_all_ranks = self._events.ranks > 1 and self.declared is not None
        self.schedule.start_from(step, in_parts=self._events.ranks > 1, is_planned=self.provider.automatic)

    def close(self, *, device_is_lost: bool = False) -> None:
        """Stop the writer and empty the slots. With a lost device they stay: unlocking their pages would need it."""
        self._writer.stop()
        if not device_is_lost:
            self.snapshotter.close()

    def _agree(self, topic: str, proposal: str) -> str:
        """Return the proposal of the first rank to make one."""
        with suppress(RuntimeError):  # The store has gone with its rank.
            if distributed.rank_and_size():
                return distributed.agree_on(f"{self._events.attempt_name}/{topic}", proposal)
        return proposal

    def _own_share(self, state: State, moment: str | None) -> tuple[State, RankPart | None]:
        part = part_of(state.objects, self._events.rank_info, moment)
        if not self._events.rank:
            return state, part
        return replace(state, objects=without_replicas(state.objects, self._loop.models)) if part else State([]), part

    def _say_failures(self, failures: Sequence[str]) -> None:
        """Say at once what snapshots lack, and not only after the loss."""
        for failure in failures:
            if failure not in self._said_failures and len(self._said_failures) < _MAX_FAILURES_SAID:
                self._said_failures.add(failure)
                note_gap("A part of the state", failure)
                say(f"relight: {failure} Snapshots go on without it.")

    def _write_snapshot(self, state: State, exact: bool, part: RankPart | None) -> None:
        self._loop.settle()
        with self._warn_once_disk:
            if self._loop.step and not self._weights.check():
                make_room_beside_script(self._events.folder, state.size)
                rescue(self._events.folder, state, self._loop.step, exact=exact, origin="snapshot", part=part)
                prune(self._events.folder)
