"""The end of a notebook's cell: checking what it left open, explaining its error, and taking a snapshot."""

import gc
import threading
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from types import TracebackType
from typing import Any

import torch
from torch import Tensor

from relight.guard.errors import BadBatchError, incident_in, shows_incident
from relight.incidents.causes.catalogue import cause_named
from relight.incidents.exceptions import incident_of_exception
from relight.incidents.incident import Incident
from relight.runtime.wiring import Training
from relight.torch_utils.callsite import cell_name
from relight.torch_utils.cuda import may_sync
from relight.torch_utils.devices import device_fault
from relight.torch_utils.variables import expression_for, is_history
from relight.util.errors import chain_of
from relight.util.format import listed


@dataclass(frozen=True, kw_only=True)
class CellResult:
    """What the user is to be told at the end of a cell."""

    incidents: Sequence[Incident] = ()
    shown: Incident | None = None  # the incident that the traceback has already shown in full
    notes: Sequence[str] = ()
    fault: BaseException | None = None  # the error that every call to the device now raises
    main_model: str | None = None  # an expression for the main model, if that has to be restored
    traceback_cut: bool = False

    @property
    def has_non_finite_weights(self) -> bool:
        return any(incident.has_non_finite_weights for incident in self.incidents)


class CellHooks:
    """Brings the training to rest at the end of each cell, which may come anywhere in a step."""

    def __init__(self, training: Training, variables: dict[str, Any]) -> None:
        self._training, self._variables = training, variables
        self._loop, self._gate, self._checkpointer = training.loop, training.gate, training.checkpointer
        # An optimizer that is older than the extension may have a day's training behind it.
        self._step_seen = None if self._loop.models.any_optimizer() else 0
        self.restored_at: int | None = None

    @property
    def trains_elsewhere(self) -> bool:
        """Whether the training runs in another thread, which goes on while cells begin and end."""
        others = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}
        return self._loop.thread in others

    def count_earlier_steps(self) -> None:
        """Take the step count from the optimizers' state. A restore would take step 0 for untrained weights."""
        states = [state for optimizer in self._loop.models.optimizers for state in islice(optimizer.state.values(), 1)]
        with suppress(TypeError, ValueError, AttributeError):
            self._loop.set_step(max((int(state.get("step", 0)) for state in states), default=0))

    def restored(self, step: int) -> None:
        """Count on from a checkpoint that `relight.restore` has loaded."""
        # If this kernel has trained, a new snapshot has to replace that of the old weights. Otherwise none is needed.
        self._step_seen = self.restored_at = None if self._loop.step else step
        self._checkpointer.schedule.start_from(self.restored_at)
        self._loop.set_step(max(step, self._loop.step))

    @may_sync
    def unraised_error(self) -> BaseException | None:
        """Return the error to fail a cell with that raised none: a device fault, a bad index, or NaN weights."""
        if fault := device_fault(wait=True):
            return fault
        try:
            self._gate.flush(at_end_of_cell=True)
            if self._snapshot() and self._gate.weights.due and (incident := self._gate.weights.check()):
                self._gate.stop(incident)
        except BadBatchError as error:
            return error
        return None

    @may_sync
    def end(self, error: BaseException | None) -> CellResult:
        """Explain the cell's error, take a snapshot, and let go of the cell's data."""
        result = self._explain(error) if error else CellResult()
        if result.fault or result.has_non_finite_weights:
            state = self._checkpointer.provider.everything().objects
            result = replace(result, main_model=expression_for(state[0].obj, self._variables) if state else None)
        if result.fault:
            return result
        if result.has_non_finite_weights:
            self._checkpointer.release_run()
            self._loop.models.set_non_finite_aside()
        elif error:
            self._snapshot()
        self._loop.end_cell(keep_batch=error is None)
        if error and any(cause_named(incident.cause).out_of_memory for incident in result.incidents):
            _cut_traceback(error)
            return replace(result, traceback_cut=True, notes=self._after_out_of_memory())
        return result

    def _explain(self, error: BaseException) -> CellResult:
        """Explain an error that relight knows something about. Most are typos, and get no word from it."""
        chain: list[BaseException] = [link for link in chain_of(error) if isinstance(link, Exception)]
        fault, violation = device_fault(wait=True), None
        with suppress(torch.AcceleratorError):
            violation = self._gate.pending_violation()
        from_guard = any(map(incident_in, chain))
        is_known = from_guard or any(incident_of_exception(link).cause != "exception" for link in chain[:1])
        if not (is_known or violation or fault):
            return CellResult()
        shown = incident_in(chain[0]) if chain and shows_incident(chain[0]) else None
        found = self._training.explain(chain or ([fault] if fault else []))
        incidents = [incident for incident in found if incident.cause != "exception" or fault]
        if violation and not fault:
            self._gate.mark_reported(violation)
        notes = ["The weights are unharmed. Fix the cause and train on."] if violation or from_guard else []
        return CellResult(incidents=incidents, shown=shown, notes=notes, fault=fault)

    def _snapshot(self) -> bool:
        """Take a snapshot if the cell has trained, and return whether it has."""
        self._checkpointer.release_run()
        has_trained, self._step_seen = self._loop.step != self._step_seen, self._loop.step
        with suppress(torch.AcceleratorError):
            self._checkpointer.snapshot_between_cells(has_trained=has_trained)
            return has_trained
        return False

    def _after_out_of_memory(self) -> list[str]:
        """Free the failed step's tensors, and return notes on that and on the variables that still hold a graph."""
        gc.collect()
        notes = ["The failed step's tensors were freed from the traceback, so %debug cannot enter it."]
        tensors = [(name, value) for name, value in list(self._variables.items()) if issubclass(type(value), Tensor)]
        if holders := [name for name, tensor in tensors if tensor.grad_fn is not None and not is_history(name)]:
            notes.append(f"A graph may still be held by {listed(holders)}: del {', '.join(holders)}")
        return notes


def _cut_traceback(error: BaseException) -> None:
    """Cut each traceback down to the cell's own line. A cleared frame would still hold its closure and `f_locals`."""
    for link in chain_of(error):
        whole, link.__traceback__ = link.__traceback__, None
        for frame, line in traceback.walk_tb(whole):
            if frame.f_code.co_name == "<module>" and cell_name(frame.f_code.co_filename):
                link.__traceback__ = TracebackType(None, frame, frame.f_lasti, line)
                break
        traceback.clear_frames(whole)
