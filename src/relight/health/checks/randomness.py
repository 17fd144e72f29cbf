"""Checks that the data is not the same where it should be random."""

import itertools
import math

from torch.optim import Optimizer
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from relight.health.checks.base import Check, Finding, Observed
from relight.health.worker_seeds import WorkerReport
from relight.loop.data.batches import Batch
from relight.loop.tracker import LoopTracker
from relight.torch_utils import loader_compat
from relight.torch_utils.loader_compat import LoaderIterator

_BITS_BEYOND_CHANCE = 30


def _trained_batch(loop: LoopTracker) -> tuple[Batch, LoaderIterator] | None:
    """Return the batch of a map-style dataset that has just been trained on, and its iterator."""
    batch = loop.batches.current[-1] if loop.batches.current else None
    iterator = batch.loader.iterator() if batch and batch.fetcher and not batch.for_evaluation else None
    return (batch, iterator) if batch and iterator is not None else None


class SameRandomness(Check):
    """Finds a generator that two workers of the training loader, or of two epochs, start from the same state."""

    name = "same-randomness-in-workers"

    def __init__(self, observed: Observed) -> None:
        super().__init__(observed)
        self._passes: set[tuple[int, int]] = set()  # each by its dataset's id and its base seed
        self._first_step = observed.loop.step - 1

    def inspect(self, optimizer: Optimizer) -> None:
        trained = _trained_batch(self.observed.loop)
        if self.finding or trained is None or not trained[0].loader.from_workers:
            return
        self._passes.add((id(trained[0].fetcher.dataset), loader_compat.base_seed_of(trained[1])))
        reports = [each for each in self.observed.worker_seeds.reports() if each.step >= self._first_step]
        reports = [each for each in reports if (each.dataset, each.base_seed) in self._passes]
        pairs = [pair for pair in itertools.combinations(reports, 2) if pair[0].dataset == pair[1].dataset]
        for name in dict.fromkeys(name for report in reports for name in report.streams):
            alike = [(one, other) for one, other in pairs if one.streams.get(name, -1) == other.streams.get(name)]
            self.finding = self.finding or _describe(name, alike)


def _describe(generator: str, alike: list[tuple[WorkerReport, WorkerReport]]) -> Finding | None:
    in_workers = any(one.worker != other.worker for one, other in alike)
    in_epochs = any(one.step != other.step for one, other in alike)
    if not (in_workers or in_epochs):
        return None
    where = " and ".join(["worker of the loader"] * in_workers + ["epoch"] * in_epochs)
    if generator.startswith("dataset."):
        cure = "Each worker gets a copy of it: seed it in a worker_init_fn from "
        cure += "torch.utils.data.get_worker_info().seed, or draw from torch's global generator."
    else:
        cure = "torch gives each worker a new seed in each epoch: in a worker_init_fn, seed only from "
        cure += "torch.utils.data.get_worker_info().seed, and do not set the same seed before each epoch."
    summary = f"The random numbers from {generator} are the same in every {where}, so the augmentations repeat."
    return Finding(summary=summary, cure=cure, is_bug=True)


class SameOrder(Check):
    """Finds a sampler that is to shuffle, and gives the same batch at the same place of several epochs."""

    name = "same-order-each-epoch"

    def __init__(self, observed: Observed) -> None:
        super().__init__(observed)
        self._first_batches: dict[tuple[int, int], tuple[int, list[int]]] = {}  # with their step, by sampler and place
        self._bits = 0.0  # how unlikely the repeats so far would be by chance

    def inspect(self, optimizer: Optimizer) -> None:
        if (trained := _trained_batch(self.observed.loop)) is None or trained[0].updates > 1:
            return
        batch, iterator = trained
        sampler = loader_compat.sample_order_of(iterator)
        is_random = isinstance(sampler, (RandomSampler, SubsetRandomSampler, WeightedRandomSampler))
        if not (is_random or getattr(sampler, "shuffle", None) is True) or not (samples := batch.samples):
            return
        key, step = (id(batch.fetcher.dataset), loader_compat.batches_given(iterator)), self.observed.loop.step
        earlier, before = self._first_batches.setdefault(key, (step, samples))
        if earlier != step:
            surprise = math.lgamma(max(samples) + 2) - math.lgamma(max(samples) + 2 - len(set(samples)))
            self._bits = self._bits + surprise / math.log(2) if samples == before else -math.inf
        if self._bits >= _BITS_BEYOND_CHANCE:
            has_epoch = hasattr(sampler, "set_epoch")
            self.finding = Finding(
                summary=f"The {type(sampler).__name__} is to shuffle, but gives the same order in every epoch.",
                cure="Call sampler.set_epoch(epoch) before each epoch."
                if has_epoch
                else "Set the seed once, and not before each epoch.",
                is_bug=True,
            )
