"""Cutting a batch by rows, whatever holds its tensors."""

import itertools
from typing import Any

from relight.torch_utils.tree import flatten, leaves_of, map_leaves


class CannotSplit(Exception):
    """A batch cannot be taken in micro-batches. The message says why, as a clause."""


class UnknownReduction(CannotSplit):
    """The micro-batches' weights cannot be read from the loss. The script could give them with `weight=`."""


class BatchSlicer:
    """Finds how many rows a batch has, and cuts ranges of rows out of it. Raises CannotSplit.

    A row is an index into the first dimension of every tensor, and into each list that has an item for each row. What
    has one row, or none, goes to every micro-batch.
    """

    def __init__(self, batch: tuple[Any, ...]) -> None:
        self._batch = batch
        lengths = [len(leaf) for leaf in flatten(batch) if _has_rows(leaf)]
        lists = [len(leaf) for part in batch for leaf in flatten(part, _is_list) if _is_list(leaf)]
        candidates = dict.fromkeys(length for length in [*lengths, *lists] if length > 1)
        for rows in (*candidates, max(lengths or lists, default=1)):
            self.rows = rows
            if not (misfit := self._misfit()):
                return
        raise CannotSplit(misfit)

    def take(self, rows: range) -> tuple[Any, ...]:
        def cut(obj: Any) -> Any:
            by_rows = self._lists_samples(obj) or (_has_rows(obj) and len(obj) == self.rows)
            return obj[rows.start : rows.stop] if by_rows else obj

        return tuple(map_leaves(cut, part, self._lists_samples) for part in self._batch)

    def split(self, count: int) -> list[range]:
        """Return `count` nearly even micro-batches, the larger ones first. Some are empty if there are fewer rows."""
        size, larger = divmod(self.rows, count)
        edges = [number * size + min(number, larger) for number in range(count + 1)]
        return list(itertools.starmap(range, itertools.pairwise(edges)))

    def _lists_samples(self, obj: Any) -> bool:
        """Return whether this is a list with an item for each row, and not a list of inputs as a DataLoader gives."""
        has_item_per_row = _is_list(obj) and len(obj) == self.rows
        return has_item_per_row and {len(leaf) for leaf in flatten(obj) if _has_rows(leaf)} != {self.rows}

    def _misfit(self) -> str | None:
        """Return why the batch cannot have `self.rows` rows, if it cannot."""
        for leaf in (leaf for part in self._batch for leaf in flatten(part, self._lists_samples)):
            if _has_rows(leaf) and len(leaf) not in (1, self.rows):
                return (
                    f"its tensors differ in their first dimension ({self.rows} and {len(leaf)}). Put the rows first, "
                    "and let compute_loss take from outside what is not part of the batch"
                )
            if not (hasattr(leaf, "ndim") or _is_list(leaf) or callable(leaf)) and leaves_of(leaf):
                return f"it has a {type(leaf).__name__}, and only tensors, tuples, lists and dicts can be cut"
        return None


def _has_rows(obj: Any) -> bool:
    return bool(getattr(obj, "ndim", 0))


def _is_list(obj: Any) -> bool:
    return type(obj) in (list, tuple)
