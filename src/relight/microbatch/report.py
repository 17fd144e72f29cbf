"""What `run.backward` tells the user."""

import math
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.utils.data import default_collate

from relight.attribution.incidents import IncidentBuilder
from relight.guard import errors
from relight.incidents.incident import Incident
from relight.loop.tracker import LoopTracker
from relight.memory.monitor import MemoryMonitor
from relight.memory.oom.oom_context import cause_of
from relight.microbatch.slicing import CannotSplit, UnknownReduction
from relight.record.events.writer import EventWriter
from relight.record.microbatch_hint import write_microbatch_hint
from relight.report.reporter import Reporter
from relight.torch_utils.distributed import own_rank
from relight.torch_utils.modules import modules_in
from relight.util.console import say
from relight.util.errors import reason
from relight.util.format import counted

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_GIVE_A_WEIGHT = (
    "If a weighted mean of the pieces' losses is what you want, pass weight= to run.backward: a function of the piece, "
    "such as lambda x, y: (y != -100).sum() or lambda x, y: len(x)."
)


def batch_norms_in(loop: LoopTracker) -> list[nn.Module]:
    """Return the batch norm layers that use the batch's own statistics."""
    modules = (module for model in (*loop.models.roots, *loop.models.with_buffers()) for module in modules_in(model))
    return [norm for norm in modules if isinstance(norm, _BATCH_NORMS) and (norm.training or norm.running_mean is None)]


@dataclass
class SplitReport:
    """Builds the incidents and warnings of `run.backward`."""

    loop: LoopTracker
    events: EventWriter
    builder: IncidentBuilder
    monitor: MemoryMonitor
    reporter: Reporter
    _looked_for_batch_norm: bool = False

    def in_brief(self, error: Exception) -> Incident:
        return replace(self.builder.of_exception(error), cause=cause_of(error), advice=[])

    def in_full(self, error: Exception, *, can_halve: bool = True) -> Incident:
        """Return the incident with a breakdown of the memory."""
        return self.monitor.explain(error, in_run_backward=True, can_halve=can_halve)

    def split(self, failure: Incident, rows: int, count: int) -> None:
        size = ("at most " if rows % count else "") + counted(math.ceil(rows / count), "row")
        summary = f"The batch of {rows} did not fit, so it was taken in {count} pieces of {size}."
        self.reporter.report(replace(failure, action="split", summary=f"{summary} Later ones will be too."))

    def warn_of_batch_norm(self) -> None:
        if not self._looked_for_batch_norm:
            self._looked_for_batch_norm = True
            if found := batch_norms_in(self.loop):
                say(
                    f"relight: {type(found[0]).__name__} takes its statistics from each piece, so a split batch does "
                    "not train quite like a whole one. GroupNorm and LayerNorm are not affected."
                )

    def refusal(self, why: CannotSplit, failure: Incident | None) -> torch.OutOfMemoryError:
        """Return the error to raise for a batch that cannot be split."""
        incident = failure or Incident(cause="gpu-out-of-memory", step=self.loop.step, rank=own_rank())
        summary = f"The batch does not fit, and run.backward cannot split it: {why}."
        cure = [_GIVE_A_WEIGHT] if isinstance(why, UnknownReduction) else []
        incident = replace(incident, summary=summary, advice=[*cure, *incident.advice] or ["Use a smaller batch."])
        error = torch.OutOfMemoryError(" ".join([summary, *cure]))
        errors.add_facts(error, incident)
        return error

    def one_sample(self, error: Exception, row: int, rows: int) -> None:
        """Attach an incident to the error that names the row or sample that does not fit alone."""
        incident, batch = self.in_full(error, can_halve=False), self.loop.batches.latest
        which = f"row {row} of the batch"
        samples = batch.samples if batch and batch.samples else []
        # Any other collate function may sort its rows.
        if batch and len(samples) == rows and (rows == 1 or batch.fetcher.collate_fn is default_collate):
            incident = replace(incident, samples=[samples[row]], samples_exact=True)
            which = f"sample {samples[row]} of the dataset"
        incident = replace(incident, summary=f"Even alone, {which} does not fit.\n{incident.summary}")
        errors.add_facts(error, incident.with_advice("If that sample is unusually large, shorten it or leave it out."))

    def rank_ends(self, error: Exception, size: int, count: int) -> None:
        """Attach an incident to an error that ends this rank, and have the next attempt use `count` micro-batches."""
        incident = self.in_full(error, can_halve=False)
        try:
            write_microbatch_hint(self.events.folder, own_rank(), count)
            after = f"When the run is started again, it takes each batch in {count} pieces."
        except OSError as problem:
            after = f"A note to use smaller pieces could not be written: {reason(problem)}."
        why = "The other ranks are already in this pass, so this one cannot try again alone."
        errors.add_facts(error, replace(incident, size=size, summary=f"{incident.summary}\n{why} {after}"))
