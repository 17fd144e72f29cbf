"""Snapshots: copies of the state in shared memory. One counts only once it is whole and has not turned non-finite."""

import dataclasses
import json
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from relight.diagnose.cgroup import free_host_memory
from relight.guard import torch_private
from relight.guard.faults import Forgiving
from relight.record.console import say
from relight.record.errors import reason
from relight.record.parts import Part
from relight.record.process import Process
from relight.record.slots import Disk, SharedMemory
from relight.report.wording import size
from relight.state.inventory import Inventory
from relight.state.objects import Saved
from relight.state.slot_writer import Layout, SlotWriter, signature_of

_SHARE_OF_FREE_MEMORY = 0.5
_COSTS_KEPT = 3
_CHECKED_IN_LINE_BYTES = 16 << 20


@dataclass(kw_only=True)
class _Copy:
    """A snapshot on its way into a slot."""

    writer: SlotWriter
    manifest: dict[str, Any]
    names: list[str]
    tensors: list[Tensor]  # held, so that the device does not reuse their memory while it is read
    weights: set[int]
    vital: set[int]
    held: bool
    disk: Disk
    spent_s: float = 0.0
    events: list[tuple[torch.device, torch.Event, torch.Event]] = field(default_factory=list)
    versions: dict[int, int] = field(default_factory=dict)  # of those that a side stream reads


class Snapshots:
    def __init__(self, memory: SharedMemory, on_spoiled: Callable[[str], None] = lambda _: None) -> None:
        self.memory = memory
        self.costs_s: deque[float] = deque(maxlen=_COSTS_KEPT)
        self._writers = [SlotWriter(slot) for slot in memory.slots]
        self._on_spoiled = on_spoiled
        self._layout: Layout | None = None
        self._copy: _Copy | None = None
        self._checker: threading.Thread | None = None
        self._streams: dict[torch.device, torch.Stream] = {}
        self._may_overlap = True
        self._non_finite: set[str] | None = None
        self._process = dataclasses.asdict(Process.current())
        self._forgiving = Forgiving("The check of a snapshot")

    @property
    def has_slots(self) -> bool:
        return bool(self._writers)

    @property
    def usual_cost_s(self) -> float:
        """One stall says nothing of the next."""
        return sorted(self.costs_s)[(len(self.costs_s) - 1) // 2] if self.costs_s else 0

    @property
    def busy(self) -> bool:
        return self._copy is not None or (self._checker is not None and self._checker.is_alive())

    def take(
        self,
        state: Sequence[Saved],
        step: int,
        *,
        exact: bool,
        overlap: bool,
        hold: bool = False,
        part: Part | None = None,
        disk: Disk = Disk.NOT_ASKED,
    ) -> None:
        """`overlap`: the weights will not change before `before_update`. `hold`: it counts only after `release`."""
        self.wait()
        started = time.perf_counter()
        inventory = Inventory(state)
        gathered_s = time.perf_counter() - started
        writer = self._claim_slot(inventory.tensors)
        if writer is None or writer.layout is None:
            return
        started = time.perf_counter() - gathered_s  # Reserving the memory is not a cost that recurs.
        manifest = {"step": step, "exact": exact, "created": time.time(), "process": self._process}
        manifest |= {"notes": inventory.notes, "objects": inventory.placed(writer.layout.places)}
        manifest |= {"part": vars(part)} if part else {}
        copy = _Copy(
            writer=writer,
            manifest=manifest,
            names=inventory.names,
            tensors=inventory.tensors,
            weights=inventory.weights,
            vital=inventory.vital,
            held=hold,
            disk=disk,
        )
        try:
            self._start(copy, inventory.quiet if overlap and self._may_overlap else set())
        except BaseException:
            writer.slot.unlock()
            raise
        copy.spent_s, self._copy = time.perf_counter() - started, copy
        self.poll()

    def release(self) -> None:
        if self._copy:
            self._copy.held = False
            self.poll()

    def abandon_held(self) -> bool:
        held = self._copy is not None and self._copy.held
        if held:
            self.before_update()
            self._drop()
        return held

    def before_update(self) -> None:
        """Makes the device, not the host, wait for the copy."""
        if copy := self._copy:
            torn = self._torn(copy)
            for device, _, done in copy.events:
                torch.accelerator.current_stream(device).wait_event(done)
            copy.versions = {}
            if torn:
                self._drop()

    def poll(self) -> None:
        copy = self._copy
        if copy is None or copy.held or not all(done.query() for _, _, done in copy.events):
            return
        if self._torn(copy):
            self._drop()
            return
        self._copy, copy.tensors = None, []
        copy.spent_s += max((start.elapsed_time(done) / 1000 for _, start, done in copy.events), default=0)
        if copy.writer.layout and copy.writer.layout.size > _CHECKED_IN_LINE_BYTES:
            self._checker = threading.Thread(target=self._commit, args=(copy,), name="relight-snapshot")
            self._checker.start()
        else:
            self._commit(copy)

    def wait(self) -> None:
        """Until the last snapshot counts, or never will."""
        try:
            for _, _, done in self._copy.events if self._copy and not self._copy.held else ():
                done.synchronize()
            self.poll()
        finally:
            if self._copy:
                self._drop()
            if self._checker:
                self._checker.join()

    def close(self) -> None:
        """Give the memory back, and with it the snapshots."""
        self.wait()
        while self._writers:
            self._writers.pop().release()

    def _start(self, copy: _Copy, quiet: set[int]) -> None:
        by_device: dict[torch.device, list[int]] = {}
        for position, tensor in enumerate(copy.tensors):
            by_device.setdefault(tensor.device, []).append(position)
        for device, positions in by_device.items():
            if device.type == "cpu":
                copy.writer.copy(positions, copy.tensors)
                continue
            main = torch.accelerator.current_stream(device)
            if device not in self._streams:
                self._streams[device] = torch.Stream(device)
            side, aside = self._streams[device], [position for position in positions if position in quiet]
            start, done = (torch.Event(device, enable_timing=True) for _ in range(2))
            start.record(main)
            # The forward pass changes buffers, so those go ahead of it, in its own stream.
            copy.writer.copy([position for position in positions if position not in quiet], copy.tensors)
            side.wait_stream(main)
            with side:
                copy.writer.copy(aside, copy.tensors)
            done.record(side)
            copy.events.append((device, start, done))
            copy.versions.update((position, torch_private.version(copy.tensors[position])) for position in aside)

    def _torn(self, copy: _Copy) -> bool:
        """A script that changes its weights between updates gets its later snapshots without overlap."""
        torn = any(torch_private.version(copy.tensors[position]) != seen for position, seen in copy.versions.items())
        self._may_overlap &= not torn
        return torn

    def _drop(self) -> None:
        if copy := self._copy:
            self._copy = None
            copy.writer.slot.unlock()

    def _commit(self, copy: _Copy) -> None:
        started, slot = time.perf_counter(), copy.writer.slot
        try:
            with self._forgiving:
                copy.writer.land()
                # Infinity is at home in a mask, an observer or Adam's second moment, but not in a weight.
                found = {each: nan for each, nan in copy.writer.non_finite().items() if each in copy.vital}
                spoiled = {copy.names[position] for position, nan in found.items() if nan or position in copy.weights}
                if self._non_finite is not None and (new := spoiled - self._non_finite):
                    self._on_spoiled(min(new))
                    return
                self._non_finite = spoiled
                assert copy.writer.layout
                sequence = 1 + max(each.sequence for each in self.memory.slots)
                slot.commit(sequence, json.dumps(copy.manifest).encode(), copy.writer.layout.size, copy.disk)
        finally:
            slot.unlock()
            self.costs_s.append(copy.spent_s + time.perf_counter() - started)

    def _claim_slot(self, tensors: list[Tensor]) -> SlotWriter | None:
        """The older slot, locked and marked not valid; the newer if the older is to be written to disk."""
        if self._layout is None or self._layout.signature != signature_of(tensors):
            self._layout = Layout(tensors)
            self._fit_into_memory(self._layout.size)
        for writer in sorted(self._writers, key=lambda each: (each.slot.disk is Disk.WANTED, each.slot.sequence)):
            if not writer.slot.lock(wait=len(self._writers) == 1):
                continue
            try:
                writer.slot.invalidate()
                writer.arrange(self._layout, tensors)
            except OSError as error:
                self._give_up(writer, f"{size(self._layout.size)} of shared memory cannot be had ({reason(error)})")
                return self._claim_slot(tensors)
            return writer
        return None

    def _fit_into_memory(self, needed: int) -> None:
        room = (
            free_host_memory() / _ranks_on_this_host() + sum(writer.slot.size for writer in self._writers)
        ) * _SHARE_OF_FREE_MEMORY
        while len(self._writers) * needed > room:
            older = min(self._writers, key=lambda each: each.slot.sequence)
            older.slot.lock(wait=True)
            self._give_up(older, f"a snapshot takes {size(needed)}, and the host can spare {size(room)}")

    def _give_up(self, writer: SlotWriter, why: str) -> None:
        self._writers.remove(writer)
        writer.release()
        writer.slot.unlock()
        if self._writers:
            say(f"relight: {why}. One snapshot is kept in memory, not two: a fault in a copy falls back on the disk.")
        else:
            say(f"relight: {why}. None is kept in memory: training pauses every few minutes to write one to disk.")


def _ranks_on_this_host() -> int:
    """They all see the same free memory, and reserve their slots at the same moment."""
    count = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(int(count), 1) if count.isdecimal() else 1
