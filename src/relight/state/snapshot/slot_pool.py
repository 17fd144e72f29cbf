"""The slots of a trainer: how many the host's memory allows, and which of them takes the next snapshot."""

import os
import resource
import time
from collections.abc import Callable, Mapping

from torch import Tensor

from relight.record.shm import PersistState, SharedMemory
from relight.state.snapshot.frozen import FrozenTensors
from relight.state.snapshot.slot_writer import SlotLayout, SlotWriter, signature_of
from relight.util import cgroup
from relight.util.cgroup import free_host_memory
from relight.util.console import say
from relight.util.errors import reason
from relight.util.format import format_bytes

_SHARE_OF_FREE_MEMORY = 0.5
_SHARE_OF_A_CGROUP = 1 / 3  # Its limit was chosen for the script, and is enforced by a kill.


class SlotPool:
    """Hands out a slot that is ready for the tensors, and gives slots up when memory is short.

    `on_shortage` is called before that, and may wait until there is more.
    """

    def __init__(self, memory: SharedMemory, on_shortage: Callable[[], None]) -> None:
        self.layout, self.frozen = SlotLayout({}), FrozenTensors(memory)
        self.setup_s = 0.0  # what the latest claim has spent on work that does not recur
        self.may_page_lock = True
        self._memory, self._on_shortage = memory, on_shortage
        self._writers, self._frozen_bytes = [SlotWriter(slot) for slot in memory.slots], 0
        self._pinned: int | None = None  # a slot's sequence number

    def __len__(self) -> int:
        return len(self._writers)

    def pin(self, step: int | None) -> None:
        """Keep the newest snapshot up to `step` in its slot, and take the next ones in the other. None ends that."""
        earlier = (slot for slot in self._memory.newest_first() if slot.sequence and slot.manifest()["step"] <= step)
        self._pinned = None if step is None else next((slot.sequence for slot in earlier), None)

    def leave(self, writer: SlotWriter) -> None:
        """Unlock the slot. Under a limit on the address space, the slots are mapped only while they are filled."""
        writer.slot.unlock()
        for mapped in self._writers if address_space_is_limited() else ():
            mapped.unmap()

    def let_go_of_emptied(self) -> None:
        """Unmap the slots that the checkpoint writer has emptied. Only this process can free their locked pages."""
        for writer in self._writers:
            if writer.is_page_locked and writer.was_emptied:
                writer.unmap()

    def close(self) -> None:
        while self._writers:
            self._release(self._writers[-1])

    def claim(
        self, tensors: Mapping[int, Tensor], frozen: Mapping[str, Tensor], *, thorough: bool
    ) -> SlotWriter | None:
        """Lock and prepare the older slot, or the newer if the older is still to be written to disk."""
        frozen_bytes = sum(tensor.nbytes for tensor in frozen.values())
        if self.layout.signature != signature_of(tensors) or self._frozen_bytes != frozen_bytes:
            self.layout, self._frozen_bytes = SlotLayout(tensors), frozen_bytes
            self._fit_into_memory()
        for writer in sorted(self._writers, key=lambda one: (one.slot.disk is PersistState.WANTED, one.slot.sequence)):
            is_only_one = len(self._writers) == 1
            if (writer.slot.sequence == self._pinned and not is_only_one) or not writer.slot.lock(wait=is_only_one):
                continue
            why = "the host has run short of memory"
            try:
                if not (writer.was_emptied or self.frozen.was_emptied):
                    self._prepare(writer, tensors, frozen, thorough=thorough)
                    return writer
            except OSError as error:
                why = f"{self._size_text} of shared memory cannot be had ({reason(error)})"
            except BaseException:
                writer.slot.unlock()
                raise
            self._give_up_slot(writer, why)
            return self.claim(tensors, frozen, thorough=thorough)
        return None

    def _prepare(
        self, writer: SlotWriter, tensors: Mapping[int, Tensor], frozen: Mapping[str, Tensor], *, thorough: bool
    ) -> None:
        """Invalidate a slot, bring the frozen tensors up to date, and map the slot. Raises OSError."""
        writer.slot.invalidate()
        started, is_first_copy = time.perf_counter(), self.frozen.is_empty
        self.frozen.update(frozen, thorough=thorough)
        started = started if is_first_copy else time.perf_counter()
        writer.arrange(self.layout)
        self._page_lock(writer, tensors)
        self.setup_s = time.perf_counter() - started

    def _page_lock(self, writer: SlotWriter, tensors: Mapping[int, Tensor]) -> None:
        """Lock the slot's pages for a device. If they are scarce, leave them all to the script from now on."""
        device = next((tensor.device for tensor in tensors.values() if not tensor.is_cpu), None)
        if device is None or not self.may_page_lock or writer.page_lock(device):
            return
        self.may_page_lock = False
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
        available = free_host_memory() / _ranks_on_this_host() + self._memory.size
        return available * (_SHARE_OF_A_CGROUP if cgroup.memory().limit_bytes else _SHARE_OF_FREE_MEMORY)

    @property
    def _wanted_bytes(self) -> int:
        return len(self._writers) * self.layout.size + self._frozen_bytes

    @property
    def _size_text(self) -> str:
        return format_bytes(self.layout.size + self._frozen_bytes)

    def _release(self, writer: SlotWriter) -> None:
        self._writers.remove(writer)
        writer.release()
        if not self._writers:
            self.frozen.release()

    def _give_up_slot(self, writer: SlotWriter, why: str) -> None:
        self._release(writer)
        writer.slot.unlock()
        if self._writers:
            say(f"relight: {why}. One snapshot is kept in memory, not two: a fault in a copy falls back on the disk.")
        else:
            say(f"relight: {why}. None is kept in memory: training pauses every few minutes to write one to disk.")


def address_space_is_limited() -> bool:
    return resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY


def _ranks_on_this_host() -> int:
    """Return how many ranks share the host's memory. All see the same free memory, and reserve at the same moment."""
    count = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(int(count), 1) if count.isdecimal() else 1
