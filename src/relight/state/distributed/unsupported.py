"""Recognising state of which a rank holds only a share that relight cannot put together."""

import sys
from collections.abc import Sequence

from torch import nn
from torch.optim import Optimizer

from relight.torch_utils.distributed import FSDP1, is_fully_sharded
from relight.torch_utils.modules import modules_in, parameters_in, parameters_of

_ZERO = "it is sharded by DeepSpeed ZeRO; use the engine's save_checkpoint"
_ZERO_REDUNDANCY = "it is sharded by ZeroRedundancyOptimizer"


def refusals(objects: Sequence[object]) -> dict[int, str]:
    """Return, by id, why models and optimizers cannot be saved. Their tensors look whole, so a save would be untrue."""
    refused: dict[int, str] = {}
    whole, scheme = set[int](), None
    for model in (obj for obj in objects if isinstance(obj, nn.Module)):
        weights = parameters_in(model)
        marks = {mark for weight in weights for mark in vars(weight)}
        if any(map(is_fully_sharded, modules_in(model))):
            scheme = refused[id(model)] = FSDP1
        elif "ds_id" in marks:  # stage 3
            scheme = refused[id(model)] = _ZERO
        else:
            scheme = _ZERO if "_hp_mapping" in marks else scheme  # Stages 1 and 2 shard only the optimizer.
            whole.update(map(id, weights))
    sharding = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", ())
    for optimizer in (obj for obj in objects if isinstance(obj, Optimizer)):
        if scheme and not whole.issuperset(map(id, parameters_of(optimizer))):
            refused[id(optimizer)] = scheme
        elif isinstance(optimizer, sharding):
            refused |= dict.fromkeys((id(optimizer), id(vars(optimizer).get("optim"))), _ZERO_REDUNDANCY)
    return refused
