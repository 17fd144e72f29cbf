"""Quantized weights, which safetensors cannot hold: taking them apart into plain tensors, and putting them together."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from relight.state.serialize.tensors import SAFETENSORS_DTYPES
from relight.torch_utils import compat
from relight.torch_utils.modules import joined, named_modules_in


def parts_of(tensor: Tensor) -> dict[str, Any] | None:
    """Return the plain tensors and numbers that a quantized tensor consists of, or None for any other tensor."""
    if tensor.is_meta or tensor.layout is not torch.strided:
        return None
    if inner := compat.inner_tensors(tensor):  # as torchao's and Quanto's weights have
        return inner
    if not tensor.is_quantized:
        return {"bytes": tensor.view(torch.uint8), "dtype": tensor.dtype} if _is_small_float(tensor) else None
    if tensor.dtype not in (torch.qint8, torch.quint8, torch.qint32):
        return None
    if tensor.qscheme() == torch.per_tensor_affine:
        return {"values": tensor.int_repr(), "scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
    scale, zero_point = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return {"values": tensor.int_repr(), "scale": scale, "zero_point": zero_point, "axis": tensor.q_per_channel_axis()}


def from_parts(present: Any, parts: Mapping[str, Any]) -> Any:
    """Return a tensor of the kind of `present` that has these parts. Only the script can make a tensor of its class."""
    if not isinstance(present, Tensor):
        return parts
    if inner := compat.inner_tensors(present):
        for name, tensor in inner.items():
            if parts[name] is not tensor:
                tensor.detach().copy_(parts[name])
        return present
    if present.is_quantized:
        return compat.quantized_from(**{name: _own(value) for name, value in parts.items()})
    return parts["bytes"].view(parts["dtype"])


def load_quant_states(model: nn.Module, state: dict[str, Any]) -> None:
    """Load the scales of bitsandbytes' layers, and take them out of `state`.

    A 4-bit layer's `load_state_dict` always refuses them, and an 8-bit layer's does after its first forward pass.
    """
    if "bitsandbytes.nn" not in sys.modules:
        return
    layer: Any
    for path, layer in named_modules_in(model):
        weight = joined(path, "weight")
        if f"{weight}.absmax" in state and (own := getattr(layer.weight, "quant_state", None)) is not None:
            saved = {name: state.pop(f"{weight}.{name}").clone() for name in own.as_dict(packed=True)}
            layer.quant_state = layer.weight.quant_state = type(own).from_dict(saved, layer.weight.device)
        elif (scales := joined(path, "SCB")) in state and getattr(layer.weight, "SCB", True) is None:
            layer.state.SCB.copy_(state.pop(scales))


def _is_small_float(tensor: Tensor) -> bool:
    return tensor.itemsize == 1 and tensor.dtype not in SAFETENSORS_DTYPES and not compat.is_wrapper_subclass(tensor)


def _own(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value  # A layer keeps the scales that it is given.
