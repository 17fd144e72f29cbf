"""Getting the state of a model, an optimizer or any other object, and putting it back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from relight.state.serialize.encoding import encode
from relight.state.serialize.pretrained import exports_of
from relight.state.serialize.rng import generator_state, is_generator, set_generator_state
from relight.torch_utils.distributed import is_fully_sharded
from relight.torch_utils.modules import unwrap, unwrap_optimizer, unwrapped_path, wrapped_attribute
from relight.util.errors import RecordError
from relight.util.format import listed


@dataclass(frozen=True)
class NamedObject:
    """An object to save, with the `name` of its entry and its file, and the script's `variable` that holds it."""

    name: str
    obj: Any
    variable: str | None = None
    kept_elsewhere: frozenset[int] = frozenset()  # the addresses of tensors that another rank saves


def kind_of(obj: object) -> str:
    """Return the `kind` of an object's entry. An object is only loaded from an entry of its kind."""
    return "model" if isinstance(obj, nn.Module) else "optimizer" if isinstance(obj, Optimizer) else "object"


def type_of(obj: object) -> str:
    """Return the type tag that is saved in checkpoint.json and compared on load: by default, the class's name.

    relight's own classes fix theirs in `_relight_type_tag`, so that renaming one does not refuse older checkpoints.
    """
    if isinstance(obj, Optimizer):
        return type(unwrap_optimizer(obj)).__name__
    cls = type(unwrap(obj) if isinstance(obj, nn.Module) else obj)
    return str(vars(cls).get("_relight_type_tag", cls.__name__))


def state_of(obj: Any) -> Any:
    """Return an object's state. A model's keys are those of the bare model, however it or its parts are wrapped."""
    if is_generator(obj):
        return generator_state(obj)
    if not isinstance(obj, nn.Module):
        return obj.state_dict() if _has_state_dict(obj) else obj
    modules = list(unwrap(obj).modules())
    if any(map(is_fully_sharded, modules)):  # Its state_dict() waits for every other rank.
        raise RecordError("it is sharded by FullyShardedDataParallel, and only fully_shard (FSDP2) can be saved")
    state = modules[0].state_dict()
    if any(map(wrapped_attribute, modules)):
        return {unwrapped_path(modules[0], key): value for key, value in state.items()}
    return state


def load_state(obj: Any, state: Any) -> None:
    """Put back what `state_of` returned."""
    if isinstance(obj, nn.Module):
        model = unwrap(obj)
        model.load_state_dict({key: state[unwrapped_path(model, key)] for key in model.state_dict()})
    elif is_generator(obj):
        set_generator_state(obj, state)
    elif _has_state_dict(obj):
        obj.load_state_dict(state)
    else:
        obj.update(state)


def describe(named: NamedObject) -> tuple[dict[str, Any], dict[str, Tensor], list[str]]:
    """Return the fields of an object's checkpoint entry, its tensors, and a note if anything was left out."""
    encoded = encode(state_of(named.obj))
    if encoded.left_out and not encoded.tensors and not encoded.sharded and isinstance(named.obj, nn.Module):
        raise RecordError(encoded.left_out[0])
    fields: dict[str, Any] = {"kind": kind_of(named.obj), "type": type_of(named.obj), "variable": named.variable}
    if exports := exports_of(named.name, named.obj, encoded.tensors):
        fields["exports"] = exports
    notes = [f"Left out of {named.name}: {listed(encoded.left_out)}."] if encoded.left_out else []
    shards = {"sharded": encoded.sharded, "offsets": encoded.offsets} if encoded.sharded else {}
    tensors = encoded.tensors
    if named.kept_elsewhere:
        tensors = {name: tensor for name, tensor in tensors.items() if tensor.data_ptr() not in named.kept_elsewhere}
    return {**fields, **shards, "state": encoded.tree}, tensors, notes


def check_stateful(objects: Mapping[str, Any], caller: str) -> None:
    """Raise TypeError, in the name of `caller`, unless there are objects and each has a state to save."""
    if not objects:
        raise TypeError(f"{caller} needs the objects by name, as in {caller}(model=model, optimizer=optimizer)")
    for name, obj in objects.items():
        if not (_has_state_dict(obj) or isinstance(obj, dict) or is_generator(obj)):
            raise TypeError(
                f"{caller}: {name} is of type {type(obj).__name__}, which has no state_dict(). "
                f'Put plain values in a dict, and pass that: progress={{"{name}": ...}}'
            )


def _has_state_dict(obj: object) -> bool:
    return hasattr(type(obj), "state_dict") and hasattr(type(obj), "load_state_dict")
