"""Looking at a few elements of many tensors."""

from collections.abc import Iterable
from typing import TypeVar

from torch import Tensor

from relight.torch_utils import finite
from relight.torch_utils.modules import is_dense

_MAX_SAMPLED = 256
_Item = TypeVar("_Item")


def thinned_out(items: list[_Item]) -> list[_Item]:
    """Return at most as many of the items as a check looks at, evenly spread."""
    return items[:: len(items) // _MAX_SAMPLED + 1]


def has_dense_gradient(weight: Tensor) -> bool:
    return is_dense(weight) and weight.grad is not None and is_dense(weight.grad)


def elements_in(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def sample_of(tensor: Tensor, count: int) -> Tensor:
    """Return a copy of about `count` elements that are spread over the tensor. It makes no large temporary."""
    values = tensor.detach()
    if not values.is_contiguous():
        values = values[(0,) * max(values.dim() - 2, 0)][:count].contiguous()
    return values.view(-1)[:: max(1, values.numel() // count) | 1][:count].clone()


def norms_of(tensors: Iterable[Tensor]) -> list[float]:
    """Return the norms of dense tensors, in their order. Costs a sync."""
    order, values = finite.norms(tensor.detach() for tensor in tensors)
    return [norm for _, norm in sorted(zip(order, finite.read_scalars(values), strict=True))]
