"""Copying optimizers before a step that can be judged only afterwards."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from relight.torch_utils.finite import finiteness, read_scalars
from relight.torch_utils.modules import can_refill, distinct, is_trainable, parameters_of


class OptimizerBackup:
    """The weights, the state and the settings of some optimizers."""

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self.optimizers = optimizers
        self._weights = [(weight, weight.detach().clone()) for weight in self._parameters()]
        self._groups = [(group, dict(group)) for optimizer in optimizers for group in optimizer.param_groups]
        self._states = [{key: _copied(state) for key, state in optimizer.state.items()} for optimizer in optimizers]
        # A CUDA graph has the addresses of these built in.
        self._on_device = [
            (state[key], name, value)
            for optimizer, state in zip(optimizers, self._states, strict=True)
            for key, present in optimizer.state.items()
            if type(present) is dict
            for name, value in present.items()
            if can_refill(value)
        ]

    def restore(self) -> None:
        for state, name, tensor in self._on_device:
            if tensor.shape == state[name].shape:
                state[name] = tensor.detach().copy_(state[name])
        for parameter, weights in self._weights:
            parameter.data.copy_(weights)
        for group, settings in self._groups:
            group.update(settings)
        for optimizer, state in zip(self.optimizers, self._states, strict=True):
            optimizer.state.clear()
            optimizer.state.update(state)

    def non_finite_count(self) -> int:
        """Return how many of the optimizers' weights and state tensors hold NaN or infinity now. Costs a sync."""
        states = [state for optimizer in self.optimizers for state in optimizer.state.values()]
        values = [value for state in states for value in (state.values() if isinstance(state, dict) else [state])]
        tensors = [value.detach() for value in (*self._parameters(), *values) if isinstance(value, Tensor)]
        return read_scalars(list(map(finiteness, tensors))).count(False)

    def _parameters(self) -> list[Tensor]:
        weights = (weight for optimizer in self.optimizers for weight in parameters_of(optimizer))
        return distinct(list(filter(is_trainable, weights)))


def _copied(value: Any) -> Any:
    """Copy a part of the state. L-BFGS's history is a list of tensors that never change, so only the list is copied."""
    if type(value) is dict:
        return {name: _copied(member) for name, member in value.items()}
    return value.clone() if isinstance(value, Tensor) else list(value) if isinstance(value, list) else value
