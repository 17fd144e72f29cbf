"""When snapshots are taken, and of what."""

import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch

from relight.guard.batches import Batch
from relight.guard.faults import Forgiving
from relight.guard.loop import Loop, Observer
from relight.record.console import say
from relight.record.journal import Journal
from relight.record.parts import Part
from relight.record.persist import prune, save_every_s
from relight.record.process import Process
from relight.record.slots import Disk, SharedMemory
from relight.state.find import find_state
from relight.state.objects import Saved, state_of
from relight.state.rescue import parameter_bytes, rescue
from relight.state.sharing import less_replicas, part_of
from relight.state.snapshot import Snapshots
from relight.state.variables import named_objects
from relight.supervisor.keeper import start_keeper, stop_keeper

_SHARE_OF_TIME = 0.005
_LONGEST_INTERVAL_S = 600.0
_INTERVAL_WITHOUT_A_VOTE = 100


class Vote(NamedTuple):
    """What all ranks have agreed on for the next boundary."""

    due: bool
    for_disk: bool


class Saver(Observer):
    def __init__(self, loop: Loop, journal: Journal, memory: SharedMemory, every: int | None) -> None:
        self.snapshots = Snapshots(memory, self._spoiled)
        self.memory = memory
        self.enabled = True
        self.automatic = True  # False for a `Run`, which knows its state and picks its own moments
        self.last_step: int | None = None
        self.batch_number: int | None = None
        self.random_at_fetch: torch.Tensor | None = None
        self._loop, self._journal, self._every = loop, journal, every
        self.vote: Vote | None = None
        self.in_parts = False  # whether every rank has a part in each snapshot
        self.keepers_line: int | None = None
        self._repeats = 0  # earlier snapshots of the same step
        self._stands_by = False  # rank 0 has all that there is to save
        self._last_time, self._last_for_disk = 0.0, time.monotonic()
        self._step_before: int | None = None
        self._keeper: Process | None = None
        self._found: list[tuple[str, weakref.ref[object], str | None]] = []
        self._found_for: list[int] = []
        self._spoiled_name: str | None = None
        self._said_spoiled = self._said_device = False
        self._forgiving = Forgiving("Taking a snapshot")
        self._forgiving_disk = Forgiving("Writing a checkpoint")

    @property
    def due(self) -> bool:
        return self.is_due(self._loop.steps.count)

    def is_due(self, place: int) -> bool:
        """`place`: a count that is the same on all ranks, for those that cannot vote."""
        step = self._loop.steps.count
        if not self.enabled or step == self.last_step or (self._stands_by and self.automatic):
            return False
        if self.last_step is None:
            return True
        if self._every:
            return step // self._every > self.last_step // self._every
        if self.in_parts:
            return self.vote.due if self.vote else place % _INTERVAL_WITHOUT_A_VOTE == 0
        return self.can_afford_one

    @property
    def can_afford_one(self) -> bool:
        if not self.snapshots.has_slots:
            return time.monotonic() - self._last_time >= save_every_s()
        # The second comes at once: only now has the optimizer its state, and the slots their full size.
        cost_s = self.snapshots.usual_cost_s if self.last_step else 0
        interval_s = min(cost_s / _SHARE_OF_TIME, _LONGEST_INTERVAL_S)
        return time.monotonic() - self._last_time >= interval_s and not self.snapshots.busy

    @property
    def disk_is_due(self) -> bool:
        return not self.snapshots.has_slots or time.monotonic() - self._last_for_disk >= save_every_s()

    def save(self, state: Callable[[], Sequence[Saved]], *, exact: bool, overlap: bool, hold: bool = False) -> None:
        if not self.enabled:
            return
        step = self._loop.steps.count
        if not self._said_device:
            self._said_device = True
            self._journal.on_device(self.device_type())
        self._repeats = self._repeats + 1 if step == self.last_step else 0
        self._step_before, self.last_step, self._last_time = self.last_step, step, time.monotonic()
        with self._forgiving, torch.no_grad():
            objects, part = self.own_share(state(), f"{step}-{self._repeats}" if self.vote or self.automatic else None)
            self.in_parts, self._stands_by = part is not None, bool(self._journal.rank) and part is None
            if objects and self.snapshots.has_slots:
                self.snapshots.take(
                    objects, step, exact=exact, overlap=overlap, hold=hold, part=part, disk=self._disk()
                )
            if objects and not self.snapshots.has_slots:
                self._write_directly(objects, step, exact, part)
            elif objects:
                self.start_keeper()
        self.vote = self.vote and Vote(due=False, for_disk=False)

    def own_share(self, state: Sequence[Saved], moment: str | None) -> tuple[list[Saved], Part | None]:
        """What this rank saves of it. Raises RecordError."""
        part = part_of(state, self._journal.member, moment)
        if not self._journal.rank:
            return list(state), part
        return less_replicas(state, self._loop.models) if part else [], part

    def start_keeper(self) -> None:
        self._keeper = self._keeper or start_keeper(self._journal, self.memory, self.keepers_line)

    def _disk(self) -> Disk:
        """The keeper of a rank writes only what it is told to."""
        wanted = (self.vote is None or self.vote.for_disk) if self.in_parts else self.disk_is_due
        if not (wanted and self._journal.member and self.last_step):
            return Disk.NOT_ASKED
        self._last_for_disk = time.monotonic()
        return Disk.WANTED

    def look_again(self) -> None:
        """The script's variables may have been rebound, as happens between a notebook's cells."""
        self._found_for = []

    def save_what_is_found(self) -> None:
        self.save(self._found_state, exact=False, overlap=False)

    def abandon_held(self) -> None:
        if self.snapshots.abandon_held():
            self.last_step = self._step_before

    def dismiss_keeper(self) -> None:
        if self._keeper:
            stop_keeper(self._keeper)
            self._keeper = None

    def note_batch(self, batch: Batch | None) -> None:
        """For the supervisor, should the process crash."""
        note: dict[str, object] = {"step": self._loop.steps.count, "number": self.batch_number}
        if batch and batch.stream.in_doubt == 1:
            note["keys"], note["loop"] = batch.plain_keys, batch.stream.loop
        self.memory.note_batch(note)

    def device_type(self) -> str | None:
        groups = (group for optimizer in self._loop.models.optimizers for group in optimizer.param_groups)
        return next((each.device.type for group in groups for each in group["params"]), None)

    def between_batches(self) -> None:
        if self.automatic and self._loop.models.any_optimizer() and self.due:
            self.save(self._found_state, exact=False, overlap=True)

    def fetched(self, batch: Batch) -> None:
        self.random_at_fetch = torch.get_rng_state()
        self.note_batch(batch)

    def before_verdict(self) -> None:
        if self.automatic and self.last_step is None and self.enabled:
            # With no loader this is the last moment before the first update, but the batch may yet prove bad.
            self.save(self._found_state, exact=False, overlap=False, hold=True)
        with self._forgiving:
            self.snapshots.before_update()

    def after_verdict(self) -> None:
        with self._forgiving:
            if self._loop.gate.dropping:
                self.abandon_held()
            self.snapshots.release()
        # The gate has looked at the weights by now and passed them, so it is something else that is spoiled.
        if self._spoiled_name and not self._loop.gate.weights.due and not self._said_spoiled:
            self._said_spoiled = True
            say(f"relight: {self._spoiled_name} has turned NaN. No snapshot counts while that lasts.")

    def stepped(self) -> None:
        if self.automatic and not self._loop.batch_driven and self.due:
            self.save(self._found_state, exact=False, overlap=False)

    def _spoiled(self, name: str) -> None:
        self._loop.gate.weights.suspect()
        self._spoiled_name = name

    def _write_directly(self, objects: Sequence[Saved], step: int, exact: bool, part: Part | None) -> None:
        with self._forgiving_disk:
            if step and not self._loop.gate.spoiled_weights():
                rescue(self._journal.folder, list(objects), step, exact=exact, origin="snapshot", part=part)
                prune(self._journal.folder)

    def _found_state(self) -> list[Saved]:
        optimizers = self._loop.models.optimizers
        things = [reference() for _, reference, _ in self._found]
        if list(map(id, optimizers)) != self._found_for or any(thing is None for thing in things):
            self._found_for = list(map(id, optimizers))
            state = find_state(self._loop.models, self._loop.steps.present, named_objects())
            kept = state[:1] + [saved for saved in state[1:] if self._worth_copying(saved, state[0])]
            self._found = [(saved.name, weakref.ref(saved.thing), saved.variable) for saved in kept]
            return kept
        return [Saved(name, thing, variable) for (name, _, variable), thing in zip(self._found, things, strict=True)]

    def _worth_copying(self, saved: Saved, main: Saved) -> bool:
        """An average of the weights is, and a model that was trained earlier; a large frozen teacher is not."""
        if any(reference() is saved.thing for _, reference, _ in self._found):
            return True
        if isinstance(saved.thing, torch.nn.Module) and parameter_bytes([saved]) > parameter_bytes([main]):
            trained = {id(each) for each in self._loop.models.parameters}
            return any(id(each) in trained for each in saved.thing.parameters())
        with suppress(Exception):
            return state_of(saved.thing) is not None
        return False
