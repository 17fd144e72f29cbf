"""The tensors of a training state, each once, with what a snapshot needs to know of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from relight.state.inventory import Inventory
from relight.state.serialize.objects import Described
from relight.state.serialize.tensors import Identity, identities_of
from relight.torch_utils.compat import address_of
from relight.torch_utils.modules import is_torchs_own, parameters_in, parameters_of, unwrap_optimizer


@dataclass
class _Numbering:
    """Gives each tensor an index, and keeps no reference to it. Tied weights share one."""

    names: list[str] = field(default_factory=list)
    of_entries: dict[str, dict[str, int]] = field(default_factory=dict)
    by_identity: dict[Identity, int] = field(default_factory=dict)
    by_address: dict[int, tuple[int, ...]] = field(default_factory=dict)

    def add(self, entry: Described) -> None:
        indices = self.of_entries[entry.named.name] = {}
        for key, identity in zip(entry.tensors, identities_of(entry.tensors.values()), strict=True):
            index = indices[key] = self.by_identity.setdefault(identity, len(self.names))
            if index == len(self.names):
                self.names.append(f"{entry.named.name}.{key}")
                self.by_address[identity[0]] = (*self.by_address.get(identity[0], ()), index)

    def indices_of(self, weights: Sequence[Tensor]) -> set[int]:
        return {index for weight in weights for index in self.by_address.get(address_of(weight)[0], ())}

    def copy(self) -> "_Numbering":
        return _Numbering(*(member.copy() for member in vars(self).values()))


class ModelIndex:
    """The part of an index that has the models' tensors. It serves for as long as their encodings are the same."""

    def __init__(self, models: Sequence[Described] = ()) -> None:
        self.numbering = _Numbering()
        self._made_for = [(entry.encoded.tree, entry.named.kept_elsewhere) for entry in models]
        for entry in models:
            self.numbering.add(entry)
        trainable = [weight for entry in models for weight in parameters_in(entry.named.obj) if weight.requires_grad]
        self.untrained = sorted(set(range(len(self.numbering.names))) - self.numbering.indices_of(trainable))

    def serves(self, models: Sequence[Described]) -> bool:
        pairs = zip(models, self._made_for, strict=False)
        is_same = (entry.encoded.tree is tree and entry.named.kept_elsewhere == kept for entry, (tree, kept) in pairs)
        return len(models) == len(self._made_for) and all(is_same)


class TensorIndex:
    """Numbers the tensors of a state, and sorts their indices into the sets that a snapshot treats differently.

    Pass its `of_models` to the next one.
    """

    def __init__(self, inventory: Inventory, of_models: ModelIndex) -> None:
        models = [entry for entry in inventory.entries if isinstance(entry.named.obj, nn.Module)]
        self.of_models = of_models if of_models.serves(models) else ModelIndex(models)
        numbering = self.of_models.numbering.copy()
        self.names, self.untrained = numbering.names, self.of_models.untrained  # buffers and frozen parameters
        self.tensors: dict[int, Tensor] = {}
        self.vital: set[int] = set()  # A NaN elsewhere, as in a metric of the user's, is no reason to doubt the state.
        self._objects: dict[str, tuple[dict[str, Any], dict[str, int]]] = {}
        self.of_torch_optimizers: set[int] = set()  # their state, which they touch only in an update
        optimizer_state, trained = set[int](), list[Tensor]()
        for entry in inventory.entries:
            if (named := entry.named).name not in numbering.of_entries:
                numbering.add(entry)
            indices = numbering.of_entries[named.name]
            self.tensors.update(zip(indices.values(), entry.tensors.values(), strict=True))
            self._objects[named.name] = entry.fields, indices
            if entry.fields["kind"] != "object":
                self.vital.update(indices.values())
            if isinstance(named.obj, Optimizer):
                optimizer_state.update(indices.values())
                trained += parameters_of(named.obj)
                if is_torchs_own(unwrap_optimizer(named.obj)):
                    self.of_torch_optimizers.update(index for key, index in indices.items() if key.startswith("state."))
        self.weights = numbering.indices_of(trained)
        self.of_torch_optimizers -= self.weights
        self.changed_only_by_update = self.weights | optimizer_state

    def describe_at(self, locations: Mapping[int, object]) -> dict[str, dict[str, Any]]:
        """Return the objects' descriptions, with the location of each of their tensors."""
        return {
            name: {**description, "tensors": {key: locations[index] for key, index in indices.items()}}
            for name, (description, indices) in self._objects.items()
        }
