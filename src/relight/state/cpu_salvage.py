"""Saving what the variables hold on the CPU, when the device is lost and there is no snapshot."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from relight.record.checkpoint.manifest import MAIN_MODEL, Checkpoint
from relight.record.folder import RunFolder
from relight.state.discovery import file_name_for
from relight.state.inventory import State
from relight.state.rescue import rescue
from relight.state.serialize.objects import NamedObject
from relight.torch_utils.modules import buffers_in, has_parameters, outermost, parameters_in, parameters_of
from relight.torch_utils.variables import is_history

_MAX_DEPTH = 2


class _BareWeights(nn.Module):
    """Presents a variable's state dict as a model, so that a model can be restored from its checkpoint."""

    _relight_type_tag = "state_dict"  # part of the checkpoint format

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.weights = weights

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.weights


def save_what_is_on_host(folder: RunFolder, variables: Mapping[str, Any]) -> Checkpoint | None:
    """Save the models, optimizers and state dicts that are wholly on the CPU, if there are any. Raises RecordError."""
    found: dict[int, tuple[str, Any]] = {}
    for name, obj in _objects_on_host(variables, "", _MAX_DEPTH):
        found.setdefault(id(obj), (name, obj))
    whole = set(map(id, outermost([obj for _, obj in found.values() if isinstance(obj, nn.Module)])))
    kept = [(name, obj) for name, obj in found.values() if id(obj) in whole or not isinstance(obj, nn.Module)]
    state = [NamedObject(name, _BareWeights(obj) if isinstance(obj, Mapping) else obj, name) for name, obj in kept]
    state = list({named.name.lower(): named for named in state}.values())  # A file system may ignore case.
    state.sort(key=lambda named: not isinstance(named.obj, nn.Module))
    if sum(isinstance(named.obj, nn.Module) for named in state) == 1:
        state[0] = NamedObject(MAIN_MODEL, state[0].obj, state[0].variable)
    return rescue(folder, State(state), 0) if state else None


def _objects_on_host(members: Mapping[Any, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Yield each such object with a name for its file, looking `depth` levels into dicts."""
    for key, value in list(members.items()):
        if isinstance(key, str) and not is_history(key) and not key.startswith("__"):
            name = file_name_for(prefix + key)
            tensors = _tensors(value)
            if name and tensors and all(tensor.is_cpu for tensor in tensors):
                yield name, value
            elif depth and issubclass(type(value), dict):
                yield from _objects_on_host(value, f"{name}_", depth - 1)


def _tensors(obj: Any) -> list[Tensor]:
    """Return the tensors of a model, a used optimizer or a model's state dict, and none for anything else."""
    # isinstance would run the code of any proxy that a variable holds.
    cls = type(obj)
    if issubclass(cls, nn.Module):
        return [*parameters_in(obj), *buffers_in(obj)] if has_parameters(obj) else []
    if issubclass(cls, Optimizer):
        return parameters_of(obj) if obj.state else []
    if issubclass(cls, dict) and all(type(key) is str and isinstance(value, Tensor) for key, value in obj.items()):
        has_layers = any(key.endswith(("weight", "bias")) or "." in key for key in obj)  # A batch has none.
        return list(obj.values()) if has_layers else []
    return []
