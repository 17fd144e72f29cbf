"""Every inner name of DeepSpeed's that relight uses, as of its release 0.20. DeepSpeed itself is never imported.

An engine has a basic optimizer, which it mostly wraps: the wrapper hands it flat master weights in place of the model's
parameters, and under ZeRO only this rank's partition of those.
"""

import sys
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

_SCALER = "loss_scaler"
# Objects that describe the partitions for DeepSpeed's converters, and that loading does not read.
_DESCRIPTIONS = ("zero_stage", "param_slice_mappings", "universal_checkpoint_info")


def engine_class() -> Any:
    """Return the class of engines, or no classes if the script has not imported it."""
    return getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", ())


# A parameter under ZeRO 3, which is empty unless it has been gathered


def is_partitioned(tensor: object) -> bool:
    return type(tensor) is not Tensor and isinstance(tensor, Tensor) and "ds_tensor" in vars(tensor)


def is_under_zero(parameter: Tensor) -> bool:
    """Return whether ZeRO has taken the parameter over, in any stage."""
    return "ds_id" in vars(parameter) or "_hp_mapping" in vars(parameter)


def is_in_memory(parameter: Any) -> bool:
    """Return whether the partition holds the parameter's values as they are: neither on NVMe nor quantised."""
    partition = parameter.ds_tensor
    return bool(partition.final_location != "nvme" and partition.dtype == parameter.dtype)


def whole_shape(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor.ds_shape if is_partitioned(tensor) else tensor.shape)


def partition_count(parameter: Any) -> int:
    return dist.get_world_size(parameter.ds_process_group)


def partition_of(parameter: Any) -> tuple[int, Tensor]:
    """Return where this rank's partition begins in the flattened parameter, and its values without the padding."""
    partition = parameter.ds_tensor.detach()
    start = partition.numel() * dist.get_rank(parameter.ds_process_group)
    return start, partition[: max(0, parameter.ds_numel - start)]


def fill(parameter: Any, whole: Tensor) -> None:
    """Give the parameter these values, without the other ranks."""
    start, partition = partition_of(parameter)
    partition.copy_(whole.reshape(-1)[start : start + partition.numel()])
    if parameter.shape == whole.shape:  # A small parameter stays gathered.
        parameter.detach().copy_(whole)


# An engine


def basic_optimizer(engine: Any) -> Optimizer | None:
    """Return the optimizer that does the arithmetic, or None if the engine only infers."""
    if vars(engine).get("basic_optimizer") is None:
        return None
    basic = engine.optimizer if isinstance(engine.optimizer, Optimizer) else engine.optimizer.optimizer
    return basic if isinstance(basic, Optimizer) else None


def parameter_groups(engine: Any) -> list[list[Tensor]]:
    """Return the model's parameters that each group of the basic optimizer stands for."""
    wrapper = engine.optimizer
    if isinstance(wrapper, Optimizer):
        return [group["params"] for group in wrapper.param_groups]
    if not engine.zero_optimization_partition_weights():
        names = ("bit16_groups", "bf16_groups", "fp16_groups")
        return next(list(vars(wrapper)[name]) for name in names if name in vars(wrapper))
    groups: list[list[Tensor]] = [[] for _ in wrapper.optimizer.param_groups]
    for index, parameters in enumerate(wrapper.fp16_groups):
        groups[wrapper.sub_group_to_group_id[index]] += parameters
    return groups


def own_gradients(engine: Any) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Yield the parameters with what this rank has of their gradients. A group's first stands for an offloaded one."""
    wrapper = engine.optimizer
    if not engine.zero_optimization():
        yield from ((parameter, parameter.grad) for group in parameter_groups(engine) for parameter in group)
    elif hasattr(wrapper, "bf16_groups"):
        for group, gradients in zip(wrapper.bf16_groups, wrapper.fp32_groups_gradients, strict=True):
            yield from zip(group, gradients, strict=False)
    else:
        is_stage_3 = engine.zero_optimization_partition_weights()
        groups = wrapper.fp16_groups if is_stage_3 else wrapper.params_in_partition
        for index, (group, master) in enumerate(zip(groups, _masters(engine), strict=True)):
            gradients = [master.grad] if master.grad is not None else wrapper.averaged_gradients.get(index) or ()
            yield from zip(group, (each for each in gradients if not hasattr(each, "_zero_padding")), strict=False)


def loss_scale(engine: Any) -> float | None:
    """Return the factor by which ZeRO has multiplied the loss, if it does that."""
    return float(engine.optimizer.loss_scale) if engine.fp16_enabled() and engine.zero_optimization() else None


def expects_overflow(engine: Any) -> bool:
    """Return whether the engine is set up to look for an overflow, and to drop that update."""
    is_asked = engine.bfloat16_enabled() and vars(engine.optimizer).get("check_grad_overflow")
    is_scaled = engine.torch_autocast_z0_gradscaler or vars(engine.optimizer).get("torch_autocast_gradscaler")
    return bool(engine.fp16_enabled() or is_asked or is_scaled)


def drops_non_finite(engine: Any) -> bool:
    """Return whether the engine drops an update whose gradients have no finite norm."""
    wrapper = engine.optimizer
    if "check_grad_overflow" in vars(wrapper):  # stages 1 and 2
        return bool(wrapper.check_grad_overflow or (wrapper.compute_grad_norm and not engine.bfloat16_enabled()))
    return not isinstance(wrapper, Optimizer)


def group_of(engine: Any) -> Any:
    """Return the group of the ranks that step together. With model parallelism, those are not only the replicas."""
    group = engine.data_parallel_group
    return group if group is not None and group.size() == dist.get_world_size() else dist.group.WORLD


def has_replicas(engine: Any) -> bool:
    """Return whether every rank holds the same whole parameters."""
    is_divided = engine.zero_optimization_partition_weights() or engine.has_moe_layers
    return not is_divided and engine.mpu is None and engine.dp_world_size == dist.get_world_size()


def is_swapped(engine: Any) -> bool:
    return bool(vars(engine.optimizer).get("swap_optimizer"))


def layout_of(engine: Any) -> dict[str, Any] | None:
    """Return what has to be the same for a saved state to fit, or None if it is the basic optimizer's own."""
    if isinstance(engine.optimizer, Optimizer):
        return None
    dtype = str(parameter_groups(engine)[0][0].dtype).removeprefix("torch.")
    layout = {"stage": int(engine.zero_optimization_stage()), "precision": dtype}
    if not engine.zero_optimization():
        return layout
    sizes = [master.numel() for master in _masters(engine)]
    return {
        "ranks": dist.get_world_size(),
        **layout,
        "round_robin": engine.zero_round_robin_gradients(),
        "sizes": sizes,
    }


def optimizer_state(engine: Any) -> dict[str, Any]:
    """Return this rank's state of the engine's optimizer, as plain data. It needs no other rank."""
    state = {key: value for key, value in engine.optimizer.state_dict().items() if key not in _DESCRIPTIONS}
    return state | ({_SCALER: dict(vars(state[_SCALER]))} if _SCALER in state else {})


def load_optimizer_state(engine: Any, state: dict[str, Any]) -> None:
    """Load what `optimizer_state` has returned, as the engine loads its own checkpoint. All ranks must call it."""
    wrapper = engine.optimizer
    if not engine.zero_optimization():
        wrapper.load_state_dict(state)
        return
    if _SCALER in state:
        vars(wrapper.loss_scaler).update(state[_SCALER])
        state = state | {_SCALER: wrapper.loss_scaler}
    if is_stage_3 := engine.zero_optimization_partition_weights():
        wrapper.checkpoint_event_prologue()
    # It wants the states of all ranks, and picks its own.
    wrapper.load_state_dict([state] * dist.get_world_size(wrapper.dp_process_group), load_from_fp32_weights=True)
    if is_stage_3:
        wrapper.checkpoint_event_epilogue()


def refresh_masters(engine: Any) -> None:
    """Copy the model's weights to the master weights, or the next update would bring the old ones back."""
    if not isinstance(engine.optimizer, Optimizer):
        engine.optimizer.refresh_fp32_params()


def _masters(engine: Any) -> list[Tensor]:
    names = ("single_partition_of_fp32_groups", "fp32_partitioned_groups_flat", "fp32_groups_flat_partition")
    return next(list(vars(engine.optimizer)[name]) for name in names if name in vars(engine.optimizer))
