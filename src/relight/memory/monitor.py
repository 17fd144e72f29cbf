"""Watching the memory of a training loop."""

from collections.abc import Callable
from dataclasses import replace

from relight.attribution.incidents import IncidentBuilder
from relight.incidents.incident import Incident
from relight.loop.data.batches import Batch
from relight.loop.listener import LoopListener
from relight.loop.tracker import LoopTracker
from relight.memory.host import host_room, reserve
from relight.memory.leaks.finder import Leak, LeakFinder
from relight.memory.leaks.warning import warning_for
from relight.memory.oom.breakdown import breakdown_of
from relight.memory.oom.oom_context import cause_of, context_of
from relight.memory.oom.report import with_breakdown
from relight.memory.recorder import StepRecorder
from relight.record.switches import is_on
from relight.torch_utils import compat
from relight.torch_utils.modules import in_training_mode
from relight.torch_utils.warn_once import WarnOnce


class MemoryMonitor(LoopListener):
    """Warns of a leak, and explains an allocation that has failed. It listens after the `recorder`."""

    def __init__(
        self, loop: LoopTracker, recorder: StepRecorder, builder: IncidentBuilder, report: Callable[[Incident], object]
    ) -> None:
        self._loop, self._recorder, self._builder, self._report = loop, recorder, builder, report
        self._reserve = reserve()
        self._finders = {
            "device_allocated": LeakFinder("device", loop, self._device_room),
            "host_process": LeakFinder("host", loop, host_room),
            "host_workers": LeakFinder("workers", loop, host_room),
        }
        if not is_on("memory-leak"):
            self._finders = {}
        self._fresh_from = 0  # the first autograd node of the present batch
        self._trained_in_eval_mode: set[int] = set()
        self._warn_once = WarnOnce("Watching the memory")

    def on_batch(self, step: int, batch: Batch) -> None:
        self._fresh_from = compat.next_node_number()

    def on_before_update(self, step: int) -> None:
        self._trained_in_eval_mode = {id(model) for model in self._loop.models.roots if not in_training_mode(model)}

    def on_step(self, step: int, loss: float) -> None:
        with self._warn_once:
            self._fresh_from = compat.next_node_number()
            for column, finder in self._finders.items():
                if (value := getattr(self._recorder.row, column)) > 0 and (leak := finder.add(step, value)):
                    self._warn(leak)
                    break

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

    def _warn(self, leak: Leak) -> None:
        self._finders = {}  # Once is enough, and one leak may show in two measures.
        self._report(warning_for(leak, self._loop.step, self._loop.models.roots))

    def _device_room(self) -> float:
        """Return the bytes left on the device. It is a step's peak that has to fit."""
        row = self._recorder.row
        return row.device_limit - (row.device_peak if row.device_peak <= row.device_limit else row.device_allocated)
