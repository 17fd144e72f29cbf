"""Putting together the parts of the protection that need torch."""

import itertools
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from torch.optim import Optimizer

from relight.guard.errors import take_incident
from relight.guard.ops.kernels import install_kernels
from relight.health.inspector import Inspector
from relight.incidents.exceptions import is_torchscript_error
from relight.incidents.incident import Incident
from relight.loop.engine_optimizer import EngineOptimizer
from relight.loop.history import TrainingHistory
from relight.loop.models import ModelRegistry
from relight.loop.tracker import LoopTracker
from relight.memory.monitor import MemoryMonitor
from relight.memory.oom.oom_context import is_out_of_memory
from relight.memory.recorder import StepRecorder
from relight.record.config import RunConfig
from relight.record.events.writer import EventWriter
from relight.record.shm import SharedMemory
from relight.report.reporter import Reporter
from relight.report.text import not_saved_text
from relight.runtime.batch_notes import BatchNotes
from relight.runtime.checkpointer import Checkpointer
from relight.runtime.divergence import DivergenceWatch
from relight.runtime.earlier_state import EarlierState
from relight.runtime.first_signs import FirstSigns
from relight.runtime.interruptions import Interruptions
from relight.runtime.last_good import LastGoodState
from relight.runtime.last_save import LastSave
from relight.runtime.rank_sync import RankSync
from relight.runtime.resume_check import ResumeCheck
from relight.runtime.script_position import ScriptPosition
from relight.runtime.stalled_device import StalledDevice
from relight.runtime.stop_points import StopPoints
from relight.runtime.threads import ThreadTraining, TrainingThreads
from relight.runtime.torch_hooks import TorchHooks
from relight.runtime.unsaved_warning import UnsavedWarning
from relight.runtime.untracked_state import UntrackedStateWarning
from relight.runtime.workers import let_go_of_gpus, tie_worker_to_trainer
from relight.supervisor.writer import WriterProcess
from relight.torch_utils.callsite import current_site
from relight.torch_utils.cuda import may_sync
from relight.torch_utils.devices import device_fault
from relight.torch_utils.distributed import is_zero_redundancy
from relight.torch_utils.modules import instances_of
from relight.util.shadowing import scripts_modules_hidden


class Training:
    """The loop tracker and everything that listens to it. Making one installs the hooks, and `close` removes them."""

    def __init__(
        self,
        config: RunConfig,
        events: EventWriter,
        reporter: Reporter,
        memory: SharedMemory,
        writer: WriterProcess,
        stop_now: Callable[[int], None],
        on_training: Callable[[], None],
        home: str | None,
    ) -> None:
        self._undo, self._main_thread = ExitStack(), threading.main_thread().ident
        self._reporter = reporter
        loop = LoopTracker(ModelRegistry(), events.stepped)
        self._first_signs = FirstSigns(loop, on_training)
        loop.add_listeners(self._first_signs)
        main = ThreadTraining(loop, config.policy, self._report)
        self.threads = TrainingThreads(main, self._training_of_another_thread)
        self.loop, self.builder, self.gate = loop, main.builder, (gate := main.gate)
        self.history = TrainingHistory(loop)
        self.framework_trainings = itertools.count(1)  # numbers the calls of `fit` and `train`
        self.resume_check = ResumeCheck(events)
        self.recorder = StepRecorder(loop, events, self.resume_check.compare)
        self.monitor = MemoryMonitor(loop, self.recorder, self.builder, reporter.report)
        self.position = position = ScriptPosition(loop, gate, home, lambda: self.checkpointer.declared)
        self.checkpointer: Checkpointer = Checkpointer(
            loop, self.history, gate.weights, events, memory, writer, config, position
        )
        self.last_save = LastSave(self.checkpointer, loop, self.history, gate.weights, events, memory, writer, position)
        self.batch_notes = BatchNotes(events, memory)
        self.stalled_device = StalledDevice()
        self.stop = StopPoints(loop, self.checkpointer, position, stop_now)
        hooks = TorchHooks(self.threads, position, events, self._undo, on_training)
        self._unsaved = UnsavedWarning(loop, self.checkpointer, position, events)
        self.threads.is_pinned = main.by_hand.is_counted_elsewhere = lambda: self.checkpointer.declared
        earlier_state = EarlierState(loop, self.checkpointer, events, memory)
        self._divergence = DivergenceWatch(loop, gate, earlier_state, events, self._report, config)
        self.inspector = Inspector(loop, events, self._report, is_replay=config.replay_of is not None)
        gate.consensus.carry(RankSync(events, self.checkpointer.schedule, self.stop.request, self._divergence))
        gate.keep_good_state = LastGoodState(self.checkpointer, events).keep
        # After the gate, which undoes a bad batch before anything is copied. A step is recorded before it may be the
        # last, and a stop makes a snapshot needless.
        loop.add_listeners(position, self.resume_check)
        loop.add_listeners(hooks, self.history, self.recorder, self.monitor, self.inspector, self._divergence)
        loop.add_listeners(self.stop, self.checkpointer, self.batch_notes)
        loop.add_listeners(UntrackedStateWarning(self.checkpointer, events), self.stalled_device, self._unsaved)
        with ExitStack() as on_error:
            on_error.callback(self.close)
            self._install(hooks)
            on_error.pop_all()

    def close(self) -> None:
        """Remove every hook."""
        self._undo.close()

    def find_earlier_optimizers(self) -> None:
        """Search the heap for those that the script has made before it asked for protection."""
        if "torch._dynamo" in sys.modules:  # Making an optimizer imports it, so without it there is none to look for.
            found = [each for each in instances_of(Optimizer) if "param_groups" in vars(each)]
            parts = {id(vars(each).get("optim")) for each in found if is_zero_redundancy(each)}
            for optimizer in (*found, *EngineOptimizer.search()):
                if id(optimizer) not in parts:
                    self.loop.register_optimizer(optimizer)

    def close_in_child(self, trainer_pid: int) -> bool:
        """Remove every hook in a forked child. Return whether it is a loader's worker, which is tied to the trainer."""
        is_worker = current_site().phase == "data"
        self.close()
        if is_worker:
            self.inspector.in_worker()
        # The death signal comes when the thread that forked has ended, so only the main thread's workers can have it.
        if is_worker and threading.get_ident() == self._main_thread:
            tie_worker_to_trainer(trainer_pid)
            let_go_of_gpus()
        return is_worker

    def watch_interruptions(self, memory: SharedMemory) -> None:
        """Keep track of the signals that a script handles itself. A notebook's kernel has its own use for them."""
        interruptions = Interruptions(self.checkpointer.discovered, memory, self.stop.put_off_interrupt)
        interruptions.install(self._undo)
        self.loop.add_listeners(interruptions)
        self.stop.request.repeat_if_missed(lambda: signal.SIGTERM in memory.signals(), self._undo)

    def set_policies(self, config: RunConfig) -> None:
        self._divergence.response.policy = config.on_divergence
        for training in self.threads.all:
            training.gate.set_policy(config.policy)

    @may_sync
    def finish(self) -> None:
        """Do the last checks of a script that has ended well. Raises if its training turns out to have failed."""
        self.position.close()
        self.loop.notice_update()
        self.loop.settle()
        self.resume_check.finish()
        self._unsaved.note_reason()
        self.inspector.final_check()
        self.gate.final_check()
        self._divergence.final_check()
        self.monitor.final_check()
        if declared := self.checkpointer.declared:
            declared.at_finish()

    @may_sync
    def explain(self, chain: list[BaseException], *, device_waits: bool = False) -> list[Incident]:
        """Return the incidents behind an uncaught error and those that it was raised from, root cause first.

        If the `device_waits` for other ranks, the step's checks have not run on it, and cannot be asked.
        """
        self._unsaved.note_obstacle()
        known = [incident for link in chain if (incident := take_incident(link))][:1]
        training = self.threads.current()
        on_cpu = training.guard.last_cpu_error
        if on_cpu and not known and any(map(is_torchscript_error, chain)):
            known = [on_cpu.incident]
        if not (fault := device_fault()) and not device_waits:
            training.by_hand.count_last_update()
        if chain and not known and not fault and is_out_of_memory(chain[0]):
            known = [self.monitor.explain(chain[0])]
        earlier = (
            []
            if device_waits
            else training.gate.recover(
                step_is_bad=on_cpu is not None and on_cpu.in_training_step and known == [on_cpu.incident],
                check_weights=not any(incident.phase == "optimizer" for incident in known),
            )
        )
        if not fault and not device_waits:
            self._divergence.final_check()
        unknown = (replace(training.builder.of_exception(error, fault), step=self.loop.step) for error in chain[:1])
        found = known or list(unknown)
        # A bad batch that was about to be skipped has no part in another rank's failure, and must not bar a restart.
        if training.gate.policy == "skip" and any(incident.is_secondary for incident in found):
            earlier = [incident for incident in earlier if incident.has_non_finite_weights]
        return earlier + found

    def look_closer(self, incident: Incident, error: BaseException) -> Incident:
        """Return an error's incident with what running the step again in a sandbox shows."""
        if self._divergence.is_blown_up and incident.cause == "non-finite":  # No sample and no op is at fault.
            return incident
        with scripts_modules_hidden():  # A healthy run does not pay for these imports.
            from relight.replay.trials.search import look_closer
            from relight.replay.trials.watches import Failure

        training = self.threads.current()
        failure = Failure(incident=incident, error=error, loop=training.loop, builder=training.builder)
        return look_closer(failure, self.batch_notes.random_at_fetch)

    def _report(self, incident: Incident) -> None:
        self._first_signs.note()
        self._reporter.report(incident)

    def _training_of_another_thread(self) -> ThreadTraining:
        training = ThreadTraining(LoopTracker(self.loop.models, lambda _: None), self.gate.policy, self._report)
        training.loop.add_listeners(self.history)
        training.gate.keep_good_state = lambda live: not_saved_text("another thread's steps are the ones that count.")
        return training

    def _install(self, hooks: TorchHooks) -> None:
        hooks.install()
        install_kernels(self._undo, lambda: self.threads.current().guard)
        self._undo.callback(self.recorder.close)
        self._undo.callback(self.position.close)
        self._undo.callback(self.stop.request.uninstall)
