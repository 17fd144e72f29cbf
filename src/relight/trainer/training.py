"""The part of the protection that needs torch: the guard, the gate, snapshots, and the account of a failure."""

import dataclasses
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.process import BaseProcess
from types import ModuleType

import torch
from torch.optim import Optimizer

from relight.guard import dist_private, errors
from relight.guard.batches import Batch
from relight.guard.faults import Forgiving
from relight.guard.kernels import install_kernels
from relight.guard.loop import Loop, Observer
from relight.guard.models import instances_of
from relight.guard.patches import wrap
from relight.guard.site import current_site
from relight.memory.failure import is_out_of_memory
from relight.memory.watch import MemoryWatch
from relight.record.incident import Incident
from relight.record.journal import Journal
from relight.record.policy import Policy
from relight.record.slots import SharedMemory
from relight.trainer.exiting import die_of
from relight.trainer.forgotten import Forgotten
from relight.trainer.imports import when_imported
from relight.trainer.notices import Notices
from relight.trainer.rescuing import Rescuer
from relight.trainer.saving import Saver
from relight.trainer.stopping import StopRequest
from relight.trainer.together import Together
from relight.trainer.workers import around_process_start, tie_worker_to_trainer

_UPDATE_WAIT_S = 2.0


class Training(Observer):
    def __init__(
        self,
        journal: Journal,
        policy: Policy,
        notices: Notices,
        memory: SharedMemory,
        *,
        snapshot_every: int | None = None,
        stop_now: Callable[[int], None] = die_of,
    ) -> None:
        self.loop = Loop(policy, notices.report)
        self.saver = Saver(self.loop, journal, memory, snapshot_every)
        self.rescuer = Rescuer(self.loop, journal, self.saver)
        self.stop = StopRequest(stop_now)
        self.memory_watch = MemoryWatch(self.loop, journal, notices.report)
        self.loop.observers += [self.memory_watch, self, self.saver, Forgotten(self.rescuer, journal.rank)]
        self.loop.gate.council.ballot = Together(journal, self.saver, self.stop)
        self._frozen = False
        self.at_finish: Callable[[], None] = lambda: None
        self._journal, self._stop_now = journal, stop_now
        self._main_thread = threading.main_thread().ident
        self._undo = ExitStack()
        try:
            self._install()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Remove every hook."""
        self._undo.close()

    def close_in_child(self, trainer_pid: int) -> None:
        # The death signal comes when the thread that forked has ended, so only the main thread's workers can have it.
        is_worker = current_site().phase == "data" and threading.get_ident() == self._main_thread
        self.close()
        if is_worker:
            tie_worker_to_trainer(trainer_pid)

    def between_batches(self) -> None:
        self._stop_if_asked()

    def fetched(self, batch: Batch) -> None:
        self.stop.note_activity()

    def before_verdict(self) -> None:
        if self._frozen:
            threading.Event().wait()

    def freeze(self) -> None:
        """From another thread, which is to read the weights and then end the process: no update begins from now on."""
        self._frozen, deadline = True, time.monotonic() + _UPDATE_WAIT_S
        while self.loop.updating and time.monotonic() < deadline:
            time.sleep(_UPDATE_WAIT_S / 100)

    def stepped(self) -> None:
        self._journal.stepped(self.loop.steps.count)
        self.stop.install()  # Not before the first step, so that a framework finds the signals free for its own use.
        self.stop.note_activity()
        if not self.loop.batch_driven:
            self._stop_if_asked()

    def finish(self) -> None:
        """Raises if the script has ended on an offence that no update has judged, on NaN weights, or on no training."""
        gate, steps = self.loop.gate, self.loop.steps
        gate.settle()
        if steps.count and steps.skipped >= steps.count and gate.last_skipped:
            note = f"All {steps.count} steps were skipped, so nothing was trained."
            gate.stop(dataclasses.replace(gate.last_skipped, details=[*gate.last_skipped.details, note]))
        if incident := self._spoiled_weights():
            gate.stop(incident)
        self.memory_watch.finish()
        self.at_finish()

    def explain(self, chain: list[BaseException]) -> list[Incident]:
        """The incidents behind an uncaught error and those that it was raised from, root cause first."""
        loop, gate = self.loop, self.loop.gate
        known = [incident for link in chain if (incident := errors.take_incident(link))][:1]
        on_cpu, in_step = loop.raised_on_cpu or (None, False)
        if on_cpu and not known and any("TorchScript" in str(link) for link in chain):
            known = [on_cpu]  # The interpreter raises an exception of its own in the place of ours.
        if chain and not known and is_out_of_memory(chain[0]):
            known = [self.memory_watch.explain(chain[0])]
        incidents = []
        with suppress(torch.AcceleratorError, torch.OutOfMemoryError):
            gate.window.read_ledger()
            if offence := gate.window.offence:  # The value that was swapped in may be what made the script fail.
                gate.window.offence = None
                incidents.append(gate.culprits.of_offence(offence))
            if incidents or (in_step and known == [on_cpu]):
                gate.undo()
            gate.undo_update()
            gate.buffers.restore(only_spoiled=True)
            if not any(each.phase == "optimizer" for each in known):
                incidents[:0] = filter(None, [self._spoiled_weights()])
        incidents += known
        if chain and not known:
            incidents.append(gate.culprits.of_exception(chain[0], loop.steps.count, loop.batches.in_hand()))
        self.rescuer.weights_spoiled = any(
            each.cause == "non-finite" and each.phase == "optimizer" for each in incidents
        )
        return incidents

    def _spoiled_weights(self) -> Incident | None:
        with Forgiving("The last check of the weights"), suppress(torch.OutOfMemoryError):
            return self.loop.gate.spoiled_weights() if self.loop.steps.count else None
        return None

    def _stop_if_asked(self) -> None:
        if self.stop.wanted and self.saver.automatic:
            self._stop_now(self.stop.wanted)

    def _install(self) -> None:
        loop, undo = self.loop, self._undo
        loop.install(undo)
        loop.gate.council.install(undo)
        if self._journal.member:
            dist_private.switch_on_flight_recorder()
        install_kernels(loop, undo)
        self.memory_watch.install(undo)
        wrap(undo, BaseProcess, "start", around_process_start)
        wrap(undo, torch, "save", loop.around_save)
        wrap(undo, torch.serialization, "save", loop.around_save)
        undo.callback(when_imported("safetensors.torch", self._settle_before_safetensors))
        undo.callback(self.stop.uninstall)
        if "torch._dynamo" in sys.modules:  # Making an optimizer imports it, so without it there is none to look for.
            for optimizer in instances_of(Optimizer):
                if "param_groups" in vars(optimizer):
                    loop.adopt(optimizer)

    def _settle_before_safetensors(self, module: ModuleType) -> None:
        wrap(self._undo, module, "save_file", self.loop.around_save)
