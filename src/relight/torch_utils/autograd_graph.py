"""Walking autograd's graph."""

from collections.abc import Iterator

from torch import Tensor
from torch.autograd.graph import Node


def nodes_from(start: Node | None, seen: set[Node]) -> Iterator[Node]:
    """Yield the nodes that `start` reaches without passing one in `seen`, and add them to `seen`."""
    waiting = [start]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            waiting += [parent for parent, _ in node.next_functions]


def leaf_of(node: Node) -> Tensor | None:
    """Return the tensor whose gradient the node accumulates, if any."""
    return getattr(node, "variable", None) if type(node).__name__ == "AccumulateGrad" else None
