"""Keeping the gradients that were there before a batch apart from those of an attempt that may fail."""

from torch import Tensor


class GradStash:
    """Holds the leaves' earlier gradients, so that an attempt's own can be rescaled or thrown away."""

    def __init__(self, leaves: list[Tensor]) -> None:
        self._leaves = leaves
        self._earlier: list[tuple[Tensor, Tensor]] = []
        self._apart = False

    def any_earlier(self) -> bool:
        return bool(self._earlier) or any(leaf.grad is not None for leaf in self._leaves)

    def set_apart(self) -> None:
        if not self._apart:
            self._apart = True
            self._earlier = [(leaf, leaf.grad) for leaf in self._leaves if leaf.grad is not None]
            for leaf, _ in self._earlier:
                leaf.grad = None

    def rescale(self, factor: float) -> None:
        for leaf in self._leaves if self._apart and factor != 1 else ():
            if leaf.grad is not None:
                leaf.grad.detach().mul_(factor)

    def discard(self) -> None:
        for leaf in self._leaves if self._apart else ():
            leaf.grad = None
        self.join()

    def join(self) -> None:
        """Add the attempt's gradients to the earlier ones, in place: DDP and flat optimizers keep views of them."""
        for leaf, earlier in self._earlier:
            if leaf.grad is not None and earlier.is_sparse and not leaf.grad.is_sparse:
                earlier = leaf.grad + earlier
            elif leaf.grad is not None:
                earlier.add_(leaf.grad)
            leaf.grad = earlier
        self._earlier, self._apart = [], False
