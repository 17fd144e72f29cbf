"""Writing the live state to a checkpoint, saving as much of it as can be saved."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from relight.record.checkpoint.handover import wait_for_earlier_writers
from relight.record.checkpoint.manifest import LOOSE_TENSORS, Checkpoint, CheckpointBuilder, Origin, draft_checkpoint
from relight.record.checkpoint.room import is_out_of_room, write_wherever_it_fits
from relight.record.checkpoint.shards import RankPart, publish
from relight.record.folder import RunFolder
from relight.state.inventory import Inventory, State
from relight.state.serialize.objects import Described, NamedObject
from relight.state.serialize.tensors import stored
from relight.torch_utils.modules import has_values, parameters_in
from relight.util.errors import RecordError, reason
from relight.util.process import ProcessId


def rescue(
    folder: RunFolder,
    state: State,
    step: int,
    *,
    exact: bool = False,
    origin: Origin = "rescue",
    part: RankPart | None = None,
    created: float | None = None,
) -> Checkpoint | None:
    """Write the state to a checkpoint and return it, or None if other ranks' parts are still to come.

    Whatever cannot be saved is named in the notes. Raises RecordError, and leaves nothing behind, if that is everything
    or if the disk or the device fails on the weights.
    """

    def write(target: RunFolder, *, or_less: bool = False) -> Checkpoint | None:
        inventory = Inventory(state)
        with draft_checkpoint(target, part.rank if part else 0) as draft:
            for entry in inventory.entries:
                try:
                    inventory.notes += _add(draft, entry)
                except Exception as error:
                    if entry is inventory.entries[0] or (is_out_of_room(error) and not or_less):
                        raise
                    inventory.note_failure(entry.named.name, reason(error))
                    inventory.lacks_weights |= entry.fields["kind"] in ("model", LOOSE_TENSORS)
            facts: dict[str, Any] = {
                "step": step,
                "origin": origin,
                "created": created or time.time(),
                "process": ProcessId.current(),
            }
            draft.seal(**facts, **inventory.verdict(exact=exact))
            return publish(draft, part)

    wait_for_earlier_writers(folder)
    try:
        with torch.no_grad():
            if origin == "rescue" and not part:
                with suppress(OSError):
                    return write_wherever_it_fits(folder, write)
            return write(folder, or_less=True)
    except RecordError:
        raise
    except torch.AcceleratorError as error:
        raise RecordError("the weights are on a device that can no longer be read.") from error
    except Exception as error:
        raise RecordError(f"the weights could not be written: {reason(error)}.") from error


def parameter_bytes(state: Sequence[NamedObject]) -> int:
    """Return the size of the models' parameters."""
    weights = (weight for named in state if isinstance(named.obj, nn.Module) for weight in parameters_in(named.obj))
    return sum(weight.numel() * weight.itemsize for weight in weights if has_values(weight) and not weight.is_sparse)


def _add(draft: CheckpointBuilder, entry: Described) -> list[str]:
    """Add one object to the draft, and return a note if it holds NaN."""
    name, with_nan = entry.named.name, []

    def look_for_nan(host: Tensor) -> None:
        # Infinity may be meant, as in a mask. The sum is quick and makes no copy, but inf - inf is NaN too.
        if host.is_floating_point() and host.element_size() > 1 and host.sum().isnan() and host.isnan().any():
            with_nan.append(host.shape)

    draft.add(name, {key: stored(tensor, look_for_nan) for key, tensor in entry.tensors.items()}, **entry.fields)
    return [f"Beware: {name} has NaN in {len(with_nan)} of its tensors."] if with_nan else []
