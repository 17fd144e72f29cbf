"""Every private name of torch.distributed that relight uses."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor

from relight.torch_utils.compat import backward_unseen, in_backward


class Collective(NamedTuple):
    """An entry of torch's flight recorder."""

    name: str
    number: int  # in its group
    created_ns: int
    pending: bool


def recorded_collectives() -> list[Collective]:
    """Return the latest collectives of this process, oldest first, from torch's flight recorder. Any thread may ask."""
    recorders = getattr(torch._C, "_distributed_c10d", None)
    found = []
    for dump in filter(None, (getattr(recorders, f"_dump_{kind}_trace_json", None) for kind in ("fr", "nccl"))):
        overtaken = set()  # NCCL works in order, and never retires the single ops of a coalesced batch.
        for entry in reversed(json.loads(dump(True, False)).get("entries", ())):
            backend, _, name = entry["profiling_name"].partition(":")
            on_gpu, group = backend != "gloo", entry["pg_id"]
            pending = not entry["retired"] and entry["state"] != "completed" and group not in overtaken
            if on_gpu and not pending:
                overtaken.add(group)
            name = name.split()[0].strip("_").removesuffix("_base").removeprefix("all_reduce_")
            found.append(Collective(name, entry["collective_seq_id"], entry["time_created_ns"], pending))
    return sorted(found, key=lambda collective: collective.created_ns)


def world_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def offsets_of(distributed: Any) -> list[int]:
    """Return where this rank's shard of a DTensor lies in the whole."""
    (chunk,) = distributed.__create_chunk_list__()
    return list(chunk.offsets)


def has_comm_hook(parallel: Any) -> bool:
    return bool(parallel._comm_hooks)


def reduced_parameters(parallel: Any) -> list[Tensor]:
    return [parameter for parameter in parallel._module_parameters if parameter.requires_grad]


def complaint_of_reducer(parallel: Any) -> str:
    """Return the text of the error that DDP's next forward pass would raise for an unfinished reduction."""
    try:
        parallel._check_reducer_finalized()
    except RuntimeError as error:
        return str(error)
    return ""


def has_missed_gradients(parallel: Any) -> bool:
    """Return whether a backward pass has ended before DDP had all of its gradients."""
    return not in_backward() and bool(complaint_of_reducer(parallel))


def rehearse_backward(parallel: Any, order: Sequence[Tensor]) -> None:
    """Run a backward pass under DDP in which zero gradients become ready in this order. All ranks must call it."""
    parallel.reducer.prepare_for_forward()
    with torch.enable_grad():
        terms = [parameter.sum() for parameter in reversed(order)]  # Autograd runs the newest node first.
    parallel.reducer.prepare_for_backward([])
    backward_unseen(terms, [torch.zeros_like(term) for term in terms])


def may_leave_early(parallel: Any) -> bool:
    return bool(parallel._join_config.enable)


def steps_in_backward(zero_redundancy: Any) -> bool:
    return bool(zero_redundancy._overlap_with_ddp)


def collectives_begun() -> int:
    """Count the collectives that this rank has begun, in all of its groups."""
    count = 0
    for group in dist.distributed_c10d._world.pg_map:
        with contextlib.suppress(RuntimeError):  # Only gloo, NCCL and their like count them.
            count += cast(Any, group)._get_sequence_number_for_group()
    return count


def averages_over_all(parallel: Any) -> bool:
    """Return whether a DDP model is to be the same on all ranks. A hook, as for local SGD, may let it differ."""
    is_plain = not (parallel._comm_hooks or parallel.parameters_to_ignore or may_leave_early(parallel))
    return is_plain and bool(parallel.process_group.size() == dist.get_world_size())
