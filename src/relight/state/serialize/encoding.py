"""Encoding a state dict as JSON plus named tensors, and back. Nothing is pickled, so loading runs no code."""

import base64
import functools
import importlib
import math
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

import torch
from torch import Tensor

from relight.state.serialize.quantized import from_parts, parts_of
from relight.state.serialize.sharding import is_distributed, is_partial, is_split, offsets_to_save
from relight.state.serialize.tensors import SAFETENSORS_DTYPES, is_ordinary, why_unstorable
from relight.torch_utils import deepspeed_compat
from relight.torch_utils.compat import address_of, inner_tensors, plain_values
from relight.torch_utils.modules import joined
from relight.util.secrets import known_secrets


@dataclass
class Encoded:
    """A state as a JSON `tree`, in which tags such as `$tensor` stand for what JSON lacks, and the tensors it names."""

    tree: Any = None
    tensors: dict[str, Tensor] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)  # "path (why)" for each value that has no safe form
    distributed: dict[str, Tensor] = field(default_factory=dict)  # the DTensors; `tensors` has this rank's shards
    partitioned: dict[str, Tensor] = field(default_factory=dict)  # the parameters under ZeRO 3; likewise
    sharded: dict[str, list[int]] = field(default_factory=dict)  # the whole shapes of those that are split
    offsets: dict[str, list[int]] = field(default_factory=dict)  # where this rank's shards lie in the whole
    addresses: set[tuple[int, int]] = field(default_factory=set)  # of the script's tensors whose values are in it
    is_whole: bool = True  # whether all that was left out is code, which training does not change
    allows_parts: bool = False  # whether quantized tensors are taken apart
    has_parts: bool = False


_LEFT_OUT = {"$missing": None}
_AS_THEY_ARE = (bool, int)
_MAX_DENSE_BYTES = 16 << 20  # A larger sparse tensor is saved as indices and values.


@functools.cache
def _own_secrets() -> list[str]:
    return known_secrets(sys.argv)


def encode(state: Any, *, in_parts: bool = False) -> Encoded:
    """Split a state into JSON and tensors. A value that has no safe form is left out, and listed.

    `in_parts` saves quantized tensors too. It is for a model, which has them ready to be filled when it is loaded.
    """
    encoded = Encoded(allows_parts=in_parts)
    encoded.tree = _encode(state, "", encoded)
    return encoded


def _encode(value: Any, path: str, into: Encoded) -> Any:
    """Return the JSON for the value at `path`, and add its tensors to `into`."""
    if type(value) is Tensor and is_ordinary(value):  # the commonest case
        into.addresses.add(address_of(value))
        into.tensors[name := _free_name(path, into)] = value.detach()
        return {"$tensor": name}
    if type(value) is str and any(secret in value for secret in _own_secrets()):
        into.left_out.append(f"{path} (a credential)")
        return _LEFT_OUT
    if value is None or type(value) in (bool, int, str):
        return value
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, (numpy.ndarray, numpy.generic)) and value.dtype.kind in "biufU":
        form = {"dtype": value.dtype.str, "shape": value.shape, "scalar": isinstance(value, numpy.generic)}
        return {"$numpy": {**form, "data": base64.b64encode(value.tobytes()).decode()}}
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$float": repr(value)}
    if isinstance(value, (dict, Mapping)):
        pairs = [(key, _encode(item, joined(path, key), into)) for key, item in value.items()]
        if not isinstance(value, Counter) and all(type(key) is str and key[:1] != "$" for key in value):
            return dict(pairs)
        tag = "$counter" if isinstance(value, Counter) else "$dict"
        return {tag: [[_encode(key, joined(path, "key"), into), subtree] for key, subtree in pairs]}
    if isinstance(value, Tensor):
        return _encode_tensor(value, path, into)
    if isinstance(value, list):
        return _encode_items(value, path, into)
    if isinstance(value, deque):
        return {"$deque": [_encode_items(value, path, into), value.maxlen]}
    if isinstance(value, (tuple, set, frozenset)):
        return {"$tuple" if isinstance(value, tuple) else "$set": _encode_items(value, path, into)}
    if isinstance(value, bytes):
        return {"$bytes": base64.b64encode(value).decode()}
    if isinstance(value, torch.dtype):
        return {"$dtype": str(value).removeprefix("torch.")}
    if isinstance(value, (torch.device, PurePath)):
        return {"$device" if isinstance(value, torch.device) else "$path": str(value)}
    into.left_out.append(f"{path} (a {type(value).__name__})")
    into.is_whole &= callable(value) and not isinstance(value, torch.nn.Module)
    return _LEFT_OUT


def _encode_items(values: Iterable[Any], path: str, into: Encoded) -> list[Any]:
    return [
        item if type(item) in _AS_THEY_ARE else _encode(item, joined(path, index), into)
        for index, item in enumerate(values)
    ]


def _encode_tensor(tensor: Tensor, path: str, into: Encoded) -> Any:
    if type(tensor) is not Tensor and torch.nn.parameter.is_lazy(tensor):  # There is nothing to lose yet.
        return _LEFT_OUT
    local = plain_values(tensor)
    if local.is_complex() and local.dtype not in SAFETENSORS_DTYPES and not is_distributed(tensor):
        into.addresses.add(address_of(local))
        return {"$complex": _encode_tensor(torch.view_as_real(local.resolve_conj()), f"{path}.as_real", into)}
    if why := "it is a partial sum" if is_partial(tensor) else why_unstorable(local):
        if into.allows_parts and not is_distributed(tensor) and (parts := parts_of(local)):
            into.addresses.add(address_of(local))
            into.has_parts = True
            return {"$parts": _encode(parts, path, into)}
        into.left_out.append(f"{path} ({why})")
        into.is_whole = False
        return _LEFT_OUT
    into.addresses.add(address_of(local))
    if local.layout != torch.strided and local.numel() * local.itemsize > _MAX_DENSE_BYTES:
        sparse = local.detach().to_sparse_coo().coalesce()
        parts = {"indices": sparse.indices(), "values": sparse.values(), "size": list(sparse.shape)}
        return {"$coo": _encode(parts, path, into)}
    name = _free_name(path, into)
    if deepspeed_compat.is_partitioned(tensor):
        _add_partition(tensor, name, into)
        return {"$tensor": name}
    if is_distributed(tensor):
        into.distributed[name] = tensor
    if is_split(tensor):
        into.sharded[name] = list(tensor.shape)
        if (offsets := offsets_to_save(tensor)) is not None:
            into.tensors[name], into.offsets[name] = local.detach(), offsets
        return {"$tensor": name}
    if tensor.layout != torch.strided:
        into.tensors[name] = tensor.detach().to_dense()
        return {"$sparse": [name, tensor.sparse_dim()]}
    into.tensors[name] = local.detach()
    return {"$tensor": name}


def _free_name(path: str, into: Encoded) -> str:
    name = path or "tensor"
    while name in into.tensors or name in into.sharded or name == "__metadata__":
        name += "_"
    return name


def _add_partition(parameter: Tensor, name: str, into: Encoded) -> None:
    """Add this rank's partition under ZeRO 3, which is a shard of the flattened parameter."""
    (start, values), shape = deepspeed_compat.partition_of(parameter), deepspeed_compat.whole_shape(parameter)
    into.partitioned[name] = parameter
    if not is_split(parameter):
        into.tensors[name] = values.view(shape)
        return
    into.sharded[name] = list(shape)
    if values.numel():
        into.tensors[name], into.offsets[name] = values, [start]


def decode(tree: Any, tensor: Callable[[str], Any], present: Any = None) -> Any:
    """Rebuild a state from its JSON, with `tensor` to fetch each tensor by name.

    A value that was left out is taken from the same path in `present`, the state that is being replaced.
    """

    def at(key: Any, subtree: Any) -> Any:
        if type(subtree) is dict and "$tensor" in subtree:  # the commonest case
            return tensor(subtree["$tensor"])
        return decode(subtree, tensor, _member(present, key)) if type(subtree) in (dict, list) else subtree

    def items(subtrees: list[Any]) -> list[Any]:
        return [at(index, subtree) for index, subtree in enumerate(subtrees)]

    match tree:
        case list():
            return items(tree)
        case dict() if not next(iter(tree), "").startswith("$"):
            return _like(present, {key: at(key, subtree) for key, subtree in tree.items()})
        case {"$tensor": name}:
            return tensor(name)
        case {"$sparse": [name, sparse_dims]}:
            return _laid_out_like(present, tensor(name).to_sparse(sparse_dims))
        case {"$coo": parts}:
            return _laid_out_like(present, torch.sparse_coo_tensor(**decode(parts, tensor), check_invariants=True))
        case {"$parts": parts}:
            return from_parts(present, decode(parts, tensor, inner_tensors(present)))
        case {"$complex": as_real}:
            return torch.view_as_complex(decode(as_real, tensor))
        case {"$dict": pairs} | {"$counter": pairs}:
            decoded = {(key := decode(raw, tensor)): at(key, subtree) for raw, subtree in pairs}
            return Counter(decoded) if "$counter" in tree else _like(present, decoded)
        case {"$tuple": subtrees}:
            return tuple(items(subtrees))
        case {"$set": subtrees}:
            return set(items(subtrees))
        case {"$deque": [subtrees, maxlen]}:
            return deque(items(subtrees), maxlen)
        case {"$float": text}:
            return float(text)
        case {"$bytes": text}:
            return base64.b64decode(text)
        case {"$dtype": name} if isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        case {"$device": name}:
            return torch.device(name)
        case {"$path": text}:
            return Path(text)
        case {"$numpy": form}:
            flat = importlib.import_module("numpy").frombuffer(base64.b64decode(form["data"]), form["dtype"])
            return flat[0] if form["scalar"] else flat.reshape(form["shape"]).copy()
        case {"$missing": _}:
            return present
    return tree


def _like(present: Any, decoded: dict[Any, Any]) -> dict[Any, Any]:
    """Return `decoded` as a defaultdict if it replaces one, since a default factory cannot be saved."""
    return defaultdict(present.default_factory, decoded) if isinstance(present, defaultdict) else decoded


def _laid_out_like(present: Any, sparse: Tensor) -> Tensor:
    is_compressed = isinstance(present, Tensor) and present.layout in (torch.sparse_csr, torch.sparse_csc)
    return sparse.to_sparse(layout=present.layout) if is_compressed else sparse


def _member(container: Any, key: Any) -> Any:
    if isinstance(container, (dict, Mapping)):  # The test for dict is quicker.
        return container.get(key)
    return container[key] if isinstance(container, (list, tuple)) and key in range(len(container)) else None
