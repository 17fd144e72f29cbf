"""Taking snapshots: copies of the state in shared memory, which count only once they are whole and checked.

The check for NaN reads the slot, a large one in a thread, so that training waits only for the copy. On the host, that
thread also copies the optimizer's state, which the next update is the first to change.
"""

import dataclasses
import json
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from relight.record.checkpoint.shards import RankPart
from relight.record.shm import PersistState, SharedMemory
from relight.state.inventory import Inventory, State
from relight.state.snapshot.encoding_cache import EncodingCache
from relight.state.snapshot.slot_pool import SlotPool, address_space_is_limited
from relight.state.snapshot.slot_writer import SlotWriter, indices_by
from relight.state.snapshot.tensor_index import ModelIndex, TensorIndex
from relight.torch_utils import compat
from relight.torch_utils.devices import backend_of, on_stream
from relight.torch_utils.warn_once import WarnOnce
from relight.util.format import listed
from relight.util.process import ProcessId

_COSTS_KEPT = 3
_MAX_INLINE_CHECK_BYTES = 16 << 20  # A larger copy is checked in a thread.


@dataclass
class _PendingCopy:
    """A snapshot on its way into a slot."""

    writer: SlotWriter
    manifest: dict[str, Any]
    index: TensorIndex  # holds the tensors, so that the device does not reuse their memory while it is read
    held: bool
    disk: PersistState
    frozen_at: dict[str, int]  # the frozen tensors' indices
    spent_s: float = 0.0
    events: list[tuple[torch.device, torch.Event, torch.Event]] = field(default_factory=list)  # start and end
    versions: dict[int, int] = field(default_factory=dict)  # of the tensors that a side stream or the thread reads
    left_to_thread: list[int] = field(default_factory=list)
    is_read: threading.Event = field(default_factory=threading.Event)  # set once the thread has copied those


class Snapshotter:
    """Copies the state into the older slot, checks the copy for NaN, and commits it. Frozen tensors are held apart.

    If a tensor has newly turned non-finite, that snapshot is not committed and `on_nan` is called. Later ones are
    refused too, until `accept_non_finite` says that it is meant. `on_shortage` is that of `SlotPool`.
    """

    def __init__(
        self,
        memory: SharedMemory,
        on_nan: Callable[[], None] = lambda: None,
        on_shortage: Callable[[], None] = lambda: None,
    ) -> None:
        self.memory = memory
        self.costs_s: deque[float] = deque(maxlen=_COSTS_KEPT)
        self._slots, self._on_nan = SlotPool(memory, on_shortage), on_nan
        self._encodings, self._of_models = EncodingCache(), ModelIndex()
        self._copy: _PendingCopy | None = None
        self._checker: threading.Thread | None = None
        self._in_thread: _PendingCopy | None = None  # from when the thread copies a part of it, to the next update
        self._streams: dict[torch.device, torch.Stream] = {}
        self._may_overlap = True
        self._non_finite: set[str] | None = None
        self._refused: set[str] = set()
        self._process = dataclasses.asdict(ProcessId.current())
        self._warn_once = WarnOnce("The check of a snapshot")

    @property
    def has_slots(self) -> bool:
        return bool(self._slots)

    @property
    def _is_large(self) -> bool:
        return self._slots.layout.size > _MAX_INLINE_CHECK_BYTES

    @property
    def usual_cost_s(self) -> float:
        """The median time that the last few snapshots took. A single stall says nothing of the next."""
        return sorted(self.costs_s)[(len(self.costs_s) - 1) // 2] if self.costs_s else 0

    @property
    def busy(self) -> bool:
        """Whether a snapshot is still being copied or checked."""
        return self._copy is not None or (self._checker is not None and self._checker.is_alive())

    def take(
        self,
        state: State,
        step: int,
        *,
        exact: bool,
        overlap: bool,
        hold: bool = False,
        thorough: bool = False,
        part: RankPart | None = None,
        disk: PersistState = PersistState.NOT_ASKED,
    ) -> Sequence[str]:
        """Start a snapshot, unless no slot can be had. Return the notes on objects that it has to leave out.

        With `overlap` the caller promises that the weights will not change before `before_update`, so they are copied
        beside the forward pass. With `hold` the snapshot counts only after `release`. With `thorough`, for a snapshot
        that may be the last, every byte of the frozen tensors is checked.
        """
        self.wait()
        started = time.perf_counter()
        index = TensorIndex(inventory := Inventory(state, self._encodings.encode), self._of_models)
        self._of_models = index.of_models
        frozen_at = self._slots.frozen.select(index)
        frozen = {name: index.tensors.pop(at) for name, at in frozen_at.items()}
        index.tensors = {at: tensor.detach() for at, tensor in index.tensors.items()}  # `.data` may be replaced.
        if (writer := self._slots.claim(index.tensors, frozen, thorough=thorough)) is None:
            return inventory.failures
        if not (is_limited := address_space_is_limited()):
            started += self._slots.setup_s
        manifest: dict[str, Any] = {
            "step": step,
            **inventory.verdict(exact=exact),
            "created": time.time(),
            "process": self._process,
        }
        copy = _PendingCopy(writer, manifest | ({"part": vars(part)} if part else {}), index, hold, disk, frozen_at)
        overlap = overlap and self._may_overlap and self._slots.may_page_lock and not is_limited
        starts_at_once = not hold and all(tensor.is_cpu for tensor in index.tensors.values())
        if overlap and self._is_large and starts_at_once:
            copy.left_to_thread = sorted(index.of_torch_optimizers)
        try:
            self._start(copy, index.changed_only_by_update if overlap else set())
        except BaseException:
            writer.slot.unlock()
            raise
        copy.spent_s, self._copy = time.perf_counter() - started, copy
        self.poll()
        return inventory.failures

    def pin(self, step: int | None) -> None:
        """Keep the newest snapshot up to `step` from being overwritten. None ends that."""
        self._slots.pin(step)

    def accept_non_finite(self) -> None:
        """Let later snapshots count although they hold what the last one was refused for."""
        if self._refused and self._non_finite is not None:
            self._non_finite, self._refused = self._non_finite | self._refused, set()

    def release(self) -> None:
        """Let a snapshot that was taken with `hold` count."""
        if self._copy:
            self._copy.held = False
            self.poll()

    def abandon_held(self) -> bool:
        """Drop a snapshot that was taken with `hold`, and return whether there was one."""
        held = self._copy is not None and self._copy.held
        if held:
            self.before_update()
            self._drop()
        return held

    def before_update(self) -> None:
        """Wait for the copy before the weights change. For a copy from a device, only the device waits."""
        self._confirm_thread()
        self._slots.let_go_of_emptied()
        if copy := self._copy:
            torn = self._torn(copy) or bool(copy.left_to_thread)  # An interrupt has kept the thread from starting.
            for device, _, done in copy.events:
                backend_of(device).current_stream(device).wait_event(done)
            copy.versions = {}
            if torn:
                self._drop()

    def poll(self) -> None:
        """Check and commit the pending copy if the device has finished it."""
        copy = self._copy
        if copy is None or copy.held or not all(done.query() for _, _, done in copy.events):
            return
        if self._torn(copy):
            self._drop()
            return
        self._copy, copy.index.tensors = None, {index: copy.index.tensors[index] for index in copy.left_to_thread}
        copy.versions = {index: copy.versions[index] for index in copy.left_to_thread}
        copy.spent_s += max((start.elapsed_time(done) / 1000 for _, start, done in copy.events), default=0)
        if self._is_large and not address_space_is_limited():
            self._checker = threading.Thread(target=self._commit, args=(copy,), name="relight-snapshot")
            self._in_thread = copy if copy.left_to_thread else None
            self._checker.start()
        else:
            self._commit(copy)

    def finish_copy(self) -> None:
        """Wait for the device, so that the pending copy counts though no step may come for a long time."""
        for _, _, done in self._copy.events if self._copy and not self._copy.held else ():
            done.synchronize()
        self.poll()

    def wait(self, *, for_device: bool = True) -> None:
        """Wait until the last snapshot has been committed or dropped. Without `for_device`, drop a pending copy."""
        try:
            self.finish_copy() if for_device else self.poll()
        finally:
            if self._copy:
                self._drop()
            if self._checker:
                self._checker.join()
            self._confirm_thread()

    def close(self) -> None:
        """Give the memory back, and with it the snapshots."""
        self.wait()
        self._slots.close()

    def _start(self, copy: _PendingCopy, overlappable: set[int]) -> None:
        """Copy the tensors on the host, and queue the copies of the rest: the `overlappable` on a side stream."""
        tensors = copy.index.tensors
        for device, indices in indices_by("device", tensors).items():
            if device.type == "cpu":
                copy.versions.update((index, compat.version(tensors[index])) for index in copy.left_to_thread)
                copy.writer.copy([index for index in indices if index not in copy.versions], tensors)
                continue
            backend = backend_of(device)
            main = backend.current_stream(device)
            if device not in self._streams:
                self._streams[device] = backend.Stream(device)
            side, overlapped = self._streams[device], [index for index in indices if index in overlappable]
            start, done = (backend.Event(enable_timing=True) for _ in range(2))
            start.record(main)
            # The forward pass changes buffers, so those go ahead of it, in its own stream.
            copy.writer.copy([index for index in indices if index not in overlappable], tensors)
            side.wait_stream(main)
            with on_stream(side):
                copy.writer.copy(overlapped, tensors)
            done.record(side)
            copy.events.append((device, start, done))
            copy.versions.update((index, compat.version(tensors[index])) for index in overlapped)

    def _torn(self, copy: _PendingCopy) -> bool:
        """Return whether the script has written to a tensor during its copy. If so, no later copy overlaps."""
        torn = any(compat.version(copy.index.tensors[index]) != seen for index, seen in copy.versions.items())
        self._may_overlap &= not torn
        return torn

    def _drop(self) -> None:
        if copy := self._copy:
            self._copy = None
            self._slots.leave(copy.writer)

    def _commit(self, copy: _PendingCopy) -> None:
        """Mark the slot as valid, unless a tensor has turned non-finite since the last snapshot."""
        started, slot, layout, frozen = time.perf_counter(), copy.writer.slot, self._slots.layout, self._slots.frozen
        try:
            with self._warn_once:
                if not self._copy_the_rest(copy):
                    return
                # Infinity is at home in a mask, an observer or Adam's second moment, but not in a weight.
                everywhere = {copy.frozen_at[name]: has_nan for name, has_nan in frozen.non_finite().items()}
                everywhere |= copy.writer.non_finite()
                found = {index: nan for index, nan in everywhere.items() if index in copy.index.vital}
                names = {copy.index.names[index] for index, nan in found.items() if nan or index in copy.index.weights}
                if self._non_finite is not None and (new := names - self._non_finite):
                    self._refused = new
                    self._on_nan()
                    return
                self._non_finite = names
                if with_nan := sorted(copy.index.names[index] for index, nan in found.items() if nan):
                    copy.manifest["notes"].append(f"Beware: there is NaN in {listed(with_nan)}.")
                locations = {copy.frozen_at[name]: location for name, location in frozen.locations().items()}
                copy.manifest["objects"] = copy.index.describe_at(layout.locations | locations)
                sequence = 1 + max(other.sequence for other in self.memory.slots)
                slot.commit(sequence, json.dumps(copy.manifest).encode(), layout.size, copy.disk)
        finally:
            self._slots.leave(copy.writer)
            self.costs_s.append(copy.spent_s + time.perf_counter() - started)

    def _copy_the_rest(self, copy: _PendingCopy) -> bool:
        """Copy what was left to the thread, and return whether the script has left it alone meanwhile."""
        try:
            copy.writer.copy(copy.left_to_thread, copy.index.tensors)
            return not self._torn(copy)
        finally:
            for alias in copy.index.tensors.values():  # It goes on counting the writes, without holding the memory.
                alias.data = alias.new_empty(0)
            copy.is_read.set()

    def _confirm_thread(self) -> None:
        """Wait for the thread's copy, and take the snapshot back if the script has written to those tensors.

        torch counts a write only at its end, so the thread cannot see one that is under way.
        """
        if (copy := self._in_thread) is None or self._checker is None:
            return
        if self._checker.is_alive():
            copy.is_read.wait()
        self._in_thread = None
        if self._torn(copy):
            self._checker.join()
            with copy.writer.slot.held():
                copy.writer.slot.invalidate()
