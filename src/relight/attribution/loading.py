"""Naming the sample behind a loader's error, from what was seen where it failed."""

from collections.abc import Sequence
from dataclasses import replace

from torch.utils.data import default_collate

from relight.attribution.samples import SampleMatch, exact_match, whole_batches
from relight.loop.data.batches import Batch, CandidateBatches
from relight.loop.data.outlines import Difference, differences
from relight.util.files import display_path
from relight.util.format import format_bytes, listed

_MAX_KINDS_NAMED = 3


def failing_to_load(batch: Batch) -> SampleMatch:
    """Return the samples of a batch that a loader has failed to give."""
    failure, match = batch.failure, whole_batches(CandidateBatches((batch,), (), True))
    if failure is None:
        return match
    if failure.row is not None and batch.samples:
        match = exact_match(batch, [batch.samples[failure.row]])
    elif failure.row is not None:
        match = SampleMatch(details=(f"It comes from {_named(batch, failure.row)}.",))
    if files := [f"{display_path(path)} ({format_bytes(size)})" for path, size in failure.files.items()]:
        return replace(match, details=(*match.details, f"The code that failed was working on {listed(files)}."))
    found = differences(failure.outlines or ())
    # Any other function may mean to join unequal samples, or may have sorted them.
    if batch.fetcher and batch.fetcher.collate_fn is default_collate and batch.samples and found:
        odd = {tuple(difference.odd_rows) for difference in found}
        if len(odd) == 1 and found[0].odd_rows:
            match = exact_match(batch, [batch.samples[row] for row in found[0].odd_rows])
        return replace(match, details=(*match.details, sentence_on(batch, found[0])))
    if suspect := next((difference for difference in found if difference.odd_rows), None):
        return replace(match, details=(*match.details, f"Probably this is why: {_described(batch, suspect)}."))
    return match


def sentence_on(batch: Batch, difference: Difference) -> str:
    clause = _described(batch, difference)
    return f"{clause[0].upper()}{clause[1:]}."


def _described(batch: Batch, difference: Difference) -> str:
    """Return a clause such as "sample 7 has None at [1], where the others have a number"."""
    first_rows = {description: row for row, description in reversed(difference.descriptions.items())}
    rows: Sequence[int] = difference.odd_rows or sorted(first_rows.values())
    is_, are, at = ("has", "have", f" at {difference.part}") if difference.part else ("is", "are", "")
    clauses = [f"{_named(batch, row)} {is_} {difference.descriptions[row]}" for row in rows[:_MAX_KINDS_NAMED]]
    if not difference.odd_rows:
        return f"the samples differ{at}: {', '.join(clauses)}"
    others = "the others" if len(rows) <= _MAX_KINDS_NAMED else "most"
    return f"{listed(clauses)}{at}, where {others} {are} {'each ' * (not at)}{difference.usual}"


def _named(batch: Batch, row: int) -> str:
    if batch.samples:
        return f"sample {batch.samples[row]}"
    return f"sample {batch.keys[row]!r}" if batch.fetcher else f"item {row} of the batch"
