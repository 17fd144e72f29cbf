"""`run.backward`: what it keeps from batch to batch, and how a batch is presented to the gate."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from relight.guard.gate import consensus
from relight.guard.gate.rollback import BufferBackup
from relight.loop.tracker import LoopTracker
from relight.microbatch.ddp import DdpSync
from relight.microbatch.grad_stash import GradStash
from relight.microbatch.passes import Passes, Weight
from relight.microbatch.report import SplitReport
from relight.microbatch.retry import InitialSplit, LossCache, Retries
from relight.record.events.writer import EventWriter
from relight.record.microbatch_hint import read_microbatch_hint
from relight.state.serialize.sharding import is_distributed
from relight.torch_utils import compat
from relight.torch_utils.distributed import is_fsdp1, own_rank, world_size
from relight.torch_utils.modules import distinct, modules_in, parameters_in, parameters_of
from relight.torch_utils.tree import map_leaves, tensors_of


class MicroBatcher:
    """Runs a batch's forward and backward pass, in micro-batches if memory runs out."""

    def __init__(self, loop: LoopTracker, events: EventWriter, report: SplitReport, models: list[nn.Module]) -> None:
        self._loop, self._events, self._report, self._models = loop, events, report, models
        self._caches: dict[object, LossCache] = defaultdict(LossCache)
        self._buffers = BufferBackup()

    def backward(
        self, compute_loss: Callable[..., Tensor], batch: tuple[Any, ...], weight: Weight, scaler: Any
    ) -> Tensor:
        if not callable(compute_loss):
            raise TypeError("run.backward takes a function that computes the loss, and then the batch to call it with")
        if not (weight is None or callable(weight) or isinstance(weight, Tensor)):
            raise TypeError("run.backward: weight must be a function of the batch, or a tensor with a row for each row")
        batch, upstream = _cut_from_graphs(batch)
        gradients = GradStash(self._leaves(batch))
        ddp, initial = DdpSync(), self._initial
        passes = Passes(compute_loss, batch, weight, scaler, gradients, self._buffers, ddp, committed=initial.lockstep)
        self._buffers.save(self._loop.models.with_buffers())
        retries = Retries(self._loop, passes, self._caches[_cache_key(compute_loss)], initial, self._report)
        with self._loop.as_one_backward(keep_earlier=gradients.any_earlier()) as losses:
            try:
                with ddp.following():
                    loss = retries.until_it_fits()
            except BaseException:
                gradients.discard()
                raise
            gradients.join()
            if reached := [(source, leaf.grad) for source, leaf in upstream if leaf.grad is not None]:
                torch.autograd.backward([source for source, _ in reached], [gradient for _, gradient in reached])
            total = compat.local_part(loss).reshape(()).clone()
            losses.append(total if scaler is None else scaler.scale(total))
        return loss

    def _leaves(self, batch: tuple[Any, ...]) -> list[Tensor]:
        """Return the tensors whose gradients a failed attempt must leave as they were."""
        weights = (
            self._loop.parameters
            or self._loop.models.parameters
            or [weight for model in self._models for weight in parameters_in(model)]
        )
        return distinct([leaf for leaf in (*weights, *tensors_of(batch)) if leaf.requires_grad])

    @functools.cached_property
    def _initial(self) -> InitialSplit:
        if world_size() == 1:
            return InitialSplit()
        models, count = self._loop.models, read_microbatch_hint(self._events.folder, own_rank())
        models.search()
        modules = [module for root in models.roots for module in modules_in(root)]
        exchanges = any(isinstance(module, nn.SyncBatchNorm) or is_fsdp1(module) for module in modules)
        for optimizer in models.optimizers:
            is_sharded = any(map(is_distributed, parameters_of(optimizer)))
            if (exchanges or is_sharded) and (groups := consensus.groups_sharing(optimizer, models)):
                return InitialSplit(count=_max_over_ranks(count, groups), lockstep=True)
        return InitialSplit(count=count)


def _max_over_ranks(count: int, groups: "list[dist.ProcessGroup]") -> int:
    """Return the largest count that any rank has noted. The ranks may not share a disk."""
    for group in groups:
        counts = [0] * group.size()
        dist.all_gather_object(counts, count, group)
        count = max(counts)
    return count


def _cache_key(function: Any) -> object:
    """Return a key that stays the same for a lambda that is made anew in every step."""
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__code__", type(function))


def _cut_from_graphs(batch: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[tuple[Tensor, Tensor]]]:
    """Replace each input that has a graph by a leaf, so that its graph is run through only once, at the end.

    Returns the new batch, and each such input with its leaf.
    """
    upstream = []

    def cut(obj: object) -> object:
        if not isinstance(obj, Tensor) or obj.grad_fn is None:
            return obj
        upstream.append((obj, obj.detach().requires_grad_()))
        return upstream[-1][1]

    return map_leaves(cut, batch) if any(tensor.grad_fn for tensor in tensors_of(batch)) else batch, upstream
