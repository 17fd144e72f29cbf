"""Going through a state before it is saved, and checking that every trained tensor is in it."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from relight.record.checkpoint.manifest import LOOPS, LOOSE_TENSORS, OWNERS, POSITION
from relight.state.discovery import unique_file_name
from relight.state.distributed.unsupported import refusals
from relight.state.serialize.objects import Described, Encoder, NamedObject, describe, encode_object
from relight.state.serialize.tensors import why_unstorable
from relight.torch_utils import compat
from relight.torch_utils.modules import (
    buffers_in,
    has_values,
    is_trainable,
    named_parameters_in,
    parameters_in,
    parameters_of,
)
from relight.torch_utils.tree import tensors_of
from relight.util.errors import RecordError, reason
from relight.util.format import listed

_READS_BESIDE_THREADS = 3


@dataclass(frozen=True)
class State:
    """What a snapshot or a rescue is to save."""

    objects: Sequence[NamedObject]
    tensor_names: Mapping[int, str] = field(default_factory=dict)  # the script's variables, by the id of their storage
    orphans: Sequence[Tensor] = ()  # trained tensors that have neither a module nor an optimizer any more
    notes: Sequence[str] = ()
    lacks_weights: bool = False  # some that were trained no longer exist

    @property
    def size(self) -> int:
        return size_of([named.obj for named in self.objects])

    @property
    def has_values(self) -> bool:
        """Whether there is anything to lose. A step on meta or fake tensors is only a rehearsal."""
        optimizers = [named.obj for named in self.objects if isinstance(named.obj, Optimizer)]
        weights = [weight for optimizer in optimizers for weight in parameters_of(optimizer)]
        return bool(self.objects or self.orphans) and not (
            weights and all(weight.is_meta or compat.is_fake(weight) for weight in weights)
        )


class Inventory:
    """The entries of a checkpoint, and what it lacks. An object that cannot be read does not keep the others out.

    A trained tensor that no object's state has, such as a soft prompt, goes into an entry of loose tensors. Raises
    RecordError if nothing can be saved.
    """

    def __init__(self, state: State, encoder: Encoder = encode_object) -> None:
        self._encoder = encoder
        self.entries: list[Described] = []
        self.notes = list(state.notes)
        self.failures: list[str] = []  # the notes on objects that are missing as a whole, and matter to the training
        self.is_whole, self.lacks_weights = not state.lacks_weights, state.lacks_weights
        self._state, self._refused = state, refusals([named.obj for named in state.objects])
        for named in state.objects:
            if not named.only_checked:
                self._add(named)
        self._check_trained()
        if self.failures and not any(entry.encoded.addresses for entry in self.entries if entry.named.name != POSITION):
            raise RecordError(self.failures[0])

    def verdict(self, *, exact: bool) -> dict[str, Any]:
        """Return the fields of the manifest that say how complete the checkpoint is."""
        return {"exact": exact and self.is_whole, "notes": self.notes, "lacks_weights": self.lacks_weights}

    def note_failure(self, name: str, why: str, *, matters: bool = True) -> None:
        self.notes.append(f"{name} could not be saved: {why.rstrip('.')}.")
        self.failures += self.notes[-1:] if matters else []
        self.is_whole = False

    def _add(self, named: NamedObject) -> None:
        if why := self._refused.get(id(named.obj)):
            self.note_failure(named.name, why)
            self.lacks_weights |= isinstance(named.obj, nn.Module)
            return
        try:
            entry = _describe_beside_threads(named, self._encoder)
        except torch.AcceleratorError:
            raise
        except Exception as error:
            self.note_failure(named.name, reason(error), matters=not self._is_untrained_model(named))
            return
        self.entries.append(entry)
        self.notes += entry.notes if named.name != LOOPS else []
        self.is_whole &= entry.encoded.is_whole or named.name in (POSITION, LOOPS)

    def _is_untrained_model(self, named: NamedObject) -> bool:
        if named is self._state.objects[0] or not isinstance(named.obj, nn.Module):
            return False
        return {id(weight) for weight, _ in self._trained()}.isdisjoint(map(id, parameters_in(named.obj)))

    def _check_trained(self) -> None:
        entries = (entry for entry in self.entries if entry.named.name != LOOPS)  # `restore` does not look there.
        saved = set[tuple[int, int]]().union(*(entry.encoded.addresses for entry in entries))
        for named in self._state.objects:
            if named.only_checked and not saved.issuperset(map(compat.address_of, _changed_by(named.obj))):
                self.notes.append(
                    f"{named.name} is not saved, nor is what it trains resumed: relight.Run was not given it."
                )
                self.is_whole = False
        loose: dict[str, Tensor] = {}
        owners, taken = {}, {OWNERS}
        for tensor, owner in self._trained():
            if (address := compat.address_of(tensor)) not in saved and has_values(tensor):
                saved.add(address)
                loose[name := self._name_of(tensor, owner, taken)], owners[name] = tensor, owner
        if loose:
            self._add_loose(loose, owners)

    def _add_loose(self, loose: dict[str, Tensor], owners: Mapping[str, object]) -> None:
        name = unique_file_name("tensors", {named.name.lower() for named in self._state.objects})
        entry = describe(NamedObject(name, {**loose, OWNERS: owners}))
        lost = [key for key, tensor in loose.items() if compat.address_of(tensor) not in entry.encoded.addresses]
        if lost := [key for key in lost if is_trainable(loose[key])]:
            self.note_failure(listed(lost), why_unstorable(loose[lost[0]]) or "it has no whole values")
            self.lacks_weights = True
        if entry.encoded.addresses:
            self.entries.append(replace(entry, fields=entry.fields | {"kind": LOOSE_TENSORS}))

    def _trained(self) -> Iterator[tuple[Tensor, tuple[str, int] | None]]:
        for named in self._state.objects:
            if isinstance(named.obj, Optimizer) and id(named.obj) not in self._refused:
                yield from ((weight, (named.name, index)) for index, weight in enumerate(parameters_of(named.obj)))
        yield from ((tensor, None) for tensor in self._state.orphans if not self._refused)

    def _name_of(self, tensor: Tensor, owner: tuple[str, int] | None, taken: set[str]) -> str:
        """Name a tensor after its place in a model, its variable, or its place in its optimizer."""
        models = (named for named in self._state.objects if isinstance(named.obj, nn.Module))
        paths = (
            f"{one.name}.{path}" for one in models for path, weight in named_parameters_in(one.obj) if weight is tensor
        )
        name = next(paths, None) or self._state.tensor_names.get(compat.storage_id(tensor) or -1)
        name = name or (f"{owner[0]}.{owner[1]}" if owner else "tensor")
        while name in taken:
            name += "_"
        taken.add(name)
        return name


def _describe_beside_threads(named: NamedObject, encoder: Encoder) -> Described:
    """Describe an object. An optimizer's state grows while it is read, if another thread takes its first step."""
    for _ in range(_READS_BESIDE_THREADS if isinstance(named.obj, Optimizer) and threading.active_count() > 1 else 0):
        with suppress(RuntimeError):
            return describe(named, encoder)
    return describe(named, encoder)


def size_of(content: object) -> int:
    """Return about how many bytes it takes to save the tensors, models and optimizers in nested containers."""
    tensors: list[Tensor] = []
    try:
        leaves = compat.leaves_in(content)
    except RecursionError:  # It holds itself.
        return 0
    for leaf in leaves:
        if issubclass(type(leaf), nn.Module):
            tensors += [*parameters_in(leaf), *buffers_in(leaf)]
        else:
            tensors += compat.tensors_in(list(leaf.state.values()) if issubclass(type(leaf), Optimizer) else leaf)
    dense = [compat.plain_values(tensor) for tensor in tensors if has_values(tensor) and tensor.layout is torch.strided]
    return sum(tensor.nbytes for tensor in dense)


def _changed_by(optimizer: Optimizer) -> list[Tensor]:
    return [*filter(is_trainable, parameters_of(optimizer)), *tensors_of(list(optimizer.state.values()))]
