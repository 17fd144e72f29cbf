"""Saving and loading what DeepSpeed's ZeRO and torch's ZeroRedundancyOptimizer partition among the ranks."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from relight.loop.engine_optimizer import ENGINE, EngineOptimizer
from relight.loop.models import ModelRegistry
from relight.record.checkpoint.manifest import Checkpoint, ManifestEntry
from relight.torch_utils import deepspeed_compat
from relight.torch_utils.distributed import is_zero_redundancy
from relight.torch_utils.modules import parameters_in, parameters_of, stand_in_for, unwrap_optimizer
from relight.util.format import counted


def with_stand_ins(objects: Mapping[str, Any], *, add_missing: bool = False) -> dict[str, Any]:
    """Return the objects with an engine's stand-in for any form of its optimizer.

    With `add_missing`, an engine that comes without its optimizer brings it along.
    """
    found = dict(objects)
    if not EngineOptimizer.search(objects.values()):
        return found
    for name, obj in objects.items():
        if not isinstance(obj, nn.Module) and isinstance(inner := unwrap_optimizer(obj), EngineOptimizer):
            found[name] = inner
    for name, obj in objects.items() if add_missing else ():
        if (optimizer := stand_in_for(obj)) and all(optimizer is not other for other in found.values()):
            found[f"{name}_optimizer" if "optimizer" in found else "optimizer"] = optimizer
    return found


def is_partitioned(obj: object) -> bool:
    """Return whether this is an optimizer of whose state each rank holds a different part."""
    if isinstance(obj, EngineOptimizer):
        return bool((deepspeed_compat.layout_of(obj.engine) or {}).get("ranks", 1) > 1)
    return is_zero_redundancy(obj) and vars(obj)["world_size"] > 1


def replicated_weights(models: ModelRegistry) -> list[Tensor]:
    """Return the trained parameters that DeepSpeed keeps the same on all ranks."""
    optimizers = [each for each in models.optimizers if isinstance(each, EngineOptimizer)]
    return [
        weight for each in optimizers if deepspeed_compat.has_replicas(each.engine) for weight in parameters_of(each)
    ]


def has_partitioned_weights(model: nn.Module) -> bool:
    return bool(deepspeed_compat.engine_class()) and any(map(deepspeed_compat.is_partitioned, parameters_in(model)))


def load_partitions(present: Mapping[str, Any], state: Mapping[str, Any]) -> dict[str, Any]:
    """Fill a model's partitioned parameters, and return the state in which `load_state_dict` finds them loaded."""
    partitioned = {key: value for key, value in present.items() if deepspeed_compat.is_partitioned(value)}
    for key, parameter in partitioned.items():
        if state[key] is not parameter:  # Shards in memory have been filled in as they were read.
            deepspeed_compat.fill(parameter, state[key])
    return {**state, **{key: parameter.detach() for key, parameter in partitioned.items()}}


def refresh_masters(model: nn.Module) -> None:
    """Tell the engines that train this model that its weights have been loaded."""
    for optimizer in EngineOptimizer.search():
        if not set(map(id, parameters_in(model))).isdisjoint(map(id, parameters_of(optimizer))):
            deepspeed_compat.refresh_masters(optimizer.engine)


def layout_misfit(optimizer: Optimizer, saved_state: object) -> str | None:
    """Return why a state that DeepSpeed has laid out, or one that it has not, does not fit this optimizer."""
    own = saved_state.get(ENGINE) if isinstance(saved_state, dict) else None
    then = own.get("layout") if isinstance(own, dict) else None
    now = deepspeed_compat.layout_of(optimizer.engine) if isinstance(optimizer, EngineOptimizer) else None
    if now == then:
        return None
    before, after = _in_words(then), _in_words(now)
    after = "with other partitions" if after == before else after
    return (
        f"its state was saved {before}, and cannot be loaded {after}. "
        "relight.restore(model=...) loads the weights alone, on any number of ranks"
    )


def _in_words(layout: Mapping[str, Any] | None) -> str:
    if layout is None:
        return "without ZeRO"
    ranks = f" on {counted(layout['ranks'], 'rank')}" if "ranks" in layout else ""
    return f"under DeepSpeed ZeRO {layout['stage']} in {layout['precision']}{ranks}"


def local_state(optimizer: Any) -> dict[str, Any]:
    """Return a ZeroRedundancyOptimizer's state dict with this rank's parameters only. Its own needs all ranks."""
    local = optimizer.optim.state
    state = {index: local[weight] for index, weight in enumerate(parameters_of(optimizer)) if weight in local}
    return {"state": state, "param_groups": Optimizer.state_dict(optimizer)["param_groups"]}


def load_local_state(optimizer: Any, state: Mapping[str, Any]) -> None:
    """Load this rank's parameters from what `local_state` has returned, on one rank or on all together."""
    indices = {id(weight): index for index, weight in enumerate(parameters_of(optimizer))}
    own = [indices[id(weight)] for weight in parameters_of(optimizer.optim)]
    groups = [
        saved | {"params": [indices[id(weight)] for weight in group["params"]]}
        for saved, group in zip(state["param_groups"], optimizer.optim.param_groups, strict=True)
    ]
    for group in groups:
        group.pop("param_names", None)
    moments = {index: state["state"][index] for index in own if index in state["state"]}
    optimizer.optim.load_state_dict({"state": moments, "param_groups": groups})
    pairs = zip(state["param_groups"], optimizer.param_groups, strict=True)
    optimizer.param_groups = [saved | {"params": group["params"]} for saved, group in pairs]


def joined_entries(checkpoint: Checkpoint) -> dict[str, ManifestEntry]:
    """Return each ZeroRedundancyOptimizer's entry with the state of all ranks, for another number of ranks to load."""
    joined = {}
    for name, entry in checkpoint.entries.items():
        if entry.type == "ZeroRedundancyOptimizer":
            trees = (checkpoint.entry_of_rank(name, rank).state["state"] for rank in range(checkpoint.ranks))
            pairs = [pair for tree in trees for pair in tree.get("$dict", ())]
            joined[name] = replace(entry, state=entry.state | {"state": {"$dict": pairs}})
    return joined
