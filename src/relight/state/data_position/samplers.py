"""What is known of a loader's samplers."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

_PLAIN_SAMPLERS = ("torch.", "torchdata.", "accelerate.", "transformers.", "lightning.", "builtins")


def has_plain_samplers(loader: DataLoader[Any]) -> bool:
    """Return whether all samplers are those of known libraries, which draw random numbers only at a pass's start."""
    return all(type(sampler).__module__.startswith(_PLAIN_SAMPLERS) for sampler in _samplers_in(loader))


def _samplers_in(holder: Any) -> Iterator[Any]:
    for name in ("sampler", "batch_sampler"):
        if (sampler := getattr(holder, name, None)) is not None:
            yield sampler
            yield from _samplers_in(sampler)
