"""Recording how far a pass over a loader has got, and getting there again in another process."""

import copy
import sys
import time
from collections.abc import Iterator, Sized
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from relight.loop.data.batches import BatchTracker, samples_of
from relight.state.data_position.consumers import takes_blanks
from relight.state.data_position.passes import OpenPasses
from relight.state.data_position.samplers import has_plain_samplers
from relight.state.serialize import rng
from relight.state.serialize.encoding import encode
from relight.state.serialize.objects import load_state, state_of
from relight.torch_utils.tree import leaves_of
from relight.util.console import say
from relight.util.format import counted

_MAX_INTERLEAVINGS = 500
_FINGERPRINT_VALUES = 16
_PROGRESS_EVERY_S = 2.0


class LoaderCursor:
    """Fetches the batches of one pass, and notes what a resume needs to reach the same position.

    A resume restores the random numbers of the pass's start and asks for its batches again. The DataLoaders inside
    answer with stand-ins where they can.
    """

    def __init__(self, loader: Any, batches: BatchTracker, passes: OpenPasses) -> None:
        self.loader, self._batches, self._passes = loader, batches, passes
        self.parts = rng.stateful_parts(loader)
        self.consumed = 0
        self._iterator: Iterator[Any] = iter(())
        self._start: dict[str, Any] = {}
        self._own_samplers: set[int] = set()
        self._fingerprint: object = None
        self._workers_reused = False
        # A fetch may share its random numbers with the training, and remember them, as a shuffle buffer does.
        remembers = _may_remember_randomness(loader)
        self._remembers_one_batch = _is_from_accelerate(loader) and not loader.num_workers and not remembers
        self._tracks_randomness = remembers or self._remembers_one_batch
        self._after_last_draw: dict[str, Any] = {}  # each generator's state as the loader has left it
        # The generators' states before each fetch that the training's draws have affected. None if there are too many.
        self._interleavings: dict[int, dict[str, Any]] | None = {}

    @property
    def length(self) -> int | None:
        """The number of batches in the pass, or None if the loader cannot tell."""
        try:
            is_stream = isinstance(getattr(self.loader, "dataset", None), IterableDataset)  # Its length is a guess.
            return len(self.loader) if isinstance(self.loader, Sized) and not is_stream else None
        except TypeError:
            return None

    @property
    def size_in_words(self) -> str | None:
        if (length := self.length) is None:
            return None
        dataset = getattr(self.loader, "dataset", None)
        samples = f"{counted(len(dataset), 'sample')} in " if isinstance(dataset, Sized) else ""
        return f"{samples}{length} {'batch' if length == 1 else 'batches'}"

    def open(self) -> None:
        """Start the pass, and note the random state that it starts from."""
        parts = [copy.deepcopy(state_of(part)) for part in self.parts]
        self._start = {"random": rng.global_randomness(), "parts": parts}
        if _is_from_accelerate(self.loader):
            self._start["epoch"] = self.loader.iteration
        self._workers_reused |= bool(self._batches.persistent_samplers)
        self._iterator = iter(self.loader)
        self._after_last_draw = rng.host_randomness() if self._tracks_randomness else {}

    def fetch(self) -> Any:
        """Return the next batch, or raise StopIteration."""
        before = rng.host_randomness() if self._tracks_randomness else {}
        data, fresh = self._batches.record_next(self._iterator)
        if before:
            self._note_interleaving(before, rng.host_randomness())
        self.consumed += 1
        self._own_samplers.update(batch.loader.sampler_id for batch in fresh)
        self._fingerprint = [batch.samples for batch in fresh if batch.samples] or _fingerprint(data)
        return data

    @property
    def is_too_early(self) -> bool:
        """Whether persistent workers will only have told their random states at a later batch of this pass."""
        awaits = self._passes.awaits_states(self._own_samplers) if self.consumed else self._workers_reused
        return awaits and self.consumed + 1 < (self.length or 0)

    def why_inexact(self) -> str | None:
        """Return why a resume from here would not be exact, or None if it would."""
        if self._workers_reused and not self._passes.knows_workers(self._own_samplers):
            return "persistent workers carry their random numbers from one epoch to the next"
        if getattr(self.loader, "in_order", True) is False:
            return "the loader has in_order=False"
        if self._interleavings is None:
            return "the loader and the training draw on the same random numbers, for too many batches to keep track of"
        others = [batch for batch in self._batches.current if batch.loader.sampler_id not in self._own_samplers]
        if self.consumed and any(batch.updates and not batch.for_evaluation for batch in others):
            return "a second loader feeds the training, and its place is not kept"
        return None

    def record(self) -> dict[str, Any]:
        """Return what `fast_forward` needs. The keys are part of the checkpoint format."""
        return {
            "consumed": self.consumed,
            "start": self._start,
            "generators": [state_of(part) if rng.is_generator(part) else None for part in self.parts],
            "interleavings": self._interleavings,
            "fingerprint": self._fingerprint,
            "workers_are_old": self._workers_reused,
            "own_state": self._own_state(),
            "passes": self._passes.record(self._own_samplers),
        }

    def fast_forward(self, record: dict[str, Any]) -> str | None:
        """Open the pass at a recorded position. Return how it is seen to differ from the recorded pass, or None."""
        same_parts = len(self.parts) == len(record["generators"])
        self._workers_reused = record["workers_are_old"]
        self._passes.await_saved(passes := record.get("passes") or {"open": [], "persistent": []})
        if self._workers_reused and not passes["persistent"] and getattr(self.loader, "persistent_workers", False):
            iter(self.loader)  # Only the first pass draws a seed for the workers, and so shuffles differently.
        for part, state in zip(self.parts, record["start"]["parts"], strict=True) if same_parts else ():
            load_state(part, state)
        if "epoch" in record["start"] and _is_from_accelerate(self.loader):
            self.loader.set_epoch(record["start"]["epoch"])
        rng.set_global_randomness(record["start"]["random"])
        if record["own_state"]:
            self.loader.load_state_dict(record["own_state"])
            self.open()
            self.consumed, self._fingerprint = record["consumed"], record["fingerprint"]
        else:
            self.open()
            try:
                with self._passes.skipping(with_blanks=takes_blanks(self._iterator)):
                    self._fetch_again(record)
            except StopIteration:
                ended_after = max(self.consumed, min(self.length or 0, record["consumed"] - 1))
                return f"the loader ended after {ended_after} batches, and had given {record['consumed']} before"
            finally:
                self._passes.catch_up()
                self._passes.stop_awaiting()
        if record["interleavings"] is None:
            self._interleavings = None
        for part, state in zip(self.parts, record["generators"], strict=True) if same_parts else ():
            if state is not None:
                load_state(part, state)
        if self._fingerprint != record["fingerprint"]:
            return "the loader now gives its samples in another order"
        return None if same_parts else "the loader has other random number generators than before"

    def _fetch_again(self, record: dict[str, Any]) -> None:
        """Pass over the recorded number of batches, giving each fetch the random state that it had."""
        count, interleavings, seen = record["consumed"], record["interleavings"] or {}, []
        started = said = time.monotonic()
        is_skipping = False
        while self.consumed < count:
            if is_skipping and self.consumed not in interleavings:
                next(self._iterator)
                self.consumed += 1
                continue
            rng.set_global_randomness(interleavings.get(self.consumed, {}))
            self.fetch()
            self._batches.note_training()
            seen += self._fingerprint if self._passes.skipped and isinstance(self._fingerprint, list) else []
            is_skipping = bool(self._passes.skipped) and (self._remembers_one_batch or not self._tracks_randomness)
            # The reports grow rarer, since they may go to a log.
            if (now := time.monotonic()) - said > max(_PROGRESS_EVERY_S, (said - started) / 2):
                said, left_s = now, (now - started) * (count / self.consumed - 1)
                say(f"relight: catching up, batch {self.consumed} of {count}; about {left_s:.0f} s to go")
        if skipped := self._passes.skipped:  # No batch is there to compare, so the last samples have to do.
            self._own_samplers.update(skipped)
            saved = record["fingerprint"]
            if not isinstance(saved, list) or saved[-1] in (*seen, *map(samples_of, skipped.values())):
                self._fingerprint = saved

    def _note_interleaving(self, before: dict[str, Any], after: dict[str, Any]) -> None:
        """Keep the state that a fetch began with, if the training has drawn on the same generator since the last."""
        drawn_on = [name for name in before if before[name] != after[name]]
        disturbed = {name: before[name] for name in drawn_on if before[name] != self._after_last_draw.get(name)}
        self._after_last_draw.update((name, after[name]) for name in drawn_on)
        if self._remembers_one_batch:
            # The first fetch draws the order, the latest has made the batch that is held back, and none between counts.
            kept = {0: self._interleavings[0]} if self._interleavings else {}
            self._interleavings = kept | {self.consumed: before}
        elif disturbed and self._interleavings is not None:
            self._interleavings[self.consumed] = disturbed
            if len(self._interleavings) > _MAX_INTERLEAVINGS:
                self._interleavings, self._tracks_randomness = None, False

    def _own_state(self) -> Any:
        """Return the loader's own state dict, if that suffices for a resume and can be saved whole."""
        if not self.consumed or not _keeps_own_position(self.loader):
            return None
        state = self.loader.state_dict()
        return None if encode(state).left_out else state


def _fingerprint(data: object) -> str:
    """Return enough of a batch without indices to tell it from another."""
    if leaves := [leaf for leaf in leaves_of(data).values() if leaf.is_cpu]:
        return repr(leaves[0].reshape(-1)[:_FINGERPRINT_VALUES].tolist())
    return repr(data if type(data) in (int, str) else None)


def _is_from_accelerate(loader: Any) -> bool:
    """Return whether Accelerate has prepared the loader. Such a loader counts epochs, and fetches one batch ahead."""
    return isinstance(loader, getattr(sys.modules.get("accelerate.data_loader"), "DataLoaderAdapter", ()))


def _keeps_own_position(loader: Any) -> bool:
    """Return whether this is a StatefulDataLoader whose state suffices. With workers it lacks their random numbers."""
    stateful = getattr(sys.modules.get("torchdata.stateful_dataloader"), "StatefulDataLoader", ())
    if not isinstance(loader, stateful) or loader.num_workers or _is_from_accelerate(loader):
        return False
    return not isinstance(loader.dataset, IterableDataset) or hasattr(loader.dataset, "state_dict")


def _may_remember_randomness(loader: Any) -> bool:
    """Return whether a batch may depend on random numbers that an earlier fetch drew in this process."""
    if isinstance(loader, (list, tuple, range, Tensor)) or _keeps_own_position(loader):
        return False
    if not isinstance(loader, DataLoader):
        return True
    return not loader.num_workers if isinstance(loader.dataset, IterableDataset) else not has_plain_samplers(loader)
