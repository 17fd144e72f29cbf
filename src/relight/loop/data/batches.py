"""Tracking which samples of which dataset the script is working on, by watching every DataLoader."""

import contextlib
import linecache
import operator
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from relight.loop.data.failures import LoadFailure, failure_behind
from relight.loop.data.prefetchers import PrefetchStyle, current_prefetch_style
from relight.torch_utils import loader_compat
from relight.torch_utils.callsite import current_site
from relight.torch_utils.loader_compat import LoaderIterator
from relight.torch_utils.tree import Leaves, leaves_of

# What is kept of a batch once the script has asked for the next, and for how long.
_KEPT_BYTES = 1 << 20
_RECENT_BATCHES = 8


@dataclass(eq=False, kw_only=True)
class LoaderState:
    """What is known of one iterator over a DataLoader."""

    iterator: weakref.ref[LoaderIterator]
    sampler_id: int
    from_workers: bool
    loop: str | None = None  # see `loop_name`
    prefetch: PrefetchStyle = field(default_factory=PrefetchStyle)
    waiting: "deque[Batch]" = field(default_factory=deque)  # fetched, but still held by the prefetcher
    requests: dict[int, Any] = field(default_factory=dict)  # the keys of each batch that has been asked for
    untrained: int = 0  # batches fetched since the last backward pass
    lead: int = 0  # what `untrained` was at the first backward pass: 2 where an unknown wrapper fetches ahead
    last_run: int = 0  # what `untrained` was at the latest backward pass

    @property
    def candidate_count(self) -> int:
        """How many of the latest batches the script may be working on."""
        return max(1, self.lead, self.untrained or self.last_run)


@dataclass(eq=False, kw_only=True)
class Batch:
    """A batch that a DataLoader has given, with what is needed to name its samples and to fetch it again."""

    loader: LoaderState
    fetcher: Any  # None for an iterable dataset
    for_evaluation: bool
    keys: Any = None  # what the sampler gave
    leaves: Leaves = field(default_factory=dict)
    shape: tuple[int, ...] | None = None
    whole: bool = True  # whether `leaves` still has every tensor
    previous_leaves: Leaves = field(default_factory=dict)
    previous_keys: Any = None
    updates: int = 0
    failure: LoadFailure | None = None  # if the loader has raised an error in its place

    @property
    def samples(self) -> list[int] | None:
        """The indices of the batch's samples, or None where the dataset has no integer indices."""
        return None if self.fetcher is None else samples_of(self.keys)

    @property
    def plain_keys(self) -> list[int] | int | None:
        """The keys for which the dataset gives this batch again."""
        samples = self.samples
        if samples and not isinstance(self.keys, (list, range)) and not getattr(self.keys, "ndim", 0):
            return samples[0]
        return samples

    def release_tensors(self, kept_bytes: int) -> None:
        """Let go of the tensors, except for the smallest ones that fit into `kept_bytes`."""
        self.previous_leaves = {}
        if not self.loader.from_workers and sum([leaf.nbytes for leaf in self.leaves.values()]) <= kept_bytes:
            return
        kept = {}
        for path, leaf in sorted(self.leaves.items(), key=lambda item: item[1].nbytes) if kept_bytes >= 0 else ():
            if (kept_bytes := kept_bytes - leaf.nbytes) >= 0:
                # A worker's tensor holds a file descriptor, and those run out.
                kept[path] = leaf.clone() if leaf.is_cpu and leaf.is_shared() else leaf
        self.whole &= len(kept) == len(self.leaves)
        self.leaves = kept


class CandidateBatches(NamedTuple):
    """The batches that an op or a loss may have come from, newest first."""

    likely: tuple[Batch, ...] = ()  # empty if there is no telling
    recent: tuple[Batch, ...] = ()
    sure: bool = False  # whether `likely` is known to be just what the step is made of


class BatchTracker:
    """Follows the batches of all DataLoaders, to tell which of them an op or a loss came from."""

    def __init__(self) -> None:
        self._loader_states: weakref.WeakKeyDictionary[LoaderIterator, LoaderState] = weakref.WeakKeyDictionary()
        self._recent: list[Batch] = []
        self._trained_on = False
        self._training_samplers: set[int] = set()
        self._candidates: CandidateBatches | None = None
        self.current: list[Batch] = []  # more than one where a step draws on several loaders
        self.fetching: Batch | None = None
        self._recorded: list[Batch] | None = None
        self.persistent_samplers: set[int] = set()

    @property
    def latest(self) -> Batch | None:
        return self._recent[-1] if self._recent else None

    def candidates(self) -> CandidateBatches:
        """Return the batches that the script may be working on just now."""
        if self.fetching:
            return CandidateBatches((self.fetching,), (), True)
        if self._candidates is None:
            self._candidates = self._find_candidates()
        return self._candidates

    def in_training_batch(self) -> bool:
        """Return whether the newest batch awaits training, and its loader has served for training before."""
        fresh = bool(self.current) and not self._trained_on
        return fresh and self.current[-1].loader.sampler_id in self._training_samplers

    def has_trained_on(self, iterator: LoaderIterator) -> bool:
        return id(loader_compat.sampler_of(iterator)) in self._training_samplers

    def in_loop(self) -> bool:
        """Return whether a batch awaits training. A batch from `next(iter(loader))` is only a look at the data."""
        return bool(self.current) and not self._trained_on and self.current[-1].loader.iterator() is not None

    def note_training(self) -> None:
        """Note that a backward pass has used the current batches."""
        self._trained_on = True
        for batch in self.current:
            loader = batch.loader
            if not batch.for_evaluation and loader.untrained:
                self._training_samplers.add(loader.sampler_id)
                loader.lead, loader.last_run, loader.untrained = loader.lead or loader.untrained, loader.untrained, 0

    def note_update(self) -> None:
        self.note_training()
        self.current = [batch for batch in self.current if batch.loader.iterator() is not None]
        self._recent = [batch for batch in self._recent if batch.loader.iterator() is not None]
        self._candidates = None
        for batch in self.current:
            batch.updates += 1

    def forget(self, *, keep_untrained: bool) -> None:
        """Let go of all batches, or of all but those that still await training."""
        untrained = [batch for batch in self.current if not (self._trained_on or batch.for_evaluation)]
        self.current = untrained if keep_untrained else []
        self._recent, self._candidates = list(self.current), None

    def record_next(self, iterator: Iterator[Any]) -> tuple[Any, list[Batch]]:
        """Return `next(iterator)`, and the batches that DataLoaders have given for it."""
        self._recorded = []
        try:
            return next(iterator), self._recorded
        finally:
            self._recorded = None

    def around_request(self, original: Callable[[LoaderIterator], Any], iterator: LoaderIterator) -> Any:
        """Wrap the loader's `_next_index`, and remember the keys that its sampler gives."""
        keys = original(iterator)
        keys_now = list(keys) if isinstance(keys, list) else keys  # A sampler may reuse its list.
        loader = self._state_of(iterator)
        loader.requests[loader_compat.ticket_of_next_request(iterator)] = keys_now
        if self.fetching is not None and self.fetching.loader is loader and not loader.from_workers:
            self.fetching.keys = keys_now
        return keys

    def fetch(self, original: Callable[[LoaderIterator], Any], iterator: LoaderIterator) -> Any:
        """Wrap the loader's `__next__`, and record the batch that it gives."""
        loader = self._state_of(iterator)
        if loader.loop is None:
            loader.loop, loader.prefetch = loop_name(iterator), current_prefetch_style()
        for_evaluation = loader.prefetch.evaluates or not torch.is_grad_enabled()
        batch = Batch(loader=loader, fetcher=loader_compat.fetcher_of(iterator), for_evaluation=for_evaluation)
        if not loader.prefetch.ahead:
            self._begin(batch)
        elif not loader_compat.has_yielded(iterator):  # With persistent workers, one iterator serves every epoch.
            loader.waiting.clear()
        self.fetching = batch
        try:
            data = original(iterator)
        except StopIteration:
            if loader.prefetch.ahead:
                self._hand_over(loader, kept_back=0)
            else:
                self.current.remove(batch)
                self._recent.remove(batch)
                loader.untrained -= 1
            raise
        except Exception as error:
            batch.failure = failure_behind(error)
            if loader.prefetch.ahead:
                self._begin(batch)
            raise
        finally:
            self.fetching = self._candidates = None
            batch.keys = self._answered_request(loader, iterator)
        with contextlib.suppress(Exception):  # The batch is an object of the user's, and may do anything.
            batch.leaves = leaves_of(data)
        if batch.leaves:
            batch.shape = tuple(next(iter(batch.leaves.values())).shape)
        if self._recorded is not None:
            self._recorded.append(batch)
        if loader.prefetch.ahead:
            loader.waiting.append(batch)
            self._hand_over(loader, kept_back=1)
        return data

    def move_within_group(self) -> None:
        """Go on to the next of the batches that a prefetcher has taken for one update."""
        for loader in [batch.loader for batch in self.current if batch.loader.prefetch.grouped]:
            if loader.waiting:
                self._begin(loader.waiting.popleft())

    def _hand_over(self, loader: LoaderState, kept_back: int) -> None:
        """Note that a prefetcher passes on the batch that it has held back."""
        if len(loader.waiting) <= kept_back:
            return
        if loader.prefetch.grouped and loader.untrained:
            loader.waiting[-1 - kept_back].release_tensors(_KEPT_BYTES)
            return
        while len(loader.waiting) > kept_back + 1:  # The rest of a group that was broken off.
            loader.waiting.popleft()
        self._begin(loader.waiting.popleft())

    def _state_of(self, iterator: LoaderIterator) -> LoaderState:
        loader = self._loader_states.get(iterator)
        if loader is None:
            sampler_id, workers = id(loader_compat.sampler_of(iterator)), loader_compat.has_workers(iterator)
            loader = self._loader_states[iterator] = LoaderState(
                iterator=weakref.ref(iterator), sampler_id=sampler_id, from_workers=workers
            )
            if loader_compat.has_persistent_workers(iterator):
                self.persistent_samplers.add(sampler_id)
        return loader

    def _begin(self, batch: Batch) -> None:
        """Make this the batch that the script works on, and release those that it replaces."""
        loader, self._candidates = batch.loader, None
        kept = []
        for other in self.current:
            if self._trained_on or other.for_evaluation or other.loader is loader or other.loader.iterator() is None:
                other.release_tensors(_KEPT_BYTES)
            else:
                kept.append(other)
            if other.loader is loader:
                batch.previous_leaves, batch.previous_keys = other.leaves, other.keys
        self.current, self._trained_on = [*kept, batch], False
        loader.untrained += 1
        self._recent.append(batch)
        if len(self._recent) > _RECENT_BATCHES and (oldest := self._recent.pop(0)) not in self.current:
            oldest.release_tensors(-1)

    def _find_candidates(self) -> CandidateBatches:
        recent = tuple(self._recent[::-1])
        if len(self.current) == 1 and (only := self.current[0]) is self.latest and only.loader.candidate_count == 1:
            return CandidateBatches((only,), recent, not only.updates)  # The common case of what follows.
        current = self.current[-1:] if self.current and self.current[-1].for_evaluation else self.current
        likely: list[Batch] = []
        for batch in reversed(current):
            count = batch.loader.candidate_count
            evaluating = batch.for_evaluation or (count > _RECENT_BATCHES and not batch.loader.lead)
            if count > _RECENT_BATCHES and not evaluating:
                return CandidateBatches((), recent)
            likely += [batch] if evaluating else [other for other in recent if other.loader is batch.loader][:count]
        sure = len(likely) == len(current) and not any(batch.updates for batch in likely)
        return CandidateBatches(tuple(likely), recent, sure)

    @staticmethod
    def _answered_request(loader: LoaderState, iterator: LoaderIterator) -> Any:
        outstanding = loader_compat.outstanding_tickets(iterator)
        answered = [loader.requests.pop(ticket) for ticket in sorted(loader.requests) if ticket not in outstanding]
        return answered[0] if answered else None  # Any others are left over from an abandoned epoch.


def samples_of(keys: Any) -> list[int] | None:
    """Return what a sampler has given as a list of indices, or None if they are no integers."""
    keys = keys.tolist() if hasattr(keys, "tolist") else keys
    try:
        return list(map(operator.index, keys if isinstance(keys, (list, range)) else [keys]))
    except TypeError:
        return None


def loop_name(iterator: LoaderIterator) -> str:
    """Return a name for the loop over this iterator that is the same in another run of the script.

    One line may serve training and validation, so the name includes the data.
    """
    fetcher, data = loader_compat.fetcher_of(iterator), "stream"
    with contextlib.suppress(Exception):
        data = f"{type(fetcher.dataset).__name__} of {len(fetcher.dataset)}"
    return f"{loop_line()}  # {data}{'' if torch.is_grad_enabled() else ', no_grad'}"


def loop_line() -> str:
    """Return the text of the user's present line, which names a loop even after edits elsewhere in the script."""
    site = current_site()
    return linecache.getline(site.file or "", site.line or 0).strip()
