"""Encoding a model's state once, and not in every snapshot. For a large frozen model that took longer than the copy."""

from contextlib import suppress
from dataclasses import dataclass, replace
from operator import attrgetter

from torch import Tensor, nn

from relight.state.serialize.encoding import Encoded
from relight.state.serialize.objects import NamedObject, encode_object
from relight.state.serialize.tensors import identities_of
from relight.torch_utils import module_compat
from relight.torch_utils.modules import modules_in, unwrap


@dataclass(frozen=True)
class _Known:
    """An encoding without its tensors, since the script may want their memory back."""

    signature: list[object]
    encoded: Encoded
    positions: dict[str, int]  # of each key's tensor, among the parameters and buffers


class EncodingCache:
    """Returns a model's last encoding, with the very same `tree`, for as long as only its tensors' values change."""

    def __init__(self) -> None:
        self._known: dict[str, _Known] = {}

    def encode(self, named: NamedObject) -> Encoded:
        """Do what `encode_object` does, but the tensors may be the model's own, and not detached."""
        if not isinstance(named.obj, nn.Module) or (found := _signature_and_tensors(named.obj)) is None:
            return encode_object(named)
        signature, tensors = found
        if (known := self._known.get(named.name)) and known.signature == signature:
            saved = map(tensors.__getitem__, known.positions.values())
            return replace(known.encoded, tensors=dict(zip(known.positions, saved, strict=True)))
        encoded = encode_object(named)
        by_identity = {identity: position for position, identity in enumerate(identities_of(tensors))}
        places = zip(encoded.tensors, identities_of(encoded.tensors.values()), strict=True)
        positions = {key: by_identity[identity] for key, identity in places if identity in by_identity}
        if positions.keys() == encoded.tree.keys() and not encoded.partitioned:  # Each is saved as it is.
            self._known[named.name] = _Known(signature, replace(encoded, tensors={}), positions)
        return encoded


def _signature_and_tensors(model: nn.Module) -> tuple[list[object], list[Tensor]] | None:
    """Return a value that changes whenever the encoding would, and the model's tensors. None if it is no plain one."""
    if (found := module_compat.state_outline(modules_in(unwrap(model)))) is None:
        return None
    outline, members = found
    if not set(classes := list(map(type, members))) <= {Tensor, nn.Parameter, type(None)}:
        return None
    tensors = [member for member in members if member is not None]
    with suppress(RuntimeError):  # A sparse or nested tensor has no address or strides.
        return [
            outline,
            classes,
            list(identities_of(tensors)),
            list(map(attrgetter("requires_grad"), tensors)),
        ], tensors
    return None
