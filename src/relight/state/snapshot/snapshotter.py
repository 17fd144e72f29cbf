"""Taking snapshots: copies of the state in shared memory, which count only once they are whole and checked.

The check for NaN reads the slot, a large one in a thread, so that training waits only for the copy.
"""

import dataclasses
import json
import os
import resource
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from relight.record.checkpoint.shards import RankPart
from relight.record.shm import PersistState, SharedMemory
from relight.state.inventory import Inventory, State
from relight.state.snapshot.encoding_cache import EncodingCache
from relight.state.snapshot.frozen import FrozenTensors
from relight.state.snapshot.slot_writer import SlotLayout, SlotWriter, indices_by, signature_of
from relight.state.snapshot.tensor_index import ModelIndex, TensorIndex
from relight.torch_utils import compat
from relight.torch_utils.devices import backend_of, on_stream
from relight.torch_utils.warn_once import WarnOnce
from relight.util import cgroup
from relight.util.cgroup import free_host_memory
from relight.util.console import say
from relight.util.errors import reason
from relight.util.format import format_bytes, listed
from relight.util.process import ProcessId

_SHARE_OF_FREE_MEMORY = 0.5
_SHARE_OF_A_CGROUP = 1 / 3  # Its limit was chosen for the script, and is enforced by a kill.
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
    non_finite: dict[int, bool]  # of the frozen tensors, each with whether it holds NaN
    spent_s: float = 0.0
    events: list[tuple[torch.device, torch.Event, torch.Event]] = field(default_factory=list)  # start and end
    versions: dict[int, int] = field(default_factory=dict)  # of the tensors that a side stream reads


class Snapshotter:
    """Copies the state into the older slot, checks the copy for NaN, and commits it. Frozen tensors are held apart.

    If a tensor has newly turned non-finite, that snapshot is not committed and `on_nan` is called. Later ones are
    refused too, until `accept_non_finite` says that it is meant. `on_shortage` is called before a slot is given up for
    lack of memory, and may wait until there is more.
    """

    def __init__(
        self,
        memory: SharedMemory,
        on_nan: Callable[[], None] = lambda: None,
        on_shortage: Callable[[], None] = lambda: None,
    ) -> None:
        self.memory = memory
        self.costs_s: deque[float] = deque(maxlen=_COSTS_KEPT)
        self._writers = [SlotWriter(slot) for slot in memory.slots]
        self._frozen, self._frozen_bytes = FrozenTensors(memory), 0
        self._on_nan, self._on_shortage = on_nan, on_shortage
        self._encodings, self._of_models, self._layout = EncodingCache(), ModelIndex(), SlotLayout({})
        self._copy: _PendingCopy | None = None
        self._setup_s = 0.0  # what the latest snapshot has spent on work that does not recur
        self._checker: threading.Thread | None = None
        self._streams: dict[torch.device, torch.Stream] = {}
        self._may_overlap = self._may_page_lock = True
        self._non_finite: set[str] | None = None
        self._refused: set[str] = set()
        self._pinned: int | None = None  # a slot's sequence number
        self._process = dataclasses.asdict(ProcessId.current())
        self._warn_once = WarnOnce("The check of a snapshot")

    @property
    def has_slots(self) -> bool:
        return bool(self._writers)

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
        frozen_at = self._frozen.select(index)
        frozen = {name: index.tensors.pop(at) for name, at in frozen_at.items()}
        self._setup_s = 0.0
        if (writer := self._claim_slot(index.tensors, frozen, thorough=thorough)) is None:
            return inventory.failures
        if not (is_limited := _address_space_is_limited()):
            started += self._setup_s
        manifest: dict[str, Any] = {
            "step": step,
            **inventory.verdict(exact=exact),
            "created": time.time(),
            "process": self._process,
        }
        locations = {frozen_at[name]: location for name, location in self._frozen.locations().items()}
        manifest |= {"objects": index.describe_at(self._layout.locations | locations)}
        manifest |= {"part": vars(part)} if part else {}
        non_finite = {frozen_at[name]: has_nan for name, has_nan in self._frozen.non_finite().items()}
        copy = _PendingCopy(writer, manifest, index, hold, disk, non_finite)
        try:
            self._start(
                copy, index.changed_only_by_update if overlap and self._may_overlap and not is_limited else set()
            )
        except BaseException:
            writer.slot.unlock()
            raise
        copy.spent_s, self._copy = time.perf_counter() - started, copy
        self.poll()
        return inventory.failures

    def pin(self, step: int | None) -> None:
        """Keep the newest snapshot up to `step` in its slot, and take the next ones in the other. None ends that."""
        earlier = (slot for slot in self.memory.newest_first() if slot.sequence and slot.manifest()["step"] <= step)
        self._pinned = None if step is None else next((slot.sequence for slot in earlier), None)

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
        """Make the device, and not the host, wait for the copy before the weights change."""
        for writer in self._writers:
            if writer.is_page_locked and writer.was_emptied:
                writer.unmap()  # Locked pages are freed only by this process.
        if copy := self._copy:
            torn = self._torn(copy)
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
        self._copy, copy.index.tensors = None, {}
        copy.spent_s += max((start.elapsed_time(done) / 1000 for _, start, done in copy.events), default=0)
        if self._layout.size > _MAX_INLINE_CHECK_BYTES and not _address_space_is_limited():
            self._checker = threading.Thread(target=self._commit, args=(copy,), name="relight-snapshot")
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

    def close(self) -> None:
        """Give the memory back, and with it the snapshots."""
        self.wait()
        while self._writers:
            self._release(self._writers[-1])

    def _start(self, copy: _PendingCopy, overlappable: set[int]) -> None:
        """Copy the tensors on the host, and queue the copies of the rest: the `overlappable` on a side stream."""
        tensors = copy.index.tensors
        for device, indices in indices_by("device", tensors).items():
            if device.type == "cpu":
                copy.writer.copy(indices, tensors)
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
            self._leave(copy.writer)

    def _leave(self, writer: SlotWriter) -> None:
        """Unlock the slot. Under a limit on the address space, the slots are mapped only while they are filled."""
        writer.slot.unlock()
        for mapped in self._writers if _address_space_is_limited() else ():
            mapped.unmap()

    def _commit(self, copy: _PendingCopy) -> None:
        """Mark the slot as valid, unless a tensor has turned non-finite since the last snapshot."""
        started, slot = time.perf_counter(), copy.writer.slot
        try:
            with self._warn_once:
                # Infinity is at home in a mask, an observer or Adam's second moment, but not in a weight.
                everywhere = copy.writer.non_finite() | copy.non_finite
                found = {index: nan for index, nan in everywhere.items() if index in copy.index.vital}
                names = {copy.index.names[index] for index, nan in found.items() if nan or index in copy.index.weights}
                if self._non_finite is not None and (new := names - self._non_finite):
                    self._refused = new
                    self._on_nan()
                    return
                self._non_finite = names
                if with_nan := sorted(copy.index.names[index] for index, nan in found.items() if nan):
                    copy.manifest["notes"].append(f"Beware: there is NaN in {listed(with_nan)}.")
                sequence = 1 + max(other.sequence for other in self.memory.slots)
                slot.commit(sequence, json.dumps(copy.manifest).encode(), self._layout.size, copy.disk)
        finally:
            self._leave(copy.writer)
            self.costs_s.append(copy.spent_s + time.perf_counter() - started)

    def _claim_slot(
        self, tensors: Mapping[int, Tensor], frozen: Mapping[str, Tensor], *, thorough: bool
    ) -> SlotWriter | None:
        """Lock and prepare the older slot, or the newer if the older is still to be written to disk."""
        frozen_bytes = sum(tensor.nbytes for tensor in frozen.values())
        if self._layout.signature != signature_of(tensors) or self._frozen_bytes != frozen_bytes:
            self._layout, self._frozen_bytes = SlotLayout(tensors), frozen_bytes
            self._fit_into_memory()
        for writer in sorted(self._writers, key=lambda one: (one.slot.disk is PersistState.WANTED, one.slot.sequence)):
            is_only_one = len(self._writers) == 1
            if (writer.slot.sequence == self._pinned and not is_only_one) or not writer.slot.lock(wait=is_only_one):
                continue
            why = "the host has run short of memory"
            try:
                if not (writer.was_emptied or self._frozen.was_emptied):
                    self._prepare(writer, tensors, frozen, thorough=thorough)
                    return writer
            except OSError as error:
                why = f"{self._size_text} of shared memory cannot be had ({reason(error)})"
            except BaseException:
                writer.slot.unlock()
                raise
            self._give_up_slot(writer, why)
            return self._claim_slot(tensors, frozen, thorough=thorough)
        return None

    def _prepare(
        self, writer: SlotWriter, tensors: Mapping[int, Tensor], frozen: Mapping[str, Tensor], *, thorough: bool
    ) -> None:
        """Invalidate a slot, bring the frozen tensors up to date, and map the slot. Raises OSError."""
        writer.slot.invalidate()
        started, is_first_copy = time.perf_counter(), self._frozen.is_empty
        self._frozen.update(frozen, thorough=thorough)
        started = started if is_first_copy else time.perf_counter()
        writer.arrange(self._layout)
        self._page_lock(writer, tensors)
        self._setup_s = time.perf_counter() - started

    def _page_lock(self, writer: SlotWriter, tensors: Mapping[int, Tensor]) -> None:
        """Lock the slot's pages for a device. If they are scarce, leave them all to the script from now on."""
        device = next((tensor.device for tensor in tensors.values() if not tensor.is_cpu), None)
        if device is None or not self._may_page_lock or writer.page_lock(device):
            return
        self._may_page_lock = self._may_overlap = False
        for other in self._writers:
            other.page_unlock()
        say("relight: pinned memory is scarce here, so snapshots use none. Training pauses while each is copied.")

    def _fit_into_memory(self) -> None:
        """Give up slots, the older first, until the rest fit into this rank's share of the host's free memory."""
        if self._wanted_bytes > (room := self._room()):
            self._on_shortage()
            room = self._room()
        while self._writers and self._wanted_bytes > room:
            older = min(self._writers, key=lambda writer: writer.slot.sequence)
            older.slot.lock(wait=True)
            why = f"a snapshot takes {self._size_text}, and the host can spare {format_bytes(room)}"
            self._give_up_slot(older, why)

    def _room(self) -> float:
        available = free_host_memory() / _ranks_on_this_host() + self.memory.size
        return available * (_SHARE_OF_A_CGROUP if cgroup.memory().limit_bytes else _SHARE_OF_FREE_MEMORY)

    @property
    def _wanted_bytes(self) -> int:
        return len(self._writers) * self._layout.size + self._frozen_bytes

    @property
    def _size_text(self) -> str:
        return format_bytes(self._layout.size + self._frozen_bytes)

    def _release(self, writer: SlotWriter) -> None:
        self._writers.remove(writer)
        writer.release()
        if not self._writers:
            self._frozen.release()

    def _give_up_slot(self, writer: SlotWriter, why: str) -> None:
        self._release(writer)
        writer.slot.unlock()
        if self._writers:
            say(f"relight: {why}. One snapshot is kept in memory, not two: a fault in a copy falls back on the disk.")
        else:
            say(f"relight: {why}. None is kept in memory: training pauses every few minutes to write one to disk.")


def _address_space_is_limited() -> bool:
    return resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY


def _ranks_on_this_host() -> int:
    """Return how many ranks share the host's memory. All see the same free memory, and reserve at the same moment."""
    count = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(int(count), 1) if count.isdecimal() else 1
