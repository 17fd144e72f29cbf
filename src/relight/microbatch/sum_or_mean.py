"""Finding out, with three small forward passes, whether a loss is a sum or a mean over the rows."""

from contextlib import nullcontext

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from relight.memory.oom.oom_context import is_out_of_memory
from relight.microbatch.passes import Passes
from relight.microbatch.slicing import BatchSlicer, UnknownReduction
from relight.microbatch.weighting import LossProbe, adds_up
from relight.state.serialize.rng import global_randomness, set_global_randomness

_MIN_ROWS = 5  # The parts have to be uneven, and batch norm takes no single row.
_MAX_ROWS = 16


def is_a_sum(passes: Passes, slicer: BatchSlicer, fitting: int, *, batch_norm: bool) -> bool:
    """Return whether the loss is a sum over the rows, and not a mean. Raises UnknownReduction if it is neither.

    A backward pass has room for `fitting` rows. The random number generators are left as they were.
    """
    randomness = global_randomness()
    try:
        sizes = (max(_MIN_ROWS, min(fitting, _MAX_ROWS)), 3, 2)
        for size in dict.fromkeys(min(slicer.rows, size) for size in sizes):
            if batch_norm and size < _MIN_ROWS:
                break
            try:
                with saved_tensors_hooks(_pack_only_numbers, _unpack) if size > fitting else nullcontext():
                    probes = _probes(passes, slicer, size)
            except RuntimeError as error:
                if not passes.ddp.may_retry or not (size > fitting or is_out_of_memory(error)):
                    raise
                continue
            return adds_up(*probes, repeatable=not batch_norm and global_randomness() == randomness)
        probe = passes.probe(slicer, range(fitting))
        if probe.looks_like_a_sum or probe.looks_like_a_mean:
            return probe.looks_like_a_sum
        raise UnknownReduction("there is no room to try whether its loss is a mean or a sum")
    finally:
        set_global_randomness(randomness)


def _probes(passes: Passes, slicer: BatchSlicer, size: int) -> tuple[LossProbe, LossProbe, LossProbe]:
    """Probe two uneven parts and their union, on the first `size` rows that give a loss: some may have no labels."""
    for start in [*range(0, slicer.rows - size, size), slicer.rows - size]:
        both = passes.probe(slicer, range(start, start + size))
        if both.has_loss:
            break
    cut = start + max(size // 3, 2 if size >= _MIN_ROWS else 1)
    return passes.probe(slicer, range(start, cut)), passes.probe(slicer, range(cut, start + size)), both


def _pack_only_numbers(saved: Tensor) -> Tensor | None:
    """Drop what a backward pass would need. A probe only reads the graph, and more rows fit this way."""
    return saved.detach() if saved.numel() <= 1 else None


def _unpack(packed: Tensor | None) -> Tensor:
    if packed is None:
        raise RuntimeError("a probe has no backward pass")
    return packed
