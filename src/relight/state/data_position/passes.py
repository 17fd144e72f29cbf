"""The open passes over the DataLoaders of a script that has no `Run`, and opening them again as they were."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from relight.loop.tracker import LoopTracker
from relight.state.data_position.loader_cursor import can_skip
from relight.state.data_position.worker_states import WorkerStates
from relight.state.serialize import rng
from relight.state.serialize.objects import load_state, state_of
from relight.torch_utils import loader_compat
from relight.torch_utils.loader_compat import LoaderIterator

Open = Callable[[DataLoader[Any]], LoaderIterator]
Fetch = Callable[[LoaderIterator], Any]


@dataclass
class _Pass:
    start: dict[str, Any]  # The keys are part of the checkpoint format.
    workers: WorkerStates | None
    step: int  # at which it was opened
    wanted: int = 0  # the batches that it had given before a resume, until it has again
    left_out: int = 0  # how many of those are not loaded
    stand_in: tuple[Any] | None = None  # the batch after them, which is given in their place
    is_over: bool = False


class OpenPasses:
    """Notes the random state from which each pass starts, since that decides its order and its workers' seeds."""

    def __init__(self, loop: LoopTracker) -> None:
        self._loop = loop
        self._passes: weakref.WeakKeyDictionary[LoaderIterator, _Pass] = weakref.WeakKeyDictionary()
        self._awaited: dict[str, dict[str, Any]] = {}  # saved passes, by their loader's description
        self._persistent: set[str] = set()  # the loaders whose workers have been started for good
        self._persistent_before: set[str] = set()
        self._to_drop = 0  # requests of the pass that is being opened
        self._at_first_request: tuple[dict[str, Any], list[Any], list[Any]] | None = None  # the states to go back to
        self._has_arrived = False

    def around_open(self, original: Open, loader: DataLoader[Any]) -> LoaderIterator:
        """Wrap `DataLoader.__iter__`."""
        name, parts = _description(loader), list(filter(rng.is_generator, rng.stateful_parts(loader)))
        saved, is_reused = self._awaited.get(name), loader_compat.has_open_workers(loader)
        now = rng.global_randomness(), list(map(state_of, parts))
        start = dict(saved or {"loader": name, "random": now[0], "parts": now[1], "workers_are_old": is_reused})
        states = saved["workers"] if saved and not is_reused and WorkerStates.suits(loader) else None
        states = states if states and len(states["made"]) == loader.num_workers else None
        was_old = start["workers_are_old"] if saved else name in self._persistent_before
        if saved:
            _set_states(saved["random"], parts, saved["parts"])
        if was_old and not is_reused:  # That pass drew no seed for its workers, and so shuffled otherwise.
            self._at_first_request = rng.global_randomness(), parts, list(map(state_of, parts))
        iterator, workers = self._open(original, loader, states)
        if isinstance(iterator, LoaderIterator):
            workers = self._passes[iterator].workers if iterator in self._passes else workers
            self._passes[iterator] = opened = _Pass(
                start, workers, -1 if saved else self._loop.step, saved["consumed"] if saved else 0
            )
            opened.left_out = states["batch"] if states and workers else max(0, opened.wanted - 1) * can_skip(loader)
            self._persistent |= {name} if loader.persistent_workers else set()
            if saved and self._has_arrived:  # A generator of the script's has opened it only now.
                self.catch_up()
                _set_states(now[0], parts, now[1])
        return iterator

    def _open(
        self, original: Open, loader: DataLoader[Any], states: dict[str, Any] | None
    ) -> tuple[LoaderIterator, WorkerStates | None]:
        workers, own_start = None, loader.worker_init_fn
        if WorkerStates.suits(loader) and not loader_compat.has_open_workers(loader):
            with suppress(RuntimeError):
                workers = WorkerStates(loader)
                loader.worker_init_fn = workers.starter(own_start, states)
        self._to_drop = states["batch"] if states and workers else 0
        try:
            return original(loader), workers
        finally:
            loader.worker_init_fn, self._to_drop, self._at_first_request = own_start, 0, None

    def before_first_request(self, iterator: LoaderIterator) -> None:
        """A sampler draws its order only now. Note or restore the random state, and drop what is not to be loaded."""
        if self._at_first_request:
            _set_states(*self._at_first_request)
        dropped, self._to_drop, self._at_first_request = self._to_drop, 0, None
        for _ in range(dropped):
            loader_compat.drop_request(iterator)
        if (opened := self._passes.get(iterator)) and not loader_compat.has_workers(iterator):
            if opened.wanted and "first" in opened.start:
                rng.set_global_randomness(opened.start["first"])
            opened.start["first"] = rng.host_randomness()

    def note_end(self, iterator: LoaderIterator) -> None:
        if opened := self._passes.get(iterator):
            opened.is_over = True

    def is_too_early(self, iterator: LoaderIterator) -> bool:
        """Return whether a resume should not start before this batch, and a later one of the pass will do.

        Before its first step, a loop's variables are those of the last pass. A worker's state comes with its batch.
        """
        opened, given = self._passes.get(iterator), loader_compat.batches_given(iterator)
        lacks_states = (
            opened
            and opened.workers
            and opened.start["workers_are_old"]
            and given <= loader_compat.workers_of(iterator)
        )
        return (
            not given or bool(opened and opened.step == self._loop.step) or bool(lacks_states and given < len(iterator))
        )

    def record(self) -> dict[str, Any]:
        passes = []
        for iterator, opened in list(self._passes.items()):
            if (
                (given := loader_compat.batches_given(iterator))
                and not opened.is_over
                and self._loop.batches.has_trained_on(iterator)
            ):
                passes.append(
                    opened.start | {"consumed": given, "workers": opened.workers and opened.workers.before(given - 1)}
                )
        return {
            "open": [*self._awaited.values(), *passes],
            "persistent": sorted(self._persistent | self._persistent_before),
        }

    def await_saved(self, record: Mapping[str, Any]) -> None:
        self._awaited = {each["loader"]: each for each in record["open"]}
        self._persistent_before = set(record["persistent"])

    @property
    def has_caught_up(self) -> bool:
        """Whether a pass that was opened again has given as many batches as it had."""
        return any(
            0 < opened.wanted <= loader_compat.batches_given(iterator) for iterator, opened in self._passes.items()
        )

    def around_fetch(self, original: Fetch, iterator: LoaderIterator, /) -> Any:
        """Give a finished batch. Only the last is loaded. It stands in for the others, since a wrapper may use them."""
        opened, given = self._passes.get(iterator), loader_compat.batches_given(iterator)
        if not (opened and opened.left_out and given < opened.wanted):
            return original(iterator)
        if opened.stand_in is None:
            for _ in range(0 if loader_compat.has_workers(iterator) else opened.left_out):
                loader_compat.skip_batch(iterator)
            opened.stand_in = (original(iterator),)
        loader_compat.set_batches_given(iterator, given + 1)
        return opened.stand_in[0]

    def catch_up(self) -> None:
        """Move on those passes that no loop has, as an iterator in a variable."""
        self._has_arrived = True
        for iterator, opened in [item for item in self._passes.items() if item[1].wanted]:
            self._awaited.pop(opened.start["loader"], None)
            with suppress(StopIteration):
                while loader_compat.batches_given(iterator) < opened.wanted:
                    self.around_fetch(next, iterator)
            opened.wanted, opened.stand_in = 0, None

    def stop_awaiting(self) -> None:
        self._awaited = {}


def _description(loader: DataLoader[Any]) -> str:
    """Return what tells a loader from the script's others, in any of its runs."""
    data, kind = loader.dataset, type(loader.sampler).__name__
    with suppress(Exception):
        kind += "" if isinstance(data, IterableDataset) else f" of {len(data)}"  # type: ignore[arg-type]
    return f"{type(data).__name__}, {kind}, {loader.batch_size}"


def _set_states(random: dict[str, Any], parts: Sequence[Any], states: Sequence[Any]) -> None:
    rng.set_global_randomness(random)
    for part, state in zip(parts, states, strict=True) if len(parts) == len(states) else ():
        load_state(part, state)
