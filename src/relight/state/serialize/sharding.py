"""Saving this rank's shard of a DTensor, as FSDP2 makes them, and putting such a tensor together again."""

import math
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from relight.record.checkpoint.safetensors import open_tensor_file
from relight.state.serialize.tensors import load_file
from relight.torch_utils import compat, deepspeed_compat, dist_compat
from relight.torch_utils.modules import parameters_of


def is_distributed(tensor: Tensor) -> bool:
    """Return whether this is a DTensor, without importing that class."""
    return type(tensor) is not Tensor and hasattr(tensor, "device_mesh")


def is_split(tensor: Any) -> bool:
    """Return whether this is a DTensor, or a parameter under ZeRO 3, of which each rank holds only a shard."""
    if compat.is_bare(tensor):
        return False
    if deepspeed_compat.is_partitioned(tensor):
        return deepspeed_compat.partition_count(tensor) > 1 and math.prod(deepspeed_compat.whole_shape(tensor)) > 0
    if not is_distributed(tensor) or not tensor.numel():
        return False
    dimensions = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return any(size > 1 and not placement.is_replicate() for size, placement in dimensions)


def is_partial(tensor: Any) -> bool:
    """Return whether this is a DTensor that still awaits a reduction over the ranks."""
    return is_distributed(tensor) and any(placement.is_partial() for placement in tensor.placements)


def offsets_to_save(tensor: Any) -> list[int] | None:
    """Return where this rank's shard lies in the whole, or None if it is empty or a copy of another rank's."""
    coordinate = tensor.device_mesh.get_coordinate()
    if coordinate is None or not compat.local_part(tensor).numel():
        return None
    is_copy = any(index and how.is_replicate() for index, how in zip(coordinate, tensor.placements, strict=True))
    return None if is_copy else dist_compat.offsets_of(tensor)


class Shard(NamedTuple):
    """A part of a tensor, and where it lies in the whole."""

    values: Tensor
    offsets: Sequence[int]


class Templates:
    """The layouts for loading into an object whose state has the DTensors `present`, or `partitioned` parameters.

    A new optimizer has no state yet, and will lay it out as its parameters are.
    """

    def __init__(self, obj: object, present: Mapping[str, Tensor], partitioned: Mapping[str, Tensor]) -> None:
        self.partitioned = partitioned
        self._parameters, self._present = parameters_of(obj) if isinstance(obj, Optimizer) else [], present

    def get(self, name: str, shape: Sequence[int]) -> Tensor | None:
        """Return the DTensor whose layout the saved tensor of this name and shape is to have, if there is one."""
        template = self._present.get(name)
        if template is None and (index := re.match(r"state\.([0-9]+)\.", name)):
            template = next(filter(is_distributed, self._parameters[int(index[1]) :][:1]), None)
        return template if template is not None and list(template.shape) == list(shape) else None

    def target(self, name: str, template: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the DTensor to read into: the object's own if it can be, since a second may not fit on the device."""
        if name in self._present and template.dtype == dtype:
            return template.detach()
        return torch.empty_like(template.detach(), dtype=dtype)

    def spread(self, name: str, whole: Tensor) -> Tensor | None:
        """Return `whole` as a DTensor if it is to be one. Only this rank's shard is read, without the other ranks."""
        if (template := self.get(name, whole.shape)) is None:
            return None
        box = zip(dist_compat.offsets_of(template), compat.local_part(template).shape, strict=True)
        return self.with_shard(name, template, whole[tuple(slice(start, start + length) for start, length in box)])

    def with_shard(self, name: str, template: Tensor, shard: Tensor) -> Tensor:
        target = self.target(name, template, shard.dtype)
        compat.local_part(target).detach().copy_(shard)
        return target


def read_shards(
    folder: Path, own_file: Path, shapes: Mapping[str, list[int]], templates: Templates
) -> dict[str, Tensor]:
    """Read the sharded tensors, each laid out as its template, or whole if it has none.

    The shards may be those of another number of ranks.
    """
    own, header = (load_file(own_file), open_tensor_file(own_file)) if own_file.exists() else ({}, {})
    found, others = {}, {}
    for name, shape in shapes.items():
        template = templates.get(name, shape)
        if template is not None and name in own and _is_own(own[name], header[name].offsets, template):
            found[name] = templates.with_shard(name, template, own[name])
        else:
            others[name] = template
    return found | (_resharded(folder, shapes, others, templates) if others else {})


def join_shards(
    of_ranks: Sequence[Mapping[str, Shard]], shapes: Mapping[str, list[int]], templates: Templates
) -> dict[str, Tensor]:
    """Do what `read_shards` does, for shards in memory. A rank's own may be another's, of which it had a copy."""
    found = {}
    for name, shape in shapes.items():
        shards, template = [each[name] for each in of_ranks if name in each], templates.get(name, shape)
        if template is not None and (own := [shard for shard in shards if _is_own(*shard, template)]):
            found[name] = templates.with_shard(name, template, own[0].values)
        elif name in templates.partitioned:  # One at a time, since the whole model may not fit.
            found[name] = templates.partitioned[name]
            deepspeed_compat.fill(found[name], _whole(shards, shape))
        else:
            whole = _whole(shards, shape)
            found[name] = whole if (spread := templates.spread(name, whole)) is None else spread
    return found


def _whole(shards: Sequence[Shard], shape: list[int]) -> Tensor:
    whole = shards[0].values.new_empty(shape)
    for values, offsets in shards:
        box = tuple(slice(start, start + length) for start, length in zip(offsets, values.shape, strict=True))
        (whole if values.ndim == whole.ndim else whole.view(-1))[box] = values  # ZeRO 3 flattens it first.
    return whole


def _is_own(shard: Tensor, offsets: Sequence[int] | None, template: Tensor) -> bool:
    """Return whether a saved shard is just the one that this rank holds of `template`."""
    return shard.shape == compat.local_part(template).shape and list(offsets or ()) == dist_compat.offsets_of(template)


def _resharded(
    folder: Path, shapes: Mapping[str, list[int]], wanted: Mapping[str, Tensor | None], templates: Templates
) -> dict[str, Tensor]:
    """Put the wanted tensors together from the files of all ranks, with torch.distributed.checkpoint."""
    from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageReader
    from torch.distributed.checkpoint.state_dict_loader import load

    reader = HuggingFaceStorageReader(str(folder))
    saved: Any = reader.read_metadata().state_dict_metadata
    targets = {
        name: torch.empty(saved[name].size, dtype=saved[name].properties.dtype, device="cpu")
        if template is None
        else templates.target(name, template, saved[name].properties.dtype)
        for name, template in wanted.items()
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that it reads without the other ranks.
        load(targets, storage_reader=reader, no_dist=True)
    # ZeRO 3's shards are those of the flattened tensor.
    return {name: each.view(shapes[name]) if wanted[name] is None else each for name, each in targets.items()}
