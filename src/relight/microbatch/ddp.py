"""Letting one rank of DDP work in micro-batches, while the others see the collectives of a whole batch."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from relight.torch_utils import dist_compat
from relight.torch_utils.distributed import world_size
from relight.torch_utils.patching import wrap
from relight.util.patches import Patch


class DdpSync:
    """Holds back DDP's collectives during one call of `run.backward`, and notes what the other ranks have seen."""

    def __init__(self) -> None:
        self.shared = world_size() > 1
        self.other_collectives = False  # whether the loss has begun one that is not DDP's
        self.armed = False  # whether DDP would reduce the gradients of the next backward pass
        self._in_ddp = False
        self._syncing: dict[DistributedDataParallel, bool] = {}  # as the script has set it
        self._calls: Counter[DistributedDataParallel] = Counter()
        self._calls_made_before: Counter[DistributedDataParallel] = Counter()
        self._collectives = 0
        self._last = True

    @property
    def may_retry(self) -> bool:
        """Whether the other ranks have seen nothing of this one's failure."""
        tracks_use = self.armed and any(ddp.find_unused_parameters or ddp.static_graph for ddp in self._syncing)
        return not (self.other_collectives or self._in_ddp or tracks_use)

    @contextmanager
    def following(self) -> Iterator[None]:
        """Intercept DDP's forward passes inside the block. On a single rank this does nothing."""
        with ExitStack() as undo:
            if self.shared:
                undo.callback(self._restore)
                wrap(undo, Patch.DDP_PRE_FORWARD, self._before_forward)
            yield

    @contextmanager
    def forward(self, *, last: bool) -> Iterator[None]:
        """Wrap a forward pass. Only the `last` micro-batch's backward pass reduces the gradients."""
        self._last = last
        self._calls_made_before |= self._calls
        self._calls = Counter()
        with self.watching():
            yield

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Note any collective that begins inside the block and is not DDP's own."""
        self._collectives = dist_compat.collectives_begun() if self.shared else 0
        try:
            yield
        finally:
            self.other_collectives |= self.shared and dist_compat.collectives_begun() > self._collectives

    def _before_forward(self, original: Callable[..., Any], ddp: DistributedDataParallel, *args: Any, **kw: Any) -> Any:
        syncing = self._syncing.setdefault(ddp, ddp.require_backward_grad_sync)
        ddp.require_backward_grad_sync = syncing and self._last
        self.armed |= ddp.require_backward_grad_sync
        self._calls[ddp] += 1
        if self._calls[ddp] <= self._calls_made_before[ddp]:  # The buffers have been broadcast for this call.
            ddp.require_forward_param_sync = False
        elif self._calls[ddp] > 1:
            ddp.require_forward_param_sync = syncing
        self._in_ddp, before = True, dist_compat.collectives_begun()
        inputs = original(ddp, *args, **kw)
        self._in_ddp = False
        self._collectives += dist_compat.collectives_begun() - before
        return inputs

    def _restore(self) -> None:
        for ddp, syncing in self._syncing.items():
            ddp.require_backward_grad_sync = syncing
