"""Writing a row for each step. What is slow to read is read about once a second."""

import math
import time
from collections.abc import Callable

import psutil
import torch

from relight.loop.listener import LoopListener, Verdict
from relight.loop.tracker import LoopTracker
from relight.memory import host
from relight.memory.device import devices_in_use, read_capacity, read_counters
from relight.record.events.writer import EventWriter
from relight.record.metrics import StepRow, StepWriter
from relight.torch_utils.distributed import own_rank
from relight.torch_utils.modules import learning_rate_of
from relight.util import cgroup
from relight.util.console import say
from relight.util.errors import RecordError, reason

_MIN_PAUSE_S = 1.0
_SHARE_OF_TIME = 0.001
_FIRST_STEPS = 3  # The optimizer's state and the snapshots' slots arrive in these.


class StepRecorder(LoopListener):
    """Measures each step's time, loss and memory, and appends them to the rank's file of steps."""

    def __init__(self, loop: LoopTracker, events: EventWriter, on_row: Callable[[StepRow], None]) -> None:
        self.row = StepRow(0)  # the latest
        self._loop, self._events, self._on_row = loop, events, on_row
        self._awaits_verdict = False
        self._gradient_norm = math.nan
        self._devices: list[torch.device] = []
        self._own: host.OwnMemory | None = None
        self._writer: StepWriter | None = None
        self._writing = True
        self._slow_columns: tuple[float, ...] = ()  # in the order of a row
        self._rows = self._shared_bytes = 0
        self._next_slow_read = 0.0
        self._last_step_at = math.nan

    def on_verdict(self, verdict: Verdict) -> None:
        self._gradient_norm = verdict.gradient_norm

    def on_step(self, step: int, loss: float) -> None:
        self.row, self._awaits_verdict = self._measure(step, loss), self._loop.has_open_verdict
        if not self._awaits_verdict:
            self._write(self.row)

    def on_late_verdict(self, verdict: Verdict) -> None:
        if self._awaits_verdict:
            self._awaits_verdict = False
            self._write(self.row._replace(loss=verdict.loss, gradient_norm=verdict.gradient_norm))

    def _measure(self, step: int, loss: float) -> StepRow:
        now = time.monotonic()
        self._rows += 1
        if now >= self._next_slow_read or self._rows <= _FIRST_STEPS:
            self._read_slow_columns(now)
        self._own = self._own or host.OwnMemory()
        step_s, self._last_step_at = now - self._last_step_at, now
        counters, host_bytes = read_counters(self._devices), self._own.read() + self._shared_bytes
        device_limit, *of_host = self._slow_columns
        of_training = learning_rate_of(self._loop.main_optimizer), self._samples(), self._gradient_norm
        return StepRow._make(
            (step, 1, time.time(), step_s, loss, *counters, device_limit, host_bytes, *of_host, *of_training)
        )

    def _samples(self) -> float:
        current = self._loop.batches.current
        samples = current[-1].samples if current and not isinstance(current[-1].keys, torch.Tensor) else None
        return hash(tuple(samples)) & 0xFFFFFFFF if samples else math.nan

    def close(self) -> None:
        for file in (self._own, self._writer):
            if file:
                file.close()
        self._own = self._writer = None

    def _read_slow_columns(self, now: float) -> None:
        started = time.thread_time()  # Not the clock: a stall of the machine says nothing of the cost.
        self._devices = devices_in_use(self._loop.models.parameters)
        self._shared_bytes, allotted = host.shared_bytes(), cgroup.memory()
        self._slow_columns = (
            read_capacity(self._devices).limit,
            host.worker_bytes(),
            min(allotted.limit_bytes or math.inf, psutil.virtual_memory().total),
            math.nan if allotted.used_bytes is None else allotted.used_bytes,
            math.nan if allotted.cache_bytes is None else allotted.cache_bytes,
        )
        self._next_slow_read = now + max(_MIN_PAUSE_S, (time.thread_time() - started) / _SHARE_OF_TIME)

    def _write(self, row: StepRow) -> None:
        self._on_row(row)
        if not self._writing:
            return
        try:
            if self._writer is None or self._writer.folder is not self._events.folder:
                if self._writer:
                    self._writer.close()
                self._writer = StepWriter(self._events.folder, own_rank())
            self._writer.add(row)
        except (OSError, RecordError) as error:
            self._writing = False
            say(f"relight: cannot record the steps ({reason(error)}). The run goes on.")
