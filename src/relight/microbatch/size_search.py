"""Remembering how much of a batch fits."""

import math

_FIRST_PATIENCE = 32
_MAX_PATIENCE = 4096


class BatchSizeSearch:
    """Halves the size of a micro-batch when one fails, and now and then tries twice the size.

    It counts elements and not rows, so that a batch of short sequences is not cut for the sake of a long one.
    """

    def __init__(self) -> None:
        self._max_elements = math.inf
        self._before_doubling: float | None = None  # the limit to go back to
        self._largest_fitted = 0.0
        self._patience = _FIRST_PATIENCE
        self._batches_waited = 0

    def limits(self, elements: int) -> bool:
        return elements > self._max_elements

    def count_for(self, rows: int, elements: int) -> int:
        """Return into how many micro-batches a batch of this size has to be cut."""
        if not self.limits(elements):
            return 1
        return math.ceil(rows / max(1, int(self._max_elements * rows / elements + 1e-9)))

    def try_larger(self) -> None:
        """Count a split batch, and after enough of them double the limit. Each time that fails, the wait doubles."""
        self._batches_waited += 1
        if self._batches_waited >= self._patience:
            self._batches_waited, self._before_doubling = 0, self._max_elements
            self._max_elements *= 2

    def fitted(self, elements: float) -> None:
        self._largest_fitted = max(self._largest_fitted, elements)
        if self._before_doubling is not None:
            self._before_doubling, self._patience = None, _FIRST_PATIENCE

    def failed(self, rows: int, elements: float) -> bool:
        """Note a micro-batch that did not fit. Returns False if it only failed because the limit had just doubled."""
        before, self._before_doubling, self._batches_waited = self._before_doubling, None, 0
        if before is not None and before < elements:
            self._max_elements, self._patience = before, min(2 * self._patience, _MAX_PATIENCE)
            return False
        if self._largest_fitted >= elements:
            self._largest_fitted = 0
        self._max_elements = max(elements * math.ceil(rows / 2) / rows, self._largest_fitted)
        return True
