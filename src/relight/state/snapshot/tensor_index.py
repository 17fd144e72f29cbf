"""The tensors of a training state, each once, with what a snapshot needs to know of them."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from relight.state.serialize.objects import NamedObject, describe
from relight.torch_utils.compat import local_part
from relight.torch_utils.modules import parameters_of


class TensorIndex:
    """Numbers the tensors of a state, and sorts their indices into the sets that a snapshot treats differently."""

    def __init__(self, state: Sequence[NamedObject]) -> None:
        self.tensors: list[Tensor] = []
        self.names: list[str] = []
        self.notes: list[str] = []
        self.vital: set[int] = set()  # A NaN elsewhere, as in a metric of the user's, is no reason to doubt the state.
        self._objects: dict[str, tuple[dict[str, Any], dict[str, int]]] = {}
        self._indices: dict[object, int] = {}
        optimizer_state, trained = set[int](), list[Tensor]()
        for named in state:
            description, tensors, notes = describe(named)
            self.notes += notes
            indices = {key: self._add(f"{named.name}.{key}", tensor) for key, tensor in tensors.items()}
            self._objects[named.name] = description, indices
            if isinstance(named.obj, (nn.Module, Optimizer)):
                self.vital.update(indices.values())
            if isinstance(named.obj, Optimizer):
                optimizer_state.update(indices.values())
                trained += parameters_of(named.obj)
        addresses = {local_part(weight).data_ptr() for weight in trained if not nn.parameter.is_lazy(weight)}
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
