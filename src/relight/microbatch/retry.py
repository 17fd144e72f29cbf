"""Trying one batch again in smaller micro-batches, until it fits or cannot be cut further."""

import gc
import math
import sys
from dataclasses import dataclass, field

import torch
from torch import Tensor

from relight.incidents.incident import Incident
from relight.loop.tracker import LoopTracker
from relight.memory.oom.oom_context import is_out_of_memory
from relight.microbatch.loss_graph import CompiledLoss
from relight.microbatch.passes import Passes
from relight.microbatch.report import SplitReport, batch_norms_in
from relight.microbatch.size_search import BatchSizeSearch
from relight.microbatch.slicing import BatchSlicer, CannotSplit
from relight.microbatch.sum_or_mean import is_a_sum
from relight.torch_utils import compat
from relight.torch_utils.tree import tensors_of


@dataclass
class LossCache:
    """What earlier batches have shown about one `compute_loss`."""

    search: BatchSizeSearch = field(default_factory=BatchSizeSearch)
    is_a_sum: bool | None = None
    eager: bool = False  # Its graph can be read only when it is not compiled.


@dataclass(frozen=True, kw_only=True)
class InitialSplit:
    """How a rank cuts every batch, before any has failed."""

    count: int = 1  # of micro-batches; more if the rank ran out of memory before a restart
    lockstep: bool = False  # Every pass holds collectives, so all ranks have to make the same passes.


class Retries:
    """Decides into how many micro-batches one batch is cut, and what follows when an attempt runs out of memory."""

    def __init__(
        self, loop: LoopTracker, passes: Passes, cache: LossCache, initial: InitialSplit, report: SplitReport
    ) -> None:
        self._loop, self._passes, self._cache, self._initial, self._report = loop, passes, cache, initial, report
        self._tensors = tensors_of(passes.batch)
        self._elements = max(1, sum(tensor.numel() for tensor in self._tensors))
        self._versions, self._step = list(map(compat.version, self._tensors)), loop.step
        self._count = 1  # of micro-batches in the present attempt
        self._failure: Incident | None = None  # the first OOM
        self._is_news = False  # whether that has lowered the limit, of which the user is told
        self._has_collected_all = False
        self._whole_only: CannotSplit | None = None  # why the batch cannot be cut, while it may yet fit whole

    def until_it_fits(self) -> Tensor:
        search = self._cache.search
        if search.limits(self._elements) and not self._passes.ddp.shared:  # A whole batch may end a rank.
            search.try_larger()
        while (loss := self._try()) is None:
            self._start_again()  # Not in an `except` block, where the error holds the step's tensors.
        search.fitted(self._elements / self._count)
        if self._count > 1:
            if self._failure and self._is_news:
                self._report.split(self._failure, self._slicer().rows, self._count)
            self._report.warn_of_batch_norm()
        return loss

    def _try(self) -> Tensor | None:
        """Return the loss, or None if another attempt should follow."""
        passes = self._passes
        try:
            return self._attempt()
        except CannotSplit as refusal:
            may_go_back = not passes.committed and passes.ddp.may_retry
            if may_go_back and isinstance(refusal, CompiledLoss) and not self._cache.eager:
                self._cache.eager = True
            elif may_go_back and not self._failure:
                self._whole_only = CannotSplit(str(refusal))
            else:
                raise self._report.refusal(refusal, self._failure) from None
        except Exception as error:
            if not is_out_of_memory(error):
                if passes.current is not None and sys.version_info >= (3, 11):
                    error.add_note(f"relight: to save memory, this was a piece of {len(passes.current)} rows.")
                raise
            if not self._plan_retry(error):
                raise
        return None

    def _attempt(self) -> Tensor:
        passes, cache, self._count = self._passes, self._cache, 1
        if self._whole_only or not (cache.search.limits(self._elements) or self._initial.count > 1):
            return passes.whole()
        slicer = self._slicer()
        if self._initial.lockstep:
            self._count = self._initial.count
            return passes.in_lockstep(slicer, self._count)
        self._count = min(slicer.rows, max(cache.search.count_for(slicer.rows, self._elements), self._initial.count))
        if self._count == 1:
            return passes.whole()
        microbatches, passes.eager = slicer.split(self._count), cache.eager
        if cache.is_a_sum is None and passes.weight is None:
            batch_norm = bool(batch_norms_in(self._loop))
            cache.is_a_sum = is_a_sum(passes, slicer, len(microbatches[0]), batch_norm=batch_norm)
            passes.buffers.restore()
            self._check_untouched()
        return passes.in_microbatches(slicer, microbatches, is_a_sum=bool(cache.is_a_sum) and passes.weight is None)

    def _plan_retry(self, error: Exception) -> bool:
        """Return whether smaller micro-batches can be tried. If not, attach the incident to the error."""
        passes, report = self._passes, self._report
        try:
            if self._whole_only:
                raise self._whole_only
            if not self._initial.lockstep:
                passes.check_alone()
            rows = self._slicer().rows
            self._check_untouched()
        except CannotSplit as refusal:
            raise report.refusal(refusal, report.in_full(error)) from None
        size = math.ceil(rows / self._count)
        if size == 1:
            report.one_sample(error, passes.current.start if passes.current else 0, rows)
        elif passes.committed or not passes.ddp.may_retry:
            report.rank_ends(error, size, 2 * self._count)
        else:
            self._failure = self._failure or report.in_brief(error)
            if self._cache.search.failed(size, self._elements * size / rows):
                self._is_news, self._cache.is_a_sum = True, None
            return True
        return False

    def _start_again(self) -> None:
        self._passes.gradients.discard()
        self._passes.buffers.restore()
        if self._failure:
            gc.collect(1 if self._has_collected_all else 2)  # A full collection can take a second.
            self._has_collected_all = True
            if compat.allocator_is_ready():
                torch.accelerator.empty_cache()

    def _slicer(self) -> BatchSlicer:
        slicer, batch = BatchSlicer(self._passes.batch), self._loop.batches.latest
        samples = len(batch.samples or ()) if batch else 0
        shapes = [tensor.shape for tensor in self._tensors if tensor.ndim]
        if 1 < samples != slicer.rows and shapes and all(shape[1:2] == (samples,) for shape in shapes):
            raise CannotSplit("its samples seem to lie along the second dimension. Put them first")
        return slicer

    def _check_untouched(self) -> None:
        if list(map(compat.version, self._tensors)) != self._versions:
            raise CannotSplit("compute_loss changes it in place, so it cannot be used a second time")
        if self._loop.step != self._step:
            raise CannotSplit("an optimizer has already stepped in the middle of it")
