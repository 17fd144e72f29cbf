"""Leading a script that has no `Run` back into the loops that were open, and putting its state back."""

import ast
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NoReturn

from relight.loop.listener import LoopListener
from relight.record.checkpoint.manifest import LOOPS, LOOSE_TENSORS
from relight.record.events.reader import run_state_if_readable
from relight.record.events.writer import EventWriter
from relight.record.loops import Loop
from relight.record.resuming import frame_sites
from relight.record.shm import SharedMemory
from relight.runtime.loop_heads import Level, NoPosition
from relight.runtime.resume import newest_state
from relight.runtime.rewriting import RewrittenLoops
from relight.runtime.script_position import frame_sites_of
from relight.runtime.wiring import Training
from relight.state import module_flags
from relight.state.changes import apply_mended, program_changes
from relight.state.data_position.consumers import takes_blanks, with_batches
from relight.state.serialize.rng import set_global_randomness
from relight.state.variables.iterations import bind, counters_in, is_same_item
from relight.state.variables.walk import ChangedVariables, Scopes, bare, put_back
from relight.torch_utils import compat
from relight.util.console import say
from relight.util.errors import RecordError
from relight.util.format import counted, listed

_VITAL = ("model", "optimizer")


class Reentry(LoopListener):
    """Answers the rewritten loops' headers until the script is back where the checkpoint was taken.

    The state is put back at each loop on the way. The script runs from one loop's top to the next, and may change it.
    """

    def __init__(
        self,
        loops: RewrittenLoops,
        training: Training,
        events: EventWriter,
        memory: SharedMemory,
        refuse: Callable[[str], NoReturn],
        on_arrival: Callable[[], None],
    ) -> None:
        """Raises RecordError."""
        source = newest_state(events.folder, memory, lambda saved: LOOPS in saved.entries, events.rank_info)
        if source is None:
            raise RecordError("not every rank sees its checkpoint")
        self._training, self._events, self._refuse, self._on_arrival = training, events, refuse, on_arrival
        self._source = source
        self._sites = frame_sites(self._source.entries[LOOPS], training.position.home or "")
        self._loops = loops.match(self._sites)
        self._saved = self._source.state(LOOPS)
        self._level = 0  # of the next loop to enter
        self._has_arrived = False
        self._position = training.position
        self._position.passes.await_saved(self._saved["passes"])
        training.resume_check.read_record(source.step)
        training.loop.add_listeners(self)

    def before(self, loop: Loop) -> None:
        if levels := self._levels_if_next(loop):
            compat.unobserved(self._put_back, levels)

    def items(self, loop: Loop, iterable: Iterable[Any]) -> Iterable[Any]:
        """Return the loop's items from the saved one on. The innermost loop has finished that one too."""
        if not (levels := self._levels_if_next(loop)):
            return iterable
        level = self._level
        is_innermost, iterator = level == len(self._loops) - 1, iter(iterable)
        with self._position.passes.skipping(with_blanks=is_innermost and takes_blanks(iterator)):
            ahead = self._skip(iterator, level, is_innermost=is_innermost)
        if is_innermost:
            compat.unobserved(self._arrive, levels)
            return itertools.chain(map(with_batches, ahead), _Rest(iterator)) if ahead else _Rest(iterator)
        self._level += 1
        return self._going_on(ahead, iterator)

    def holds(self, loop: Loop) -> bool:
        """Return whether a `while` loop goes on whatever its test says: it is in the middle of an iteration."""
        if not self._has_arrived and loop in self._loops[: self._level]:
            self._refuse_to_pass(self._level)
        if not (levels := self._levels_if_next(loop)):
            return False
        if self._level == len(self._loops) - 1:
            compat.unobserved(self._arrive, levels)
            return False
        compat.unobserved(self._put_back, levels)
        self._level += 1
        return True

    def on_before_update(self, step: int) -> None:
        if not self._has_arrived and step >= (self._source.step if self._level else self._saved["first_step"]):
            self._refuse(f"the script trains without having come to `{self._header(self._level)}`")

    def on_step(self, step: int, loss: float) -> None:
        if self._has_arrived:
            self._position.passes.stop_awaiting()

    def _levels_if_next(self, loop: Loop) -> list[Level]:
        """Return the running frames if this is the next loop on the way, and has been called as it was then."""
        if self._has_arrived or loop is not self._loops[self._level]:
            return []
        try:
            levels = self._position.stack.levels()
        except NoPosition:
            return []
        pairs = list(zip(frame_sites_of(levels), self._sites, strict=False))
        is_same = all(now.name == then.name for now, then in pairs) and len(levels) <= len(self._sites)
        calls = ({now.call, then.call} - {None} for now, then in pairs[:-1])
        return levels if is_same and all(len(both) < 2 for both in calls) else []

    def _skip(self, iterator: Iterator[Any], level: int, *, is_innermost: bool) -> list[Any]:
        """Take the finished items from the iterator, and return the last taken if that has yet to run."""
        loop, mark = self._loops[level], self._saved["marks"][level]
        assert isinstance(loop, ast.For)
        passes = self._position.passes
        stand_ins = passes.direct_stand_ins
        for count, item in enumerate(iterator):
            if passes.direct_stand_ins > stand_ins and not count:  # Only the counters beside a stand-in are true.
                mark = {"exact": counters} if (counters := counters_in(loop, item, mark)) else {"by_loader": True}
            if passes.has_caught_up if "by_loader" in mark else is_same_item(loop, item, mark):
                return [] if is_innermost else [item]
            if is_innermost and not count and _is_next(bind(loop.target, item), mark.get("exact", {})):
                return [item]  # as in `for step in range(steps_done, steps)`
        where = listed([f"{name} = {value!r}" for name, value in mark.get("exact", {}).items()])
        return self._refuse(f"`{self._header(level)}` does not come to {where or 'the item that it was at'}")

    def _going_on(self, current: list[Any], rest: Iterator[Any]) -> Iterator[Any]:
        yield current.pop()
        if not self._has_arrived:
            self._refuse_to_pass(self._level)
        yield from _Rest(rest)

    def _put_back(self, levels: list[Level], *, all_of_it: bool = False) -> tuple[dict[str, Any], list[str]]:
        """Load what the script has made so far. Return those objects by entry, and the variables that had no place."""
        scopes, source = Scopes([level.frame for level in levels]), self._source
        self._position.variables = self._position.variables or ChangedVariables(scopes)
        objects = self._objects(scopes, all_of_it=all_of_it)
        try:
            source.check_fit(objects)
        except RecordError as problem:
            self._refuse(str(problem))
        self._position.first_settings(objects)  # before they are overwritten
        source.load(objects, {name: name for name in objects})
        return objects, put_back(self._saved["variables"], scopes)

    def _objects(self, scopes: Scopes, *, all_of_it: bool) -> dict[str, Any]:
        """Return the script's objects by their entries: by the paths that led to them, or else by a search."""
        objects, entries = {}, self._source.entries
        for name, path in self._saved["variables"]["entries"].items():
            with suppress(LookupError):
                if name in entries and (obj := scopes.get(path)) is not None:
                    objects[name] = bare(obj)
        if all_of_it:
            self._training.loop.models.search()
            found = self._training.checkpointer.discovered.everything().objects
            unused = [named for named in found if all(named.obj is not obj for obj in objects.values())]
            for name in (name for name in entries if name not in objects and name != LOOPS):
                fitting = [named for named in unused if self._source.fits(name, named.obj)]
                alike = [named for named in fitting if named.variable == entries[name].variable] or fitting
                if not fitting and name in _VITAL:  # `check_fit` will say why not.
                    alike = [named for named in unused if named.name == name]
                if len(alike) == 1:
                    objects[name] = alike[0].obj
                    unused = [named for named in unused if named is not alike[0]]
        return objects

    def _arrive(self, levels: list[Level]) -> None:
        training, saved, source = self._training, self._saved, self._source
        self._position.passes.catch_up()
        objects, homeless = self._put_back(levels, all_of_it=True)
        missing = [name for name, entry in source.entries.items() if entry.kind != LOOSE_TENSORS]
        missing = [name for name in missing if name not in (LOOPS, *objects)]
        if lost := [name for name in _VITAL if name in saved["variables"]["entries"] and name not in source.entries]:
            self._refuse(f"the checkpoint has no {listed(lost)}")
        if vital := [name for name in missing if name in _VITAL]:
            self._refuse(f"the script has nothing that the saved {listed(vital)} would fit")
        training.gate.resume(saved["skipped"], module_flags.restore(objects, saved["extras"]))
        self._position.buckets.rebuild(saved.get("buckets", []))
        self._position.first_steps = saved["first_steps"]
        set_global_randomness(saved["random"])
        self._has_arrived = True
        self._on_arrival()
        training.loop.batches.forget(keep_untrained=False)
        training.checkpointer.note_resume(source.step)
        changes = program_changes(run_state_if_readable(self._events.folder))
        self._events.resumed(source.step)
        changes += apply_mended(objects, self._position.first_settings(objects), saved["settings"])
        changes += [f"Not put back, since the script does not have it yet: {listed(missing)}."] if missing else []
        if source.ranks != self._events.ranks:
            changes.append(f"It was saved by {counted(source.ranks, 'rank')}, so this resume is not exact.")
        if not self._events.rank:
            headline = f"relight: resuming from step {source.step} of {source.origin}."
            say("\n  ".join([headline, *changes, *source.notes]))
        training.resume_check.suspects = [*missing, *saved["variables"]["unsaved"], *homeless]
        training.loop.resume(source.step)
        del self._source  # It may hold the slots of an earlier attempt.

    def _header(self, level: int) -> str:
        return [loop.header for site in self._sites for loop in site.loops][level]

    def _refuse_to_pass(self, level: int) -> NoReturn:
        self._refuse(f"the script has gone past `{self._header(level)}` without entering it")


class _Rest:
    """An iterator as an iterable. Asking the iterator itself for one may start it anew."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator

    def __iter__(self) -> Iterator[Any]:
        return self._iterator


def _is_next(variables: dict[str, Any], mark: dict[str, Any]) -> bool:
    is_counter = len(mark) == 1 and all(type(value) is type(variables.get(name)) is int for name, value in mark.items())
    return is_counter and all(variables[name] == value + 1 for name, value in mark.items())
