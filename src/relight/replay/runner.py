"""The trainer's side of `relight replay`: getting to the failing step, and checking every op in it."""

import json
import os
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.data import default_collate

from relight.attribution.incidents import IncidentBuilder, at_line
from relight.attribution.samples import comes_from
from relight.guard.gate.gate import Gate
from relight.incidents.incident import Incident
from relight.loop.data.batches import Batch, loop_name
from relight.loop.data.prefetchers import current_prefetch_style
from relight.loop.history import TrainingHistory
from relight.loop.listener import LoopListener
from relight.loop.tracker import LoopTracker
from relight.record.checkpoint.manifest import list_checkpoints
from relight.record.config import RunConfig
from relight.record.events.reader import read_run_state
from relight.record.events.writer import EventWriter
from relight.record.failed_batch import RANDOM_STATE, FailedBatch, read_failed_batch
from relight.record.folder import RunFolder
from relight.replay.bisect import bisect_batch
from relight.replay.cpu_mode import force_cpu, stop_compiling
from relight.replay.nan_trace import NanTrace
from relight.replay.write_protect import protect_files
from relight.replay.write_trace import WriteTrace
from relight.state.checkpoint_reader import CheckpointReader
from relight.state.discovery import find_state
from relight.state.serialize.tensors import load_file
from relight.supervisor.replay import incident_to_replay
from relight.torch_utils import compat, loader_compat
from relight.torch_utils.callsite import current_site
from relight.torch_utils.loader_compat import LoaderIterator
from relight.torch_utils.patching import wrap
from relight.torch_utils.tree import leaves_of, path_name
from relight.torch_utils.variables import named_objects
from relight.util.errors import RecordError
from relight.util.format import samples_named
from relight.util.patches import Patch


class Replay(LoopListener):
    """Leads the script to the failing step of the run that `config` names, checks that step, and ends the process.

    With a recorded batch, the script's first fetch gets that batch and the saved weights, once in each of several
    forks. Without one, the script trains up to the step: from its last snapshot if it has a `Run`, else from the start.
    """

    def __init__(
        self, gate: Gate, loop: LoopTracker, builder: IncidentBuilder, events: EventWriter, config: RunConfig
    ) -> None:
        self._gate, self._loop, self._builder, self._events = gate, loop, builder, events
        self.original = RunFolder(Path(str(config.replay_of)))
        run_state = read_run_state(self.original)
        incident = incident_to_replay(run_state)
        assert incident
        self._incident, self.step = incident, incident.step or 0
        batch = read_failed_batch(self.original) if config.replay_batch else None
        of_this_start = [saved for saved in list_checkpoints(self.original)[0] if run_state.started <= saved.created]
        self._checkpoint = next((saved for saved in of_this_start if saved.step <= self.step), None)
        # A NaN depends on the very weights; a bad index rarely does.
        fits = self._checkpoint and (self._checkpoint.step == self.step or incident.cause != "non-finite")
        usable = batch and batch.step == self.step and (batch.keys is not None or set(batch.tensors) - {RANDOM_STATE})
        self.batch = batch if usable and fits else None
        self.forking = False
        self._trace: NanTrace | None = None
        self._writes: WriteTrace | None = None
        self._answer: int | None = None  # in a trial's fork, the pipe to its parent
        self._stepped = self._looked_ahead = False
        self._undo = ExitStack()
        force_cpu(self._undo, run_state.device, trains_up_to_step=self.batch is None)
        wrap(self._undo, Patch.NEXT_BATCH, self._around_batch)
        wrap(self._undo, Patch.BACKWARD, self._around_backward)
        protect_files(self._undo, events.folder.path)
        loop.add_listeners(self)
        self.on_resume(loop.step)

    def end(self, incident: Incident | None) -> None:
        """End the process with this result, if the script has got as far as the failing step."""
        if self._trace:
            self._conclude(incident)

    def on_resume(self, step: int) -> None:
        if self.batch is None and self._trace is None and step == self.step:
            self._start_checking()

    def on_batch(self, step: int, batch: Batch) -> None:
        if self._stepped:
            self._conclude(None)

    def on_before_update(self, step: int) -> None:
        self._check([parameter.grad for parameter in self._loop.models.parameters if parameter.grad is not None])

    def on_step(self, step: int, loss: float) -> None:
        if self._trace is None:
            self.on_resume(step)
            return
        self._check(self._loop.models.parameters)
        if self._stepped or len(self._loop.models.optimizers) == 1:
            self._conclude(None)
        self._stepped = True  # The step's other optimizers are still to come.

    def _start_checking(self) -> NanTrace:
        self._gate.set_policy("stop")
        stop_compiling()
        self._trace = self._undo.enter_context(NanTrace())
        if self._incident.cause == "in-place-autograd":  # Last, so that it does not see the other trace's own ops.
            self._writes = WriteTrace().begin(self._undo)
        return self._trace

    def _around_backward(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._check(compat.tensors_in(args[:1], kwargs.get("tensors")))
        original(*args, **kwargs)
        if self._writes and (saved := self._writes.overwritten) and saved.write:
            site = current_site()
            failed = at_line(Incident(cause=self._incident.cause, phase="backward"), site.file, site.line)
            self._conclude(self._builder.with_write(failed, saved.tensor, saved.site, *saved.write))
        if not compat.in_backward():
            self.on_before_update(self._loop.step)

    def _check(self, tensors: list[Tensor]) -> None:
        """Conclude with the origin of the first non-finite tensor, if the failing step has begun and there is one."""
        if self._trace and (origin := self._trace.first_origin(tensors)):
            self._trace.paused = True
            self._conclude(self._builder.of_nan_origin(origin))

    def _conclude(self, incident: Incident | None) -> NoReturn:
        """Hand the result to the trial's parent or to the event log, and end the process."""
        if incident:
            incident = replace(incident, step=self.step, action="stopped")
        if self._answer is not None:
            with open(self._answer, "w") as pipe:
                json.dump(incident and incident.to_json(), pipe)
        else:
            if incident:
                self._events.incident(incident)
            self._events.ended("finished", None)
        os._exit(0)

    # With a recorded batch

    def _around_batch(self, original: Callable[[LoaderIterator], Any], iterator: LoaderIterator) -> Any:
        """Run the trials at the training loop's first fetch. This returns only in their forks, with their batch."""
        if self.batch is None or loop_name(iterator) != self.batch.loop:
            return original(iterator)
        if self._trace and current_prefetch_style().ahead and not self._looked_ahead:
            self._looked_ahead = True
            raise StopIteration  # Only then does a prefetcher hand on the recorded batch that it holds.
        if self._trace:
            self._check(self._loop.models.parameters)
            self._conclude(None)
        self._load_weights()
        fetcher = loader_compat.fetcher_of(iterator)
        template = original(iterator) if fetcher is None or self.batch.keys is None else None
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # A fork may end the loader's workers.
        try:
            self._narrow_down(self.batch.keys, fetcher and fetcher.dataset)
        except _InTrial as trial:
            rows = trial.rows
        return self._batch_of(self.batch, rows, fetcher, template)

    def _load_weights(self) -> None:
        assert self._checkpoint
        source, models = CheckpointReader.of_checkpoint(self._checkpoint), self._loop.models
        models.search()
        has_model = False
        for named in find_state(self._loop, TrainingHistory(self._loop), named_objects()):
            with suppress(RecordError):
                objects = {named.variable or named.name: named.obj}
                source.load(objects, source.match(objects))
                has_model |= isinstance(named.obj, torch.nn.Module)
        if not has_model:
            sys.exit(f"relight: the script's model no longer fits {source.where}")
        self._loop.set_step(self.step)

    def _narrow_down(self, keys: Any, dataset: object) -> NoReturn:
        """Try the whole batch, then bisect it down to the samples that fail in the same way, and conclude."""
        found = self._trial(None)
        if found is None or keys is None or self._writes:
            self._conclude(found)
        samples = keys if isinstance(keys, list) else [keys]
        rows = bisect_batch(len(samples), lambda rows: _is_same(self._trial(rows), found))
        if not rows and self._incident.samples_exact and self._incident.phase == "data":
            self._conclude(self._incident)  # A sample that does not fit the others fails only beside them.
        failing = sorted({samples[row] for row in rows}) if rows else samples
        detail = f"The batch held {samples_named(samples)}."
        if rows and len(rows) < len(samples):
            detail = f"{comes_from(failing, dataset)}; the rest of the batch passes."
        self._conclude(replace(found, samples=failing, samples_exact=bool(rows)).with_details(detail))

    def _trial(self, rows: list[int] | None) -> Incident | None:
        """Return how the step fails with these rows, or with all. In its fork this raises `_InTrial` instead."""
        reader, writer = os.pipe()
        self.forking = True
        child = os.fork()
        self.forking = False
        if not child:
            self._answer = writer
            torch.set_num_threads(1)  # OpenMP's threads did not come along.
            raise _InTrial(rows)
        os.close(writer)
        with open(reader) as pipe:
            answer = pipe.readline()
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if code < 0:
            summary = f"On the CPU too, the process crashes with {signal.Signals(-code).name}."
            return Incident(cause="killed", summary=summary)
        fields = json.loads(answer or "null")
        return fields and Incident.from_json(fields)

    def _batch_of(self, batch: FailedBatch, rows: list[int] | None, fetcher: Any, template: Any) -> Any:
        """Fetch the rows anew for their structure, and fill in the recorded values, with any random augmentation."""
        trace = self._start_checking()  # The fault may be the dataset's.
        trace.paused = True
        keys = batch.keys if rows is None else [batch.keys[row] for row in rows]
        data = fetcher.fetch(keys) if template is None else template
        recorded = load_file(self.original.failed_tensors) if batch.tensors else {}
        for path, leaf in leaves_of(data).items():
            values = recorded.get(path_name(path))
            if values is not None and rows is not None:
                values = values[rows] if fetcher.collate_fn is default_collate else None
            if values is not None and values.dtype == leaf.dtype:
                leaf.data = values.clone()
        if RANDOM_STATE in recorded:
            torch.set_rng_state(recorded[RANDOM_STATE].clone())
        trace.paused = False
        return data


class _InTrial(Exception):
    """Unwinds the bisection in a trial's fork, so that the script goes on with these rows."""

    def __init__(self, rows: list[int] | None) -> None:
        self.rows = rows


def _is_same(found: Incident | None, first: Incident) -> bool:
    return found is not None and all(getattr(found, name) == getattr(first, name) for name in ("cause", "op", "line"))
