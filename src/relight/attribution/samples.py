"""Narrowing a batch down to the samples that hold the bad values."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.utils.data import Subset, default_collate, default_convert

from relight.attribution.ranges import Number, ValidRange, compact
from relight.attribution.refetch import count_in_each_sample
from relight.attribution.violation import Violation
from relight.loop.data.batches import Batch, CandidateBatches
from relight.torch_utils.tree import Path
from relight.util.format import listed, samples_named


@dataclass(frozen=True)
class SampleMatch:
    """The samples behind an incident, and the sentences that say so. Unless `exact`, any of them may be the cause."""

    samples: list[int] | None = None
    exact: bool | None = None
    details: tuple[str, ...] = ()
    batch: Batch | None = None


def whole_batches(candidates: CandidateBatches) -> SampleMatch:
    """Return every sample of the likely batches, for when nothing points to one."""
    batches = candidates.likely
    known = [batch.samples for batch in reversed(batches) if batch.samples]
    if not known or len(known) < len(batches):
        return SampleMatch()
    if len({batch.loader.sampler_id for batch in batches}) > 1:
        return SampleMatch(details=(f"The step drew on several loaders: {'; '.join(map(samples_named, known))}.",))
    samples = [sample for of_batch in known for sample in of_batch]
    if len(samples) == 1 and candidates.sure:
        return exact_match(batches[0], samples)
    held = f"The {'batch' if len(batches) == 1 else f'last {len(batches)} batches'} held {samples_named(samples)}"
    shape = f" and had shape {batches[0].shape}" if len(batches) == 1 and batches[0].shape else ""
    return SampleMatch(samples, False, (f"{held}{shape}.",), batches[0])


def short_batch(candidates: CandidateBatches) -> SampleMatch | None:
    """Return the batch if it is smaller than the one before, as an epoch's last is. Its size is the likely cause."""
    batch = candidates.likely[0] if len(candidates.likely) == 1 else None
    size_before = len(batch.previous_keys) if batch and isinstance(batch.previous_keys, list) else 0
    if not (batch and batch.samples and len(batch.samples) < size_before):
        return None
    held = f"The batch held only {samples_named(batch.samples)}; the one before had {size_before} samples."
    return SampleMatch(batch.samples, False, (held,), batch)


def holding_value(violation: Violation) -> SampleMatch:
    """Return the samples that hold a violation's bad values. An index that the model has computed matches none."""
    candidates, allowed = violation.context.batches, violation.range
    values = None if violation.values is None else compact(violation.values).cpu()
    matches = [
        ((likeness, batch in candidates.likely), batch, path)
        for batch in dict.fromkeys((*candidates.likely, *candidates.recent))
        for path, leaf in batch.leaves.items()
        if (likeness := _likeness(leaf, allowed, violation.value, values))
    ]
    best = max((rating for rating, _, _ in matches), default=None)
    best_leaves = [(batch, path) for rating, batch, path in matches if rating == best]
    verdicts = {(batch, tuple(_samples_where(batch, [path], allowed.outside))) for batch, path in best_leaves}
    if len(verdicts) == 1:
        batch, samples = verdicts.pop()
        return exact_match(batch, list(samples)) if samples else whole_batches(CandidateBatches((batch,)))
    if not matches and values is not None:
        # A batch's tensors may be gone, but its samples can be asked whether they hold just these values.
        bad = values[allowed.outside(values)]
        for batch in (likely for likely in candidates.likely if not likely.whole):
            counts = count_in_each_sample(batch, None, lambda leaf: _occurrences(leaf, bad))
            if counts and sum(counts) == bad.numel():
                return exact_match(batch, _where(batch, counts))
    # A batch that an earlier step has used may be one that the script has long since put aside.
    return (
        whole_batches(candidates) if matches or not all(batch.updates for batch in candidates.likely) else SampleMatch()
    )


def holding_non_finite(candidates: CandidateBatches) -> SampleMatch | None:
    """Return the samples that hold NaN or infinity, or None if there are none or they are from several loaders."""
    found = [(batch, samples) for batch in candidates.likely if (samples := _non_finite_samples(batch))]
    if not found or len({batch.loader.sampler_id for batch, _ in found}) > 1:
        return None
    match = exact_match(found[0][0], [sample for _, samples in found for sample in samples])
    return replace(match, details=("The data itself holds NaN or infinity.", *match.details))


def _non_finite_samples(batch: Batch) -> list[int]:
    def has_any(leaf: Tensor | None) -> bool:
        return leaf is not None and leaf.is_floating_point() and not leaf.isfinite().all()

    # A tensor that had NaN in the batch before too uses it on purpose, for missing targets or in a mask.
    paths = [path for path, leaf in batch.leaves.items() if has_any(leaf)]
    paths = [path for path in paths if not has_any(batch.previous_leaves.get(path))]
    if paths:
        return _samples_where(batch, paths, lambda leaf: ~leaf.isfinite())
    if batch.whole:
        return []
    return _where(batch, count_in_each_sample(batch, None, lambda leaf: int(leaf.isnan().sum())))


def _likeness(leaf: Tensor, allowed: ValidRange, bad_value: Number, values: Tensor | None) -> int:
    """Return 2 if the tensor is what the op got, 1 if that could be a slice or a shuffle of it, else 0.

    Without the `values`, it is 2 if the bad value is the tensor's only one, and 1 if it is its least or greatest.
    """
    if leaf.is_complex() or leaf.dtype == torch.bool or not leaf.numel():
        return 0
    leaf = leaf.cpu().double()
    bad = leaf[allowed.outside(leaf)]
    if not bad.numel():
        return 0
    if values is None:
        return int(bad_value in (bad.min().item(), bad.max().item())) * (1 if bad.unique().numel() > 1 else 2)
    given, given_bad = values.double(), values[allowed.outside(values)].double()
    if given.numel() == leaf.numel() and torch.allclose(given.flatten(), leaf.flatten(), 0, 0, equal_nan=True):
        return 2
    same_bad_values = torch.equal(bad.unique(), given_bad.unique())
    ordinary = given if allowed.ignored is None else given[given != allowed.ignored]
    return int(same_bad_values and bool(torch.isin(ordinary, leaf).all()))


def _occurrences(leaf: Tensor, wanted: Tensor) -> int:
    return 0 if leaf.is_floating_point() != wanted.is_floating_point() else int(torch.isin(leaf, wanted).sum())


def _samples_where(batch: Batch, paths: list[Path], is_bad: Callable[[Tensor], Tensor]) -> list[int]:
    """Return the samples with bad values in the tensors at `paths`, or none if that cannot be told."""
    samples = batch.samples
    if not samples or len(samples) == 1:
        return samples or []
    masks = [is_bad(batch.leaves[path].cpu()) for path in paths]
    stacked = batch.fetcher.collate_fn in (default_collate, default_convert)
    if stacked and all(mask.shape[:1] == (len(samples),) for mask in masks):
        return _where(batch, torch.cat([mask.reshape(len(samples), -1) for mask in masks], 1).sum(1).tolist())
    # Any other collate function may sort, pad, join or transpose, so a row need not be a sample.
    counts = count_in_each_sample(batch, paths, lambda leaf: int(is_bad(leaf).sum()))
    agrees = counts is not None and sum(counts) == sum(int(mask.sum()) for mask in masks)
    return _where(batch, counts) if agrees else []


def _where(batch: Batch, counts: list[int] | None) -> list[int]:
    return [sample for sample, count in zip(batch.samples or [], counts or [], strict=False) if count]


def exact_match(batch: Batch, samples: list[int]) -> SampleMatch:
    samples = sorted(set(samples))
    return SampleMatch(samples, True, (f"{comes_from(samples, batch.fetcher.dataset)}.",), batch)


def comes_from(samples: list[int], dataset: object) -> str:
    """Return the sentence that names the samples, with their indices in the full dataset if it is a Subset."""
    underlying = samples
    while isinstance(dataset, Subset):
        underlying = [int(dataset.indices[sample]) for sample in underlying]
        dataset = dataset.dataset
    where = f"It comes from {samples_named(samples)} of the dataset"
    return where if underlying is samples else f"{where}, a Subset; in the full dataset that is {listed(underlying)}"
