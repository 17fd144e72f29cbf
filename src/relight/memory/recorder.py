"""Writing a row for each step. What is slow to read is read about once a second."""

import math
import time

import torch

from relight.guard.loop import Loop
from relight.guard.ranks import own_rank
from relight.memory.device import Capacity, devices_in_use, read_capacity, read_counters
from relight.memory.host import OwnMemory, Surroundings, read_surroundings
from relight.record.console import say
from relight.record.errors import RecordError, reason
from relight.record.journal import Journal
from relight.record.steps import Row, StepWriter

_SHORTEST_PAUSE_S = 1.0
_SHARE_OF_TIME = 0.001
_FIRST_STEPS = 3  # The optimizer's state and the snapshots' slots arrive in these.


class Recorder:
    def __init__(self, loop: Loop, journal: Journal) -> None:
        self.devices: list[torch.device] = []
        self._loop, self._journal = loop, journal
        self._own: OwnMemory | None = None
        self._writer: StepWriter | None = None
        self._writing = True
        self._surroundings, self._capacity = Surroundings(), Capacity()
        self._rows = 0
        self._next_look = 0.0
        self._last_step_at = math.nan

    def add_step(self) -> Row:
        now = time.monotonic()
        self._rows += 1
        if now >= self._next_look or self._rows <= _FIRST_STEPS:
            self._look_around(now)
        self._own = self._own or OwnMemory()
        around = self._surroundings
        row = Row(
            self._loop.steps.count,
            1,
            time.time(),
            now - self._last_step_at,
            self._loop.gate.window.loss,
            *read_counters(self.devices),
            self._capacity.limit,
            self._own.read() + around.shared,
            around.workers,
            around.limit,
            around.cgroup_used,
            around.cgroup_cache,
        )
        self._last_step_at = now
        if self._writing:
            self._write(row)
        return row

    def close(self) -> None:
        for each in (self._own, self._writer):
            if each:
                each.close()
        self._own = self._writer = None

    def _look_around(self, now: float) -> None:
        started = time.thread_time()  # Not the clock: a stall of the machine says nothing of the cost.
        self.devices = devices_in_use(self._loop.models.parameters)
        self._surroundings, self._capacity = read_surroundings(), read_capacity(self.devices)
        self._next_look = now + max(_SHORTEST_PAUSE_S, (time.thread_time() - started) / _SHARE_OF_TIME)

    def _write(self, row: Row) -> None:
        try:
            if self._writer is None or self._writer.folder is not self._journal.folder:
                if self._writer:
                    self._writer.close()
                self._writer = StepWriter(self._journal.folder, own_rank())
            self._writer.add(row)
        except (OSError, RecordError) as error:
            self._writing = False
            say(f"relight: cannot record the steps ({reason(error)}). The run goes on.")
