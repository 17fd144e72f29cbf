"""Causes in weights that are not where the code expects them: sharded by FSDP or ZeRO, or on the meta device."""

from relight.incidents.causes.schema import Cause, likely, sure

_SHARDED = "deepspeed|fsdp|zero3|fully_shard"
_EMPTY = "One operand is empty, as a weight is under ZeRO-3 until it is gathered."
_EMPTY_OPERAND = ("The size of tensor a (0) must match", "must match the size of tensor b (0) at")

ROWS = (
    Cause(
        name="sharded-parameter",
        title="a sharded weight was used as a whole one",
        patterns=(
            sure(
                "got mixed torch.Tensor and DTensor",
                advice="A plain tensor met a DTensor: shard every module with parameters before making the optimizer, "
                "and load full weights with set_model_state_dict.",
            ),
            sure(
                "{still have inflight params|Cannot partition a param in flight}",
                "AssertionError: 'id': #, 'status': '{NOT_AVAILABLE|INFLIGHT}'",
                "tracing error at step #",
                advice="ZeRO-3 expects the same modules to run in every step and on every rank: mark blocks that "
                "branch with deepspeed.utils.set_z3_leaf_modules, or use stage 2.",
            ),
            sure(
                "copying a param with shape torch.Size([0]) from checkpoint",
                advice="The checkpoint holds ZeRO-3's empty placeholders: save with "
                "stage3_gather_16bit_weights_on_model_save, or rebuild it with zero_to_fp32.py.",
            ),
            sure(
                "the shape in current model is torch.Size([0])",
                "Cannot writeback when the {parameter|gradient} shape changes",
                "Non-root FSDP instance's `_is_root` should not have been set",
                "FSDP parameters should be materialized from meta device",
            ),
            sure(
                "'weight' must be 2-D",
                "{mat2 must be a matrix, got 1-D|weight should have at least three dimensions}",
                "size mismatch, got ...vec (0)",
                "are out of bounds for storage of size 0",
                "The tensor has a non-zero number of elements, but its data is not allocated yet",
                near=_SHARDED,
            ),
            sure(
                *_EMPTY_OPERAND,
                near="merge_and_unload|merge_adapter",
                advice="Under ZeRO-3 the base weights are empty: save the adapter, and merge it in a process that "
                "runs without DeepSpeed.",
            ),
            likely(
                *_EMPTY_OPERAND,
                near=_SHARDED + "|weight.data|param.data",
                note=_EMPTY,
            ),
            likely(
                "{'weight' must be 2-D|weight should have at least three dimensions}",
                "are out of bounds for storage of size 0",
                note="Outside its module's forward pass, FSDP or ZeRO-3 leaves a weight flat or empty.",
            ),
            likely(
                "does not have a sharding strategy registered",
                "{found no DeviceMesh from dtensor args|Sharding propagation failed}",
                "DTensor does not support cross-mesh",
                "expected to be in states ...but current state is",
                "FSDP assumes ...is in the state_dict but",
                "'{Parameter|Tensor}' object has no attribute '{ds_|partition_numel|_local_shard|full_tensor}",
                "'{Parameter|Tensor}' object has no attribute '{_local_tensor|_full_param_padded|device_mesh|to_local}",
                "'DTensor' object has no attribute",
                raised=True,
                note="Sharded and whole weights have been mixed up.",
            ),
            likely(
                "size mismatch, got ...vec (#)",
                "Output # of ViewBackward0 is a view and its base or another view of its base has been modified",
                near="distributed/fsdp|matmul_lora",
                overrules=True,
                note="A layer got a view of a flat shard in place of its weight.",
            ),
            likely(
                "{of shape|of size|torch.Size|shapes cannot be multiplied}",
                line=r"Error: .*(?:(?:weight of (?:shape|size) |torch\.Size\()\[0\]|\b[01]x0\))",
                near=_SHARDED,
                overrules=True,
                note=_EMPTY,
            ),
            sure("index # is out of bounds for dimension 0 with size 0", near="padding_idx].zero_()"),
        ),
        advice=(
            "A sharded weight is whole only inside the forward pass of its wrapper: call the wrapped model itself, "
            "and not a submodule, generate() or a copy.",
            "Elsewhere gather it first, on all ranks: FSDP.summon_full_params, unshard(), or "
            "deepspeed.zero.GatheredParameters.",
        ),
    ),
    Cause(
        name="meta-tensor",
        title="a weight on the meta device has no data",
        patterns=(
            sure(
                "Cannot copy out of meta tensor",
                "cannot be called on meta tensors",
                "is on the meta device, we need a `value`",
                "some parameters are on the meta device",
                "expected device meta but got",
                unless="offloaded to the",
            ),
            sure(
                "at least two devices, {meta and|* and meta}",
                "Tensor on device {meta is not on the expected device|* is not on the expected device meta}",
                "is on {meta, different from other tensors|*, different from other tensors on meta}",
                "with arguments from the 'Meta' backend",
            ),
        ),
        advice=(
            "Load without device_map='auto' and low_cpu_mem_usage, which leave weights on the meta device if they are "
            "offloaded or missing from the checkpoint.",
            "A model built there needs to_empty(device=...) and then weights, or load_state_dict(assign=True).",
        ),
    ),
)
