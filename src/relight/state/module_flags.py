"""Saving what no state dict holds: `training`, `requires_grad`, and gradients that await a slower optimizer."""

from collections.abc import Container, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from relight.torch_utils.modules import modules_in, parameters_in, parameters_of, unwrap


def record(objects: Mapping[str, Any], holding_gradients: Container[Optimizer]) -> dict[str, Any]:
    """Return each model's flags, and the gradients of the optimizers in `holding_gradients`."""
    found: dict[str, Any] = {}
    for name, obj in objects.items():
        if isinstance(obj, nn.Module):
            found[name] = {
                "training": [getattr(module, "training", True) for module in modules_in(unwrap(obj))],
                "requires_grad": [parameter.requires_grad for parameter in parameters_in(obj)],
            }
        elif isinstance(obj, Optimizer) and obj in holding_gradients:
            found[name] = {"gradients": [parameter.grad for parameter in parameters_of(obj)]}
    return found


def restore(objects: Mapping[str, Any], found: Mapping[str, Any]) -> list[Optimizer]:
    """Put back what `record` returned, and return the optimizers that hold gradients."""
    holding = []
    for name, fields in found.items():
        obj = objects.get(name)
        if isinstance(obj, nn.Module):
            modules = modules_in(unwrap(obj))
            if len(modules) == len(fields["training"]):  # They differ if a part has been compiled since.
                for module, training in zip(modules, fields["training"], strict=True):
                    module.training = training
            for parameter, wanted in zip(parameters_in(obj), fields["requires_grad"], strict=False):
                parameter.requires_grad = wanted
        elif isinstance(obj, Optimizer):
            for tensor, gradient in zip(parameters_of(obj), fields["gradients"], strict=True):
                tensor.grad = None if gradient is None else gradient.to(tensor.device)
            holding.append(obj)
    return holding
