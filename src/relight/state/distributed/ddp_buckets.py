"""DDP's gradient buckets, which an exact resume of three or more ranks must rebuild.

After its first backward pass DDP rearranges its buckets in the order in which the gradients came. A gradient's place in
its bucket decides the order in which the ranks' values are added, so a resume's first step would round otherwise.
"""

import functools
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from relight.loop.models import ModelRegistry
from relight.state.distributed.rank_ownership import world_wide_ddp
from relight.torch_utils import dist_compat, distributed
from relight.torch_utils.modules import named_parameters_in


class DdpBucketOrder:
    """Records the order in which each DDP model's gradients first arrive, and replays it after a resume."""

    def __init__(self, models: ModelRegistry) -> None:
        self._models = models
        self._has_hooks = False
        self._orders: list[dict[int, None]] = []  # ordered sets of parameter indices
        self._hooks = ExitStack()

    def follow(self) -> None:
        """Note the order of the next backward pass, unless that has been seen to."""
        if not self._has_hooks:
            self._add_hooks()

    def start_anew(self) -> None:
        """Look for the models again. The script has made another optimizer."""
        self._has_hooks = False

    def record(self) -> list[list[int]]:
        """Return each DDP model's parameters in the order of their first gradients."""
        self.follow()
        if all(self._orders):
            self._hooks.close()
        return [list(order) for order in self._orders]

    def rebuild(self, orders: list[list[int]]) -> None:
        """Make DDP arrange its buckets in the recorded orders. Every rank calls this before its first backward pass."""
        for parallel, order in zip(self._add_hooks(), orders, strict=False):
            parameters = dist_compat.reduced_parameters(parallel)
            if sorted(order) == list(range(len(parameters))) and all(weight.grad is None for weight in parameters):
                dist_compat.rehearse_backward(parallel, [parameters[index] for index in order])
                for parameter in parameters:
                    parameter.grad = None

    def _add_hooks(self) -> list[Any]:
        """Add the hooks, and return the DDP models."""
        self._hooks.close()
        self._has_hooks, self._orders, parallels = True, [], []
        if distributed.world_size() > 2:  # Two values add up alike in either order.
            self._models.search()
            found = [
                ddp for ddp in world_wide_ddp(self._models) if not (ddp.find_unused_parameters or ddp.static_graph)
            ]
            # The search's order differs from process to process.
            parallels = sorted(found, key=lambda ddp: [(name, one.shape) for name, one in named_parameters_in(ddp)])
        for parallel in parallels:
            order: dict[int, None] = {}
            self._orders.append(order)
            for index, parameter in enumerate(dist_compat.reduced_parameters(parallel)):
                hook = functools.partial(_note_gradient, order, index)
                self._hooks.enter_context(parameter.register_post_accumulate_grad_hook(hook))
        return parallels


def _note_gradient(order: dict[int, None], index: int, _parameter: Tensor) -> None:
    order.setdefault(index)
