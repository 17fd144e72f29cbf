"""The tensors of a training state, each once, with what a snapshot needs to know of them."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from relight.state.inventory import Inventory
from relight.torch_utils.compat import address_of
from relight.torch_utils.modules import parameters_of


class TensorIndex:
    """Numbers the tensors of a state, and sorts their indices into the sets that a snapshot treats differently."""

    def __init__(self, inventory: Inventory) -> None:
        self.tensors: list[Tensor] = []
        self.names: list[str] = []
        self.vital: set[int] = set()  # A NaN elsewhere, as in a metric of the user's, is no reason to doubt the state.
        self._objects: dict[str, tuple[dict[str, Any], dict[str, int]]] = {}
        self._indices: dict[object, int] = {}
        optimizer_state, trained = set[int](), list[Tensor]()
        for entry in inventory.entries:
            named, description, tensors = entry.named, entry.fields, entry.tensors
            indices = {key: self._add(f"{named.name}.{key}", tensor) for key, tensor in tensors.items()}
            self._objects[named.name] = description, indices
            if description["kind"] != "object":
                self.vital.update(indices.values())
            if isinstance(named.obj, Optimizer):
                optimizer_state.update(indices.values())
                trained += parameters_of(named.obj)
        addresses = {address_of(weight)[0] for weight in trained}
        self.weights = {index for index, tensor in enumerate(self.tensors) if tensor.data_ptr() in addresses}
        self.changed_only_by_update = self.weights | optimizer_state

    def describe_at(self, locations: Mapping[int, object]) -> dict[str, dict[str, Any]]:
        """Return the objects' descriptions, with the location in the slot of each of their tensors."""
        return {
            name: {**description, "tensors": {key: locations[index] for key, index in indices.items()}}
            for name, (description, indices) in self._objects.items()
        }

    def _add(self, name: str, tensor: Tensor) -> int:
        """Return the tensor's index. Tied weights share one."""
        identity = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.device)
        if self._indices.setdefault(identity, len(self.tensors)) == len(self.tensors):
            self.names.append(name)
            self.tensors.append(tensor)
        return self._indices[identity]
