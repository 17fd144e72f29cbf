"""Watching the memory of a training loop."""

import math
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from relight.attribution.incidents import IncidentBuilder
from relight.incidents.incident import Incident
from relight.loop.data.batches import Batch
from relight.loop.listener import LoopListener, Verdict
from relight.loop.tracker import LoopTracker
from relight.memory.host import host_room, reserve
from relight.memory.leaks.finder import Leak, LeakFinder
from relight.memory.leaks.warning import warning_for
from relight.memory.oom.breakdown import breakdown_of
from relight.memory.oom.oom_context import cause_of, context_of
from relight.memory.oom.report import with_breakdown
from relight.memory.recorder import Recorder
from relight.record.events.writer import EventWriter
from relight.record.metrics import StepRow
from relight.record.switches import is_on
from relight.torch_utils import compat
from relight.torch_utils.modules import in_training_mode, learning_rate_of
from relight.torch_utils.warn_once import WarnOnce


class MemoryMonitor(LoopListener):
    """Records each step's time, loss and memory, warns of a leak, and explains an allocation that has failed."""

    def __init__(
        self, loop: LoopTracker, events: EventWriter, builder: IncidentBuilder, report: Callable[[Incident], object]
    ) -> None:
        self._loop, self._builder, self._report = loop, builder, report
        self._row, self._reserve = StepRow(0), reserve()
        self._finders = {
            "device_allocated": LeakFinder("device", loop, self._device_room),
            "host_process": LeakFinder("host", loop, host_room),
            "host_workers": LeakFinder("workers", loop, host_room),
        }
        if not is_on("memory-leak"):
            self._finders = {}
        self.on_row: Callable[[StepRow], None] = lambda _: None
        self._row_without_loss: StepRow | None = None
        self._fresh_from = 0  # the first autograd node of the present batch
        self._trained_in_eval_mode: set[int] = set()
        self._recorder = Recorder(loop.models, events)
        self._warn_once = WarnOnce("Watching the memory")

    def on_batch(self, step: int, batch: Batch) -> None:
        self._fresh_from = compat.next_node_number()

    def on_before_update(self, step: int) -> None:
        self._trained_in_eval_mode = {id(model) for model in self._loop.models.roots if not in_training_mode(model)}

    def on_step(self, step: int, loss: float) -> None:
        with self._warn_once:
            self._row = row = self._recorder.measure(
                step, loss, learning_rate_of(self._loop.main_optimizer), self._samples()
            )
            if self._loop.has_open_verdict:
                self._row_without_loss = row
            else:
                self._write(row)
            self._fresh_from = compat.next_node_number()
            for column, finder in self._finders.items():
                if (value := getattr(row, column)) > 0 and (leak := finder.add(step, value)):
                    self._warn(leak)
                    break

    def on_late_verdict(self, verdict: Verdict) -> None:
        if row := self._row_without_loss:
            self._row_without_loss = None
            self._write(row._replace(loss=verdict.loss))

    def explain(self, error: BaseException, *, in_run_backward: bool = False, can_halve: bool = True) -> Incident:
        """Return what took the memory. Call it while the failed allocation's traceback still holds the step."""
        self._reserve = None
        incident = replace(self._builder.of_exception(error), cause=cause_of(error))
        with WarnOnce("The account of the memory"), compat.no_torch_function():
            context = context_of(error, self._loop, self._fresh_from, self._trained_in_eval_mode)
            context = replace(context, in_run_backward=in_run_backward, can_halve=can_halve)
            return with_breakdown(incident, breakdown_of(context, self._loop), context)
        return incident

    def final_check(self) -> None:
        """Warn of a leak that a longer run would have confirmed. For a script that has ended well."""
        with self._warn_once:
            for finder in self._finders.values():
                if leak := finder.final_check(self._loop.step):
                    self._warn(leak)
                    break

    def close(self) -> None:
        self._recorder.close()

    def _write(self, row: StepRow) -> None:
        self._recorder.write(row)
        self.on_row(row)

    def _samples(self) -> float:
        current = self._loop.batches.current
        samples = current[-1].samples if current and not isinstance(current[-1].keys, Tensor) else None
        return hash(tuple(samples)) & 0xFFFFFFFF if samples else math.nan

    def _warn(self, leak: Leak) -> None:
        self._finders = {}  # Once is enough, and one leak may show in two measures.
        self._report(warning_for(leak, self._loop.step, self._loop.models.roots))

    def _device_room(self) -> float:
        """Return the bytes left on the device. It is a step's peak that has to fit."""
        row = self._row
        return row.device_limit - (row.device_peak if row.device_peak <= row.device_limit else row.device_allocated)
