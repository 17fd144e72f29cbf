"""Recognising state of which a rank holds only a share that relight cannot put together."""

from collections.abc import Sequence

from torch import nn
from torch.optim import Optimizer

from relight.loop.engine_optimizer import EngineOptimizer
from relight.torch_utils import deepspeed_compat, dist_compat
from relight.torch_utils.distributed import FSDP1, is_fsdp1, is_zero_redundancy
from relight.torch_utils.modules import modules_in, one_of_each_class, parameters_in, parameters_of, stand_in_for

_NO_ENGINE = "it is sharded by DeepSpeed ZeRO, through no engine that relight knows"
_OUT_OF_REACH = "DeepSpeed keeps it on NVMe or quantised; use the engine's save_checkpoint"
_TOO_EARLY = "DeepSpeed has taken it over; make the relight.Run after deepspeed.initialize"
_OVERLAPPED = "it is a ZeroRedundancyOptimizer with overlap_with_ddp"


def refusals(objects: Sequence[object]) -> dict[int, str]:
    """Return, by id, why models and optimizers cannot be saved. Their tensors look whole, so a save would be untrue."""
    refused: dict[int, str] = {}
    models, scheme = [obj for obj in objects if isinstance(obj, nn.Module)], None
    for model in models:
        weights = parameters_in(model) if deepspeed_compat.engine_class() else []
        if any(map(is_fsdp1, one_of_each_class(modules_in(model)))):
            scheme = refused[id(model)] = FSDP1
        elif not all(map(deepspeed_compat.is_in_memory, filter(deepspeed_compat.is_partitioned, weights))):
            scheme = refused[id(model)] = _OUT_OF_REACH
        elif any(map(deepspeed_compat.is_under_zero, weights)):
            scheme = _NO_ENGINE
    saved = {id(weight) for model in models if scheme and id(model) not in refused for weight in parameters_in(model)}
    for optimizer in (obj for obj in objects if isinstance(obj, Optimizer)):
        if isinstance(optimizer, EngineOptimizer):
            if scheme == _OUT_OF_REACH or deepspeed_compat.is_swapped(optimizer.engine):
                refused[id(optimizer)] = _OUT_OF_REACH
        elif isinstance(owner := stand_in_for(optimizer), EngineOptimizer) and owner.engine.optimizer is not optimizer:
            refused[id(optimizer)] = _TOO_EARLY
        elif scheme and not saved.issuperset(map(id, parameters_of(optimizer))):
            refused[id(optimizer)] = scheme
        elif is_zero_redundancy(optimizer) and dist_compat.steps_in_backward(optimizer):
            refused[id(optimizer)] = _OVERLAPPED
    return refused
