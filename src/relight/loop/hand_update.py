"""The script's own update of its weights, where it uses no optimizer of torch's."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from relight.torch_utils import compat
from relight.util.weak import alive


class HandUpdate(Optimizer):
    """Stands in for an optimizer towards the gate and the search for the state. It never steps, and is never saved."""

    def __init__(self) -> None:  # Optimizer's own would import torch._dynamo.
        self.defaults, self.state = {}, defaultdict(dict)
        self._groups: list[list[weakref.ref[Tensor]]] = []

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [{"params": alive(group)} for group in self._groups]

    def add_weights(self, weights: Sequence[Tensor], on_loss: Callable[[object], None]) -> bool:
        """Add those that are new, and return whether there were any. `on_loss` is called when one is freed."""
        known = {id(weight) for group in self._groups for weight in alive(group)}
        if new := [weakref.ref(weight, on_loss) for weight in weights if id(weight) not in known]:
            self._groups.append(new)
        return bool(new)


class WeightMarks:
    """Tells which of some tensors have been changed since it was made, without keeping them alive.

    A write through `.data` leaves no trace but in the values. So `by_value` compares norms too, which costs a sync.
    """

    def __init__(self, weights: Sequence[Tensor], *, by_value: bool) -> None:
        self._weights = list(map(weakref.ref, weights))
        self._versions = list(map(_version, weights))
        self._norms = _norms(self.weights) if by_value else None

    @property
    def weights(self) -> list[Tensor]:
        """Those that can still be read. FSDP frees the memory under a tensor that it has gathered."""
        return [weight for weight in alive(self._weights) if weight.untyped_storage().nbytes()]

    def written(self) -> list[Tensor]:
        """Return those that torch has seen a write to."""
        pairs = ((reference(), version) for reference, version in zip(self._weights, self._versions, strict=True))
        return [weight for weight, version in pairs if weight is not None and _version(weight) != version]

    def changed(self) -> list[Tensor]:
        if (written := self.written()) or self._norms is None:
            return written
        norms = _norms(weights := self.weights)
        return [weight for weight in weights if self._norms.get(id(weight)) not in (None, norms[id(weight)])]


def _version(weight: Tensor) -> tuple[int, int]:
    return compat.version(weight), compat.storage_id(weight)


@torch.no_grad()
def _norms(weights: Sequence[Tensor]) -> dict[int, str]:
    """Return each tensor's norm by its id, as text, in which NaN equals NaN."""
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for weight in weights:
        groups[weight.device, weight.dtype].append(weight)
    found: dict[int, str] = {}
    for (_, dtype), group in groups.items():
        norms = torch.stack(list(compat.norms(group, torch.promote_types(dtype, torch.float32)))).tolist()
        found.update(zip(map(id, group), map(repr, norms), strict=True))
    return found
