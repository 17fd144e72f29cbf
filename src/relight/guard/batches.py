"""Which samples of which dataset the script is working on, learned by watching every DataLoader."""

import contextlib
import linecache
import operator
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from relight.guard import torch_private
from relight.guard.leaves import Leaves, leaves_of
from relight.guard.readers import Reader, present_reader
from relight.guard.site import current_site
from relight.guard.torch_private import LoaderIterator

# What is kept of a batch once the script has asked for the next, and for how long.
_KEPT_BYTES = 1 << 20
_RECENT_BATCHES = 8


@dataclass(eq=False, kw_only=True)
class Stream:
    """One iterator over a loader."""

    iterator: weakref.ref[LoaderIterator]
    sampler_id: int
    from_workers: bool
    loop: str | None = None  # see `loop_name`
    reader: Reader = field(default_factory=Reader)
    waiting: "deque[Batch]" = field(default_factory=deque)  # fetched, but still with the reader
    requests: dict[int, Any] = field(default_factory=dict)
    untrained: int = 0  # batches fetched since the last backward pass
    lead: int = 0  # what `untrained` was at the first backward pass: 2 where an unknown wrapper fetches ahead
    last_run: int = 0

    @property
    def in_doubt(self) -> int:
        """How many of the latest batches the script may be working on."""
        return max(1, self.lead, self.untrained or self.last_run)


@dataclass(eq=False, kw_only=True)
class Batch:
    stream: Stream
    fetcher: Any  # None for an iterable dataset
    for_evaluation: bool
    keys: Any = None  # what the sampler gave
    leaves: Leaves = field(default_factory=dict)
    shape: tuple[int, ...] | None = None
    whole: bool = True  # whether `leaves` still has every tensor
    previous_leaves: Leaves = field(default_factory=dict)
    previous_keys: Any = None
    updates: int = 0

    @property
    def samples(self) -> list[int] | None:
        """None where the dataset has no integer indices."""
        if self.fetcher is None or self.keys is None:
            return None
        keys = self.keys.tolist() if hasattr(self.keys, "tolist") else self.keys
        try:
            return list(map(operator.index, keys if isinstance(keys, (list, range)) else [keys]))
        except TypeError:
            return None

    @property
    def plain_keys(self) -> list[int] | int | None:
        """What the dataset has to be asked to give this batch again."""
        samples = self.samples
        is_single = (
            samples is not None and not isinstance(self.keys, (list, range)) and not getattr(self.keys, "ndim", 0)
        )
        return samples[0] if samples and is_single else samples

    def shed(self, kept_bytes: int) -> None:
        self.previous_leaves = {}
        if not self.stream.from_workers and sum([leaf.nbytes for leaf in self.leaves.values()]) <= kept_bytes:
            return
        kept = {}
        for path, leaf in sorted(self.leaves.items(), key=lambda item: item[1].nbytes) if kept_bytes >= 0 else ():
            if (kept_bytes := kept_bytes - leaf.nbytes) >= 0:
                # A worker's tensor holds a file descriptor, and those run out.
                kept[path] = leaf.clone() if leaf.is_cpu and leaf.is_shared() else leaf
        self.whole &= len(kept) == len(self.leaves)
        self.leaves = kept


class InHand(NamedTuple):
    """The batches that an op or a loss may have come from, newest first."""

    likely: tuple[Batch, ...] = ()  # empty if there is no telling
    recent: tuple[Batch, ...] = ()
    sure: bool = False  # whether `likely` is known to be just what the step is made of


class Batches:
    def __init__(self) -> None:
        self._streams: weakref.WeakKeyDictionary[LoaderIterator, Stream] = weakref.WeakKeyDictionary()
        self._recent: list[Batch] = []
        self._trained_on = False
        self._training_samplers: set[int] = set()
        self._in_hand: InHand | None = None
        self.current: list[Batch] = []  # more than one where a step draws on several loaders
        self.fetching: Batch | None = None
        self.log: list[Batch] | None = None  # gains each batch that a loader gives
        self.persistent_samplers: set[int] = set()

    @property
    def latest(self) -> Batch | None:
        return self._recent[-1] if self._recent else None

    def in_hand(self) -> InHand:
        if self.fetching:
            return InHand((self.fetching,), (), True)
        if self._in_hand is None:
            self._in_hand = self._find_in_hand()
        return self._in_hand

    def in_training_batch(self) -> bool:
        """Whether the newest batch has yet to be trained on, and comes from a loader that has been before."""
        fresh = bool(self.current) and not self._trained_on
        return fresh and self.current[-1].stream.sampler_id in self._training_samplers

    def has_trained_on(self, iterator: LoaderIterator) -> bool:
        return id(torch_private.sampler_of(iterator)) in self._training_samplers

    def in_loop(self) -> bool:
        """Whether a batch awaits training. One that `next(iter(loader))` gave is only a look at the data."""
        return bool(self.current) and not self._trained_on and self.current[-1].stream.iterator() is not None

    def note_training(self) -> None:
        self._trained_on = True
        for batch in self.current:
            stream = batch.stream
            if not batch.for_evaluation and stream.untrained:
                self._training_samplers.add(stream.sampler_id)
                stream.lead, stream.last_run, stream.untrained = stream.lead or stream.untrained, stream.untrained, 0

    def note_update(self) -> None:
        self.note_training()
        self.current = [batch for batch in self.current if batch.stream.iterator() is not None]
        self._recent = [batch for batch in self._recent if batch.stream.iterator() is not None]
        self._in_hand = None
        for batch in self.current:
            batch.updates += 1

    def forget(self, *, keep_look: bool) -> None:
        looks = [batch for batch in self.current if not (self._trained_on or batch.for_evaluation)]
        self.current = looks if keep_look else []
        self._recent, self._in_hand = list(self.current), None

    def around_request(self, original: Callable[[LoaderIterator], Any], iterator: LoaderIterator) -> Any:
        keys = original(iterator)
        keys_now = list(keys) if isinstance(keys, list) else keys  # A sampler may reuse its list.
        stream = self._stream(iterator)
        stream.requests[torch_private.ticket_of_next_request(iterator)] = keys_now
        if self.fetching is not None and self.fetching.stream is stream and not stream.from_workers:
            self.fetching.keys = keys_now
        return keys

    def fetch(self, original: Callable[[LoaderIterator], Any], iterator: LoaderIterator) -> Any:
        stream = self._stream(iterator)
        if stream.loop is None:
            stream.loop, stream.reader = loop_name(iterator), present_reader()
        for_evaluation = stream.reader.evaluates or not torch.is_grad_enabled()
        batch = Batch(stream=stream, fetcher=torch_private.fetcher_of(iterator), for_evaluation=for_evaluation)
        if not stream.reader.ahead:
            self._begin(batch)
        elif not torch_private.has_yielded(iterator):  # With persistent workers, one iterator serves every epoch.
            stream.waiting.clear()
        self.fetching = batch
        try:
            data = original(iterator)
        except StopIteration:
            if stream.reader.ahead:
                self._hand_over(stream, kept_back=0)
            else:
                self.current.remove(batch)
                self._recent.remove(batch)
                stream.untrained -= 1
            raise
        except Exception:
            if stream.reader.ahead:
                self._begin(batch)
            raise
        finally:
            self.fetching = self._in_hand = None
            batch.keys = self._answered_request(stream, iterator)
        with contextlib.suppress(Exception):  # The batch is an object of the user's, and may do anything.
            batch.leaves = leaves_of(data)
        if batch.leaves:
            batch.shape = tuple(next(iter(batch.leaves.values())).shape)
        if self.log is not None:
            self.log.append(batch)
        if stream.reader.ahead:
            stream.waiting.append(batch)
            self._hand_over(stream, kept_back=1)
        return data

    def move_within_group(self) -> None:
        for stream in [batch.stream for batch in self.current if batch.stream.reader.grouped]:
            if stream.waiting:
                self._begin(stream.waiting.popleft())

    def _hand_over(self, stream: Stream, kept_back: int) -> None:
        """The reader passes on the batch that it has held back."""
        if len(stream.waiting) <= kept_back:
            return
        if stream.reader.grouped and stream.untrained:
            stream.waiting[-1 - kept_back].shed(_KEPT_BYTES)
            return
        while len(stream.waiting) > kept_back + 1:  # The rest of a group that was broken off.
            stream.waiting.popleft()
        self._begin(stream.waiting.popleft())

    def _stream(self, iterator: LoaderIterator) -> Stream:
        stream = self._streams.get(iterator)
        if stream is None:
            sampler_id, workers = id(torch_private.sampler_of(iterator)), torch_private.has_workers(iterator)
            stream = self._streams[iterator] = Stream(
                iterator=weakref.ref(iterator), sampler_id=sampler_id, from_workers=workers
            )
            if torch_private.has_persistent_workers(iterator):
                self.persistent_samplers.add(sampler_id)
        return stream

    def _begin(self, batch: Batch) -> None:
        """The script works on it from now on."""
        stream, self._in_hand = batch.stream, None
        kept = []
        for other in self.current:
            if self._trained_on or other.for_evaluation or other.stream is stream or other.stream.iterator() is None:
                other.shed(_KEPT_BYTES)
            else:
                kept.append(other)
            if other.stream is stream:
                batch.previous_leaves, batch.previous_keys = other.leaves, other.keys
        self.current, self._trained_on = [*kept, batch], False
        stream.untrained += 1
        self._recent.append(batch)
        if len(self._recent) > _RECENT_BATCHES and (oldest := self._recent.pop(0)) not in self.current:
            oldest.shed(-1)

    def _find_in_hand(self) -> InHand:
        recent = tuple(self._recent[::-1])
        if len(self.current) == 1 and (only := self.current[0]) is self.latest and only.stream.in_doubt == 1:
            return InHand((only,), recent, not only.updates)  # The common case of what follows.
        current = self.current[-1:] if self.current and self.current[-1].for_evaluation else self.current
        likely: list[Batch] = []
        for batch in reversed(current):
            count = batch.stream.in_doubt
            evaluating = batch.for_evaluation or (count > _RECENT_BATCHES and not batch.stream.lead)
            if count > _RECENT_BATCHES and not evaluating:
                return InHand((), recent)
            likely += [batch] if evaluating else [each for each in recent if each.stream is batch.stream][:count]
        return InHand(tuple(likely), recent, len(likely) == len(current) and not any(each.updates for each in likely))

    @staticmethod
    def _answered_request(stream: Stream, iterator: LoaderIterator) -> Any:
        outstanding = torch_private.outstanding_tickets(iterator)
        answered = [stream.requests.pop(ticket) for ticket in sorted(stream.requests) if ticket not in outstanding]
        return answered[0] if answered else None  # Any others are left over from an abandoned epoch.


def loop_name(iterator: LoaderIterator) -> str:
    """The same in another run of the script. One line may serve training and validation, so the data counts too."""
    fetcher, data = torch_private.fetcher_of(iterator), "stream"
    with contextlib.suppress(Exception):
        data = f"{type(fetcher.dataset).__name__} of {len(fetcher.dataset)}"
    return f"{loop_line()}  # {data}{'' if torch.is_grad_enabled() else ', no_grad'}"


def loop_line() -> str:
    """The text of the user's present line, which names a loop even after the script has been edited elsewhere."""
    site = current_site()
    return linecache.getline(site.file or "", site.line or 0).strip()
