"""Deciding which rank saves what."""

import dataclasses
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from relight.loop.models import ModelRegistry
from relight.record.checkpoint.manifest import LOOPS, POSITION, is_of_unmodified
from relight.record.checkpoint.shards import RankPart
from relight.record.rank_info import RankInfo
from relight.state.serialize import zero
from relight.state.serialize.objects import NamedObject
from relight.state.serialize.sharding import is_split
from relight.torch_utils import dist_compat, distributed
from relight.torch_utils.modules import is_torchs_own, modules_in, parameters_in, parameters_of, unwrap_optimizer
from relight.util.errors import RecordError


def part_of(state: Sequence[NamedObject], rank_info: RankInfo | None, moment: str | None) -> RankPart | None:
    """Return this rank's part of a checkpoint, or None if rank 0 holds all of it. Raises RecordError.

    `moment` tells which parts belong together, and is the same on all ranks. Without one the position in the data
    serves: under Join, ranks at the same position have taken different numbers of steps.
    """
    positions = {named.name: named.obj for named in state if named.name in (POSITION, LOOPS)}
    sharded = any(is_split(weight) for named in state for weight in _parameters(named.obj))
    sharded |= any(zero.is_partitioned(unwrap_optimizer(named.obj)) for named in state)
    if sharded and rank_info is None:
        raise RecordError("the state is sharded across ranks that were not started by `relight run` or torchrun.")
    if rank_info is None or rank_info.size == 1 or not (sharded or positions):
        return None
    if moment is None and (position := positions.get(POSITION)):
        moment = ".".join(map(str, (*position["place"], position["pass"]["consumed"] if position["pass"] else "")))
    name, is_whole = f"{rank_info.attempt_name}-{moment}", is_of_unmodified(positions) and not sharded
    return RankPart(name=name, rank=rank_info.rank, size=rank_info.size, first_has_weights=is_whole)


def without_replicas(state: Sequence[NamedObject], models: ModelRegistry) -> list[NamedObject]:
    """Leave out what rank 0 saves for all: replicated parameters, and torch's optimizers' state for DDP's."""
    weights = [weight for ddp in world_wide_ddp(models) for weight in dist_compat.reduced_parameters(ddp)]
    tensors = list(weights)
    for named in state:
        if isinstance(named.obj, Optimizer) and is_torchs_own(named.obj):
            values = (value for weight in weights for value in named.obj.state.get(weight, {}).values())
            tensors += [value for value in values if type(value) is Tensor]
    addresses = frozenset(tensor.data_ptr() for tensor in tensors if not tensor.is_sparse and tensor.numel())
    # An engine's master weights are this rank's own, though they may lie where a parameter does.
    of_models = addresses | {weight.data_ptr() for weight in zero.replicated_weights(models) if weight.numel()}
    return [
        dataclasses.replace(named, kept_elsewhere=of_models if isinstance(named.obj, nn.Module) else addresses)
        for named in state
    ]


def world_wide_ddp(models: ModelRegistry) -> list[DistributedDataParallel]:
    """Return the DDP models that span all ranks, less those with a communication hook, whose replicas may differ."""
    modules = (module for root in models.roots for module in modules_in(root))
    found = (module for module in modules if isinstance(module, DistributedDataParallel))
    size = distributed.world_size()
    return [ddp for ddp in found if ddp.process_group.size() == size and not dist_compat.has_comm_hook(ddp)]


def _parameters(obj: object) -> list[Tensor]:
    if isinstance(obj, Optimizer):
        return parameters_of(obj)
    return parameters_in(obj) if isinstance(obj, nn.Module) else []
