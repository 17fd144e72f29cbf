"""The private names with which autograd's saved tensors are inspected after a failed backward pass."""

import traceback
from collections.abc import Iterator
from contextlib import suppress

from torch import Tensor
from torch.autograd.graph import Node


def outputs_of_backward(error: BaseException) -> list[Tensor]:
    """Return the tensors from which the backward pass had started, if the error comes from one."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    runs = [frame for frame in frames if frame.f_code.co_name == "_engine_run_backward"]
    return [output for output in runs[-1].f_locals["t_outputs"] if isinstance(output, Tensor)] if runs else []


def overwritten_in(node: Node) -> Iterator[Tensor]:
    """Yield the node's saved tensors that have been written to since. torch 2.9 does not give them out."""
    for name in dir(node):
        slot = None
        with suppress(RuntimeError):  # A list of them has been freed.
            slot = getattr(node, name) if name.startswith("_raw_saved_") else None
        # Unpacking through a hook would make a checkpoint recompute.
        if isinstance(saved := getattr(slot, "data", None), Tensor) and getattr(slot, "unpack_hook", None) is None:
            try:
                getattr(node, name.removeprefix("_raw"))
            except RuntimeError:
                yield saved


def unpack_all(node: Node) -> None:
    """Have the node's saved tensors unpacked, through any hooks. Those that are freed or overwritten are left out."""
    for name in dir(node):
        if name.startswith("_saved_") or name == "saved_tensors":
            with suppress(RuntimeError):
                getattr(node, name)
