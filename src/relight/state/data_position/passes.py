"""The open passes over a script's DataLoaders, and opening them again as they were, without loading their batches."""

import weakref
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from relight.loop.tracker import LoopTracker
from relight.state.data_position.consumers import Blank, is_fetched_by_wrapper
from relight.state.data_position.samplers import has_plain_samplers
from relight.state.data_position.worker_states import WorkerStates
from relight.state.serialize import rng
from relight.state.serialize.objects import load_state, state_of
from relight.torch_utils import loader_compat
from relight.torch_utils.loader_compat import LoaderIterator
from relight.torch_utils.patching import wrap
from relight.util.patches import Patch

Open = Callable[[DataLoader[Any]], LoaderIterator]
Fetch = Callable[[LoaderIterator], Any]


@dataclass(kw_only=True)
class _Pass:
    start: dict[str, Any]  # The keys are part of the checkpoint format.
    generators: list[Any]
    workers: WorkerStates | None
    step: int | None  # at which it was opened, unless it has been opened again
    can_skip: bool  # whether its sampler can be moved on alone
    has_own_sampler: bool
    is_wrapped: bool = False  # A wrapper may still hold the latest batch, so a resume loads that one again.
    is_over: bool = False
    # In a resume:
    wanted: int = 0  # the batches that it had given before, until it has again
    left_out: int = 0  # how many of those are not loaded
    last_keys: Any = None  # of the last of those
    stand_in: tuple[Any] | None = None  # what is given in their place


class OpenPasses:
    """Notes the random state from which each pass starts, since that decides its order and its workers' seeds."""

    def __init__(self, loop: LoopTracker) -> None:
        self.direct_stand_ins = 0  # how many have gone straight to a loop
        self._loop = loop
        self._passes: weakref.WeakKeyDictionary[LoaderIterator, _Pass] = weakref.WeakKeyDictionary()
        self._awaited: list[dict[str, Any]] = []  # saved passes
        self._openers: dict[str, list[int]] = {}  # the loaders that have come for them, by their description
        self._persistent: set[str] = set()  # the loaders whose workers have been started for good
        self._persistent_before: set[str] = set()
        self._to_drop = 0  # requests of the pass that is being opened
        self._last_dropped: Any = None
        self._at_first_request: tuple[dict[str, Any], list[Any], list[Any]] | None = None  # the states to go back to
        self._has_arrived = self._gives_blanks = False

    # While the script trains

    def around_open(self, original: Open, loader: DataLoader[Any]) -> LoaderIterator:
        """Wrap `DataLoader.__iter__`."""
        name, parts = _description(loader), list(filter(rng.is_generator, rng.stateful_parts(loader)))
        saved, is_reused = self._saved_pass(name, loader), loader_compat.has_open_workers(loader)
        now = rng.global_randomness(), list(map(state_of, parts))
        start = dict(saved or {"loader": name, "random": now[0], "parts": now[1], "workers_are_old": is_reused})
        states = (
            saved["workers"] if saved and saved["can_skip"] and not is_reused and WorkerStates.suits(loader) else None
        )
        states = states if states and len(states["made"]) == loader.num_workers else None
        was_old = start["workers_are_old"] if saved else name in self._persistent_before
        if saved:
            _set_states(saved["random"], parts, saved["parts"])
        if was_old and not is_reused:  # That pass drew no seed for its workers, and so shuffled otherwise.
            self._at_first_request = rng.global_randomness(), parts, list(map(state_of, parts))
        iterator, workers = self._open(original, loader, states)
        if isinstance(iterator, LoaderIterator):
            self._passes[iterator] = opened = _Pass(
                start=start,
                generators=parts,
                workers=self._passes[iterator].workers if iterator in self._passes else workers,
                step=None if saved else self._loop.step,
                can_skip=not isinstance(loader.dataset, IterableDataset),
                has_own_sampler=not has_plain_samplers(loader),
            )
            self._persistent |= {name} if loader.persistent_workers else set()
            if saved:
                opened.wanted, opened.is_wrapped, opened.last_keys = (
                    saved["consumed"],
                    saved["wrapped"],
                    self._last_dropped,
                )
                opened.can_skip &= saved["can_skip"]
                if opened.can_skip and (not loader.num_workers or (states and workers)):
                    opened.left_out = opened.wanted - opened.is_wrapped
            if saved and self._has_arrived:  # A generator of the script's has opened it only now.
                self.catch_up()
                _set_states(now[0], parts, now[1])
        return iterator

    def before_first_fetch(self, iterator: LoaderIterator) -> None:
        if (opened := self._passes.get(iterator)) and opened.step is not None:
            opened.is_wrapped = is_fetched_by_wrapper()

    def around_request(self, original: Fetch, iterator: LoaderIterator) -> Any:
        """Wrap the loader's call of its sampler, and note the random states that a resume will need."""
        if is_first := not loader_compat.has_yielded(iterator):
            self._before_first_request(iterator)
        opened = self._passes.get(iterator)
        if is_first or not (opened and opened.can_skip):
            return original(iterator)
        if opened.is_wrapped and not loader_compat.has_workers(iterator):
            opened.start["latest"] = rng.host_randomness(), list(map(state_of, opened.generators))
        before = rng.host_randomness() if opened.has_own_sampler else None
        keys = original(iterator)
        if before:  # A sampler that draws as it goes needs the other draws in between.
            opened.can_skip = before == rng.host_randomness()
        return keys

    def note_end(self, iterator: LoaderIterator) -> None:
        if opened := self._passes.get(iterator):
            opened.is_over = True

    def is_too_early(self, iterator: LoaderIterator) -> bool:
        """Return whether a resume should not start before this batch, and a later one of the pass will do.

        Before its first step, a loop's variables are those of the last pass. A worker's state comes with its batch.
        """
        opened, given = self._passes.get(iterator), loader_compat.batches_given(iterator)
        if not (given and opened):
            return not given
        return opened.step == self._loop.step or (_awaits_states(iterator, opened) and given < len(iterator))

    def awaits_states(self, samplers: Container[int]) -> bool:
        """Return whether persistent workers of these passes have yet to tell their random states."""
        return any(_awaits_states(*item) for item in self._open_passes(samplers))

    def knows_workers(self, samplers: Container[int]) -> bool:
        """Return whether these passes are followed, with the states of any workers that an earlier pass has started."""
        passes = list(self._open_passes(samplers))
        old = [item for item in passes if item[1].start["workers_are_old"]]
        return bool(passes) and all(
            opened.workers and opened.can_skip and not _awaits_states(iterator, opened) for iterator, opened in old
        )

    def record(self, samplers: Container[int] | None = None) -> dict[str, Any]:
        """Return what a resume needs of the passes over these samplers, or of all that training draws on."""
        passes = []
        for iterator, opened in self._open_passes(samplers):
            given, is_new = loader_compat.batches_given(iterator), not opened.start["workers_are_old"]
            workers = opened.workers and opened.workers.before(given - opened.is_wrapped, are_new=is_new)
            facts = {"consumed": given, "workers": workers, "wrapped": opened.is_wrapped, "can_skip": opened.can_skip}
            passes.append(opened.start | facts)
        return {"open": [*self._awaited, *passes], "persistent": sorted(self._persistent | self._persistent_before)}

    # In a resume

    def await_saved(self, record: Mapping[str, Any]) -> None:
        self._awaited, self._persistent_before = list(record["open"]), set(record["persistent"])
        self._has_arrived, self._openers = False, {}

    @contextmanager
    def skipping(self, *, with_blanks: bool) -> Iterator[None]:
        """Have the passes that are opened again give stand-ins for their finished batches."""
        with ExitStack() as undo:
            wrap(undo, Patch.NEXT_BATCH, self._around_fetch)
            self._gives_blanks = with_blanks
            yield

    @property
    def has_caught_up(self) -> bool:
        """Whether a pass that was opened again has given as many batches as it had."""
        return any(
            0 < opened.wanted <= loader_compat.batches_given(iterator) for iterator, opened in self._passes.items()
        )

    @property
    def skipped(self) -> dict[int, Any]:
        """The keys of the last batch that each pass has left out, by the id of its sampler."""
        passes = (item for item in self._passes.items() if item[1].stand_in)
        return {id(loader_compat.sampler_of(iterator)): opened.last_keys for iterator, opened in passes}

    def catch_up(self) -> None:
        """Move on those passes that no loop has, as an iterator in a variable."""
        self._has_arrived = self._gives_blanks = True
        for iterator, opened in [item for item in self._passes.items() if item[1].wanted]:
            self._awaited = [saved for saved in self._awaited if saved["random"] is not opened.start["random"]]
            with suppress(StopIteration):
                while loader_compat.batches_given(iterator) < opened.wanted:
                    self._around_fetch(next, iterator)
            opened.wanted, opened.left_out, opened.stand_in = 0, 0, None

    def stop_awaiting(self) -> None:
        self._awaited = []

    def _saved_pass(self, name: str, loader: DataLoader[Any]) -> dict[str, Any] | None:
        """Return the saved pass of this loader. Those with one description take them in the order of their opening."""
        if not (alike := [saved for saved in self._awaited if saved["loader"] == name]):
            return None
        if id(loader) not in (openers := self._openers.setdefault(name, [])):
            openers.append(id(loader))
        return alike[openers.index(id(loader)) % len(alike)]

    def _open(
        self, original: Open, loader: DataLoader[Any], states: dict[str, Any] | None
    ) -> tuple[LoaderIterator, WorkerStates | None]:
        workers, own_start = None, loader.worker_init_fn
        if WorkerStates.suits(loader) and not loader_compat.has_open_workers(loader):
            with suppress(RuntimeError):
                workers = WorkerStates(loader)
                loader.worker_init_fn = workers.starter(own_start, states)
        self._to_drop, self._last_dropped = states["batch"] if states and workers else 0, None
        try:
            return original(loader), workers
        finally:
            loader.worker_init_fn, self._to_drop, self._at_first_request = own_start, 0, None

    def _before_first_request(self, iterator: LoaderIterator) -> None:
        """A sampler draws its order only now. Note or restore the random state, and drop what is not to be loaded."""
        if self._at_first_request:
            _set_states(*self._at_first_request)
        dropped, self._to_drop, self._at_first_request = self._to_drop, 0, None
        for _ in range(dropped):
            self._last_dropped = loader_compat.drop_request(iterator)
        if (opened := self._passes.get(iterator)) and not loader_compat.has_workers(iterator):
            if opened.wanted and "first" in opened.start:
                _set_states(opened.start["first"], opened.generators, opened.start.get("first_parts", ()))
            opened.start["first"], opened.start["first_parts"] = (
                rng.host_randomness(),
                list(map(state_of, opened.generators)),
            )

    def _open_passes(self, samplers: Container[int] | None) -> Iterator[tuple[LoaderIterator, _Pass]]:
        for iterator, opened in list(self._passes.items()):
            if samplers is None:
                is_wanted = opened.step is None or self._loop.batches.has_trained_on(iterator)
            else:
                is_wanted = id(loader_compat.sampler_of(iterator)) in samplers
            if is_wanted and loader_compat.has_yielded(iterator) and not opened.is_over:
                yield iterator, opened

    def _around_fetch(self, original: Fetch, iterator: LoaderIterator, /) -> Any:
        opened, given = self._passes.get(iterator), loader_compat.batches_given(iterator)
        if not (opened and opened.left_out and given < opened.wanted):
            return original(iterator)
        opened.stand_in = opened.stand_in or (self._skip(original, iterator, opened),)
        self.direct_stand_ins += not opened.is_wrapped
        loader_compat.set_batches_given(iterator, given + 1)
        return opened.stand_in[0]

    def _skip(self, original: Fetch, iterator: LoaderIterator, opened: _Pass) -> Any:
        """Move the pass beyond the batches that it leaves out, and return what is to stand in for them."""
        if is_here := not loader_compat.has_workers(iterator):  # Workers were never sent those.
            opened.last_keys = loader_compat.skip_batches(iterator, opened.left_out)
        if opened.is_wrapped:
            if is_here:
                _set_states(opened.start["latest"][0], opened.generators, opened.start["latest"][1])
            return original(iterator)
        return Blank(iterator) if self._gives_blanks else loader_compat.fetcher_of(iterator).fetch(opened.last_keys)


def _awaits_states(iterator: LoaderIterator, opened: _Pass) -> bool:
    is_first_round = loader_compat.batches_given(iterator) - opened.is_wrapped < loader_compat.workers_of(iterator)
    return bool(opened.workers and opened.start["workers_are_old"] and is_first_round)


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
