"""Writing the live state to a checkpoint, saving as much of it as can be saved."""

import time

import torch
from torch import Tensor, nn

from relight.record.checkpoint.manifest import Checkpoint, CheckpointBuilder, Origin, draft_checkpoint
from relight.record.checkpoint.shards import RankPart, publish
from relight.record.folder import RunFolder
from relight.state.serialize.objects import NamedObject, describe
from relight.state.serialize.tensors import stored
from relight.util.errors import RecordError, reason
from relight.util.process import ProcessId


def rescue(
    folder: RunFolder,
    state: list[NamedObject],
    step: int,
    *,
    exact: bool = False,
    origin: Origin = "rescue",
    part: RankPart | None = None,
) -> Checkpoint | None:
    """Write the state to a checkpoint and return it, or None if other ranks' parts are still to come.

    An object that cannot be saved is named in the notes. If that is the first one, the main model, this raises
    RecordError and leaves nothing behind.
    """
    try:
        with draft_checkpoint(folder, part.rank if part else 0) as draft, torch.no_grad():
            notes = _add(draft, state[0])
            for named in state[1:]:
                try:
                    notes += _add(draft, named)
                except Exception as error:
                    notes.append(f"{named.name} could not be saved: {reason(error)}.")
            exact &= len(draft.entries) == len(state)
            process = ProcessId.current()
            draft.seal(step=step, exact=exact, notes=notes, origin=origin, created=time.time(), process=process)
            return publish(draft, part)
    except torch.AcceleratorError as error:
        raise RecordError("the weights are on a device that can no longer be read.") from error
    except Exception as error:
        raise RecordError(f"the weights could not be written: {reason(error)}.") from error


def parameter_bytes(state: list[NamedObject]) -> int:
    """Return the size of the models' parameters."""
    weights = (weight for named in state if isinstance(named.obj, nn.Module) for weight in named.obj.parameters())
    return sum(weight.nbytes for weight in weights if not nn.parameter.is_lazy(weight))


def _add(draft: CheckpointBuilder, named: NamedObject) -> list[str]:
    """Add one object to the draft, and return the notes about it."""
    description, tensors, notes = describe(named)
    with_nan = []

    def look_for_nan(host: Tensor) -> None:
        # Infinity may be meant, as in a mask. The sum is quick and makes no copy, but inf - inf is NaN too.
        if host.is_floating_point() and host.element_size() > 1 and host.sum().isnan() and host.isnan().any():
            with_nan.append(host.shape)

    draft.add(named.name, {name: stored(tensor, look_for_nan) for name, tensor in tensors.items()}, **description)
    return [*notes, f"Beware: {named.name} has NaN in {len(with_nan)} of its tensors."] if with_nan else notes
