"""The tensors of a training state, each once, with what a snapshot needs to know of them."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from relight.state.inventory import Inventory
from relight.torch_utils.compat import address_of
from relight.torch_utils.modules import parameters_in, parameters_of


class TensorIndex:
    """Numbers the tensors of a state, and sorts their indices into the sets that a snapshot treats differently."""

    def __init__(self, inventory: Inventory) -> None:
        self.tensors: dict[int, Tensor] = {}
        self.names: list[str] = []
        self.vital: set[int] = set()  # A NaN elsewhere, as in a metric of the user's, is no reason to doubt the state.
        self._objects: dict[str, tuple[dict[str, Any], dict[str, int]]] = {}
        self._indices: dict[object, int] = {}
        optimizer_state, of_models, trained, trainable = set[int](), set[int](), list[Tensor](), list[Tensor]()
        for entry in inventory.entries:
            named, description, tensors = entry.named, entry.fields, entry.tensors
            indices = {key: self._add(f"{named.name}.{key}", tensor) for key, tensor in tensors.items()}
            self._objects[named.name] = description, indices
            if description["kind"] != "object":
                self.vital.update(indices.values())
            if isinstance(named.obj, nn.Module):
                of_models.update(indices.values())
                trainable += [weight for weight in parameters_in(named.obj) if weight.requires_grad]
            if isinstance(named.obj, Optimizer):
                optimizer_state.update(indices.values())
                trained += parameters_of(named.obj)
        self.weights = self._indices_of(trained)
        self.untrained = sorted(of_models - self._indices_of(trainable))  # buffers and frozen parameters
        self.changed_only_by_update = self.weights | optimizer_state

    def describe_at(self, locations: Mapping[int, object]) -> dict[str, dict[str, Any]]:
        """Return the objects' descriptions, with the location of each of their tensors."""
        return {
            name: {**description, "tensors": {key: locations[index] for key, index in indices.items()}}
            for name, (description, indices) in self._objects.items()
        }

    def _indices_of(self, weights: list[Tensor]) -> set[int]:
        addresses = {address_of(weight)[0] for weight in weights}
        return {index for index, tensor in self.tensors.items() if tensor.data_ptr() in addresses}

    def _add(self, name: str, tensor: Tensor) -> int:
        """Return the tensor's index. Tied weights share one."""
        identity = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.device)
        if (index := self._indices.setdefault(identity, len(self.names))) == len(self.names):
            self.names.append(name)
            self.tensors[index] = tensor
        return index
