"""Getting the state of a model, an optimizer or any other object, and putting it back."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeGuard

from torch import Tensor, nn
from torch.optim import Optimizer

from relight.loop.engine_optimizer import EngineOptimizer
from relight.record.checkpoint.manifest import FORMAT_WITH_PARTS
from relight.state.serialize import zero
from relight.state.serialize.encoding import Encoded, encode
from relight.state.serialize.plain import has_own_format, load_plain_state, loads_by_itself, plain_state
from relight.state.serialize.pretrained import exports_of
from relight.state.serialize.quantized import load_quant_states
from relight.state.serialize.rng import generator_state, is_generator, set_generator_state
from relight.torch_utils import module_compat
from relight.torch_utils.distributed import FSDP1, is_fsdp1, is_zero_redundancy
from relight.torch_utils.modules import (
    can_refill,
    joined,
    modules_in,
    named_modules_in,
    one_of_each_class,
    unwrap,
    unwrap_optimizer,
    unwrapped_path,
    wrapped_attribute,
)
from relight.util.errors import RecordError
from relight.util.format import listed


@dataclass(frozen=True)
class NamedObject:
    """An object to save, with the `name` of its entry and its file, and the script's `variable` that holds it."""

    name: str
    obj: Any
    variable: str | None = None
    kept_elsewhere: frozenset[int] = frozenset()  # the addresses of tensors that another rank saves
    plain: bool = False  # whether it is read without the script's own overrides
    only_checked: bool = False  # an optimizer that a `Run` was not given: what it has changed is named as missing


@dataclass(frozen=True)
class Described:
    """An object as a checkpoint holds it."""

    named: NamedObject
    fields: dict[str, Any]  # of its entry
    tensors: dict[str, Tensor]
    encoded: Encoded

    @property
    def notes(self) -> list[str]:
        left_out = self.encoded.left_out
        return [f"Left out of {self.named.name}: {listed(left_out)}."] if left_out else []


Encoder = Callable[[NamedObject], Encoded]


def kind_of(obj: object) -> str:
    """Return the `kind` of an object's entry. An object is only loaded from an entry of its kind."""
    return "model" if isinstance(obj, nn.Module) else "optimizer" if isinstance(obj, Optimizer) else "object"


def type_of(obj: object) -> str:
    """Return the type tag that is saved in checkpoint.json and compared on load: by default, the class's name.

    relight's own classes fix theirs in `_relight_type_tag`, so that renaming one does not refuse older checkpoints.
    """
    if isinstance(obj, Optimizer):
        inner = unwrap_optimizer(obj)
        return type(inner.basic if isinstance(inner, EngineOptimizer) else inner).__name__
    cls = type(unwrap(obj) if isinstance(obj, nn.Module) else obj)
    return str(vars(cls).get("_relight_type_tag", cls.__name__))


def state_of(obj: Any, *, plain: bool = False) -> Any:
    """Return an object's state. A model's keys are those of the bare model, however it or its parts are wrapped."""
    if is_generator(obj):
        return generator_state(obj)
    if isinstance(obj, Optimizer) and is_zero_redundancy(inner := unwrap_optimizer(obj)):
        return zero.local_state(inner)
    if not isinstance(obj, nn.Module):
        return plain_state(obj) if plain else obj.state_dict() if _has_state_dict(obj) else obj
    state, saved_keys = _model_state(unwrap(obj), plain=plain)
    return {saved_keys[key]: value for key, value in state.items()} if saved_keys else state


def _model_state(model: nn.Module, *, plain: bool) -> tuple[Any, dict[str, str]]:
    """Return the model's state under its own keys, and if parts of it are wrapped, the key that each is saved under."""
    modules = one_of_each_class(modules_in(model))
    if any(map(is_fsdp1, modules)):  # Its state_dict() waits for every other rank.
        raise RecordError(FSDP1)
    if zero.has_partitioned_weights(model):  # Only the parameters themselves lead to their partitions.
        state = plain_state(model, keep_vars=True)
    else:
        state = plain_state(model) if plain else model.state_dict()
    return state, {key: unwrapped_path(model, key) for key in state} if any(map(wrapped_attribute, modules)) else {}


def load_state(obj: Any, state: Any, *, plain: bool = False) -> None:
    """Put back what `state_of` returned."""
    if isinstance(obj, nn.Module):
        obj = unwrap(obj)
        # The model's own dict has the versions of its layers, without which quantized ones expect other keys.
        present, saved_keys = _model_state(obj, plain=plain)
        saved, state = state, copy.copy(present)
        state.update(zero.load_partitions(present, {key: saved[saved_keys.get(key, key)] for key in present}))
        load_quant_states(obj, state)
    settings = _tensor_settings(obj) if isinstance(obj, Optimizer) else []
    if isinstance(obj, Optimizer) and is_zero_redundancy(inner := unwrap_optimizer(obj)):
        zero.load_local_state(inner, state)
    elif plain:
        load_plain_state(obj, state)
    elif is_generator(obj):
        set_generator_state(obj, state)
    elif _has_state_dict(obj):
        obj.load_state_dict(state)
    else:  # A trained tensor is loaded in place, since an optimizer holds it too.
        for key, value in state.items():
            if _is_parameter(present := obj.get(key)) and isinstance(value, Tensor) and present.shape == value.shape:
                present.detach().copy_(value)
            else:
                obj[key] = value
    if settings:
        _put_settings_on_device(obj, settings)
    if isinstance(obj, nn.Module):
        zero.refresh_masters(obj)


def keys_it_may_keep(obj: object) -> tuple[str, ...]:
    """Return how the keys begin under which an object may keep the very tensors that it loads, and not copy them.

    An optimizer or a dict keeps all. A model does so only in its extra state, or where the script's own code loads it.
    """
    if not isinstance(obj, nn.Module) or has_own_format(obj):
        return ("",)
    model, keys = unwrap(obj), []
    for path, module in named_modules_in(model):
        if loads_by_itself(module):
            keys.append(path and f"{unwrapped_path(model, path)}.")
        elif type(module).set_extra_state is not nn.Module.set_extra_state:
            keys.append(unwrapped_path(model, joined(path, module_compat.EXTRA_STATE)))
    return tuple(keys)


def _tensor_settings(optimizer: Optimizer) -> list[tuple[int, str, Tensor]]:
    """Return the group, the key and the value of each setting that is a device tensor, such as a learning rate."""
    settings = ((index, *item) for index, group in enumerate(optimizer.param_groups) for item in group.items())
    return [(index, key, value) for index, key, value in settings if can_refill(value)]


def _put_settings_on_device(optimizer: Optimizer, before: list[tuple[int, str, Tensor]]) -> None:
    """Move the loaded settings to where the old ones were.

    A CUDA graph goes on reading the old tensor, so a `capturable` group keeps that. Elsewhere it is left as it is,
    since the script may compute the new ones from it.
    """
    refilled: set[int] = set()
    for index, key, old in before:
        group = optimizer.param_groups[index]
        if isinstance(group.get(key), Tensor) and (new := group[key].to(old.device)).shape == old.shape:
            if group.get("capturable") and (id(old) not in refilled or old.equal(new)):  # Groups may share one.
                refilled.add(id(old))
                old.detach().copy_(new)
                new = old
            group[key] = new


def encode_object(named: NamedObject) -> Encoded:
    return encode(state_of(named.obj, plain=named.plain), in_parts=isinstance(named.obj, nn.Module))


def describe(named: NamedObject, encoder: Encoder = encode_object) -> Described:
    """Return an object's entry and its tensors. Raises whatever reading its state does."""
    encoded = encoder(named)
    if encoded.left_out and not encoded.tensors and not encoded.sharded and isinstance(named.obj, nn.Module):
        raise RecordError(encoded.left_out[0])
    fields: dict[str, Any] = {"kind": kind_of(named.obj), "type": type_of(named.obj), "variable": named.variable}
    fields |= {"plain": True} if named.plain else {}
    fields |= {"format": FORMAT_WITH_PARTS} if encoded.has_parts else {}
    has_every_key = encoded.sharded.keys() <= encoded.tensors.keys()  # as on the first rank, which writes the exports
    if has_every_key and (exports := exports_of(named.name, named.obj, encoded.tensors)):
        fields["exports"] = exports
    shards = {"sharded": encoded.sharded, "offsets": encoded.offsets} if encoded.sharded else {}
    tensors = encoded.tensors
    if named.kept_elsewhere:
        tensors = {name: tensor for name, tensor in tensors.items() if tensor.data_ptr() not in named.kept_elsewhere}
    return Described(named, {**fields, **shards, "state": encoded.tree}, tensors, encoded)


def _is_parameter(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.requires_grad and value.is_leaf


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
