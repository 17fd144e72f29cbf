"""`relight.Run`: training that resumes, bit for bit."""

import contextlib
import dataclasses
import os
import re
import signal
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, NoReturn, TypeVar

from torch import Tensor, nn
from torch.utils.data import DataLoader

from relight.loop.data.batches import loop_line
from relight.loop.hand_update import HandUpdate
from relight.microbatch.backward import MicroBatcher
from relight.microbatch.passes import Weight
from relight.microbatch.report import SplitReport
from relight.record.checkpoint.manifest import MAIN_MODEL, POSITION, TRAINING
from relight.record.events.reader import read_run_state, run_state_if_readable
from relight.record.policy import DivergencePolicy, Policy
from relight.runtime.bootstrap import protect_this_process
from relight.runtime.resume import load_companions, mention_unfinished
from relight.state import module_flags
from relight.state.changes import overridden, program_changes, settings_of
from relight.state.checkpoint_reader import CheckpointReader
from relight.state.data_position.loader_cursor import LoaderCursor
from relight.state.data_position.position import DataPosition
from relight.state.inventory import State
from relight.state.provider import DeclaredState
from relight.state.serialize.objects import NamedObject, check_stateful, describe
from relight.state.serialize.rng import is_generator
from relight.state.serialize.zero import with_stand_ins
from relight.torch_utils import distributed
from relight.util.console import say
from relight.util.errors import RecordError
from relight.util.files import display_path
from relight.util.format import counted, listed

Item = TypeVar("Item")


class Run:
    """Saves the named objects, the random states and the position in the data, so that a run goes on where it ended.

        run = relight.Run(model=model, optimizer=optimizer, scheduler=scheduler)
        for epoch in run.epochs(10):
            for x, y in run.batches(loader):
                ...

    An object is anything with `state_dict()`, a dict of your own, or a random number generator. If the run folder holds
    an unfinished run, they are loaded from it here; if they do not fit, this raises and changes nothing.
    """

    def __init__(
        self,
        *,
        dir: str | os.PathLike[str] | None = None,
        on_bad_batch: Policy | None = None,
        on_divergence: DivergencePolicy | None = None,
        **objects: Any,
    ) -> None:
        if not isinstance(on_divergence, str | None):  # A script may have an object of that name.
            objects["on_divergence"], on_divergence = on_divergence, None
        check_stateful(objects, "relight.Run")
        objects = with_stand_ins(objects, add_missing=True)
        self._objects = {name: obj for name, obj in objects.items() if not isinstance(obj, DataLoader)}
        declared = _named_for_files(self._objects)
        self._process = process = protect_this_process(dir, on_bad_batch, on_divergence, for_run=True)
        if process.training is None:
            raise RuntimeError("relight.Run needs Linux and torch 2.9 or newer")
        self._training = training = process.training
        self._loop, self._checkpointer, self._events = training.loop, training.checkpointer, process.events
        if self._checkpointer.declared:
            raise RuntimeError("this process has a relight.Run already. Pass all objects to one, and loop inside it.")
        if distributed.world_size() > 1 and self._events.rank_info is None:
            raise RuntimeError(
                "this process was started alone and has since joined other ranks, which would each resume by "
                "themselves. Put `relight run` in front of the command."
            )
        training.threads.current().by_hand.take_back_steps()
        self._state = DeclaredState(declared, self._at_finish, self._is_training, self._loop, training.history)
        self._settings = settings_of(self._objects)  # as the script has set them at the run's first start
        self._position = DataPosition(list(filter(is_generator, self._objects.values())))
        models = [obj for obj in self._objects.values() if isinstance(obj, nn.Module)]
        report = SplitReport(self._loop, self._events, training.builder, training.monitor, process.reporter)
        self._microbatcher = MicroBatcher(self._loop, self._events, report, models)
        self._buckets = training.position.buckets
        self._source: CheckpointReader | None = None
        self._names: dict[str, str] = {}
        self._dropped: set[int] = set()
        self._in_pass = self._in_epochs = self._second_pass_open = False
        self._said_inexact = False
        self._begin()

    @property
    def step(self) -> int:
        """The number of steps passed, including skipped ones and those before a resume."""
        return self._loop.step

    @property
    def batch(self) -> int:
        """The index of the present batch in its pass over the loader. `enumerate` starts again at 0 after a resume."""
        return self._position.batch

    def epochs(self, count: int) -> Iterator[int]:
        """Yield `range(count)`, without the epochs that were finished before a resume."""
        self._activate()
        position = self._position
        with position.section(), contextlib.ExitStack() as at_end:
            at_end.callback(setattr, self, "_in_epochs", self._in_epochs)
            self._in_epochs = True
            had_passes, open_loops = False, self._state.open_loops
            self._state.open_loops += 1
            for epoch in range(count + 1):  # The last stands for the position after the loop.
                if not position.enter_epoch(epoch, is_end=epoch == count):
                    continue
                arrived = position.arrives_at_epoch(is_end=epoch == count)
                if arrived:
                    self._finish_resume(None)
                if not arrived and not position.resuming and (epoch == count or not had_passes):
                    self._between_epochs(is_end=epoch == count)
                if epoch < count:
                    yield epoch
                    had_passes = position.has_passes
            self._state.open_loops = open_loops

    def batches(self, loader: Iterable[Item]) -> "Iterable[Item]":
        """Return the loader's batches, without those trained on before a resume, and take snapshots between them."""
        if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
            raise TypeError(f"run.batches needs a loader or another iterable, and got {type(loader).__name__}")
        return _Batches(self, loader)

    def _activate(self) -> None:
        """Take charge of the snapshots. Every loop does so again: between a notebook's cells they are automatic."""
        if self._process.training is not self._training:
            raise RuntimeError("this relight.Run has ended: a newer one has replaced it, or relight was unloaded.")
        self._training.threads.claim(as_main=True)
        self._checkpointer.declare(self._state)

    def backward(
        self, compute_loss: Callable[..., Tensor], /, *batch: Any, weight: Weight = None, scaler: Any = None
    ) -> Tensor:
        """Do `compute_loss(*batch).backward()`, in micro-batches if memory runs out, and return the loss, detached.

        The batch is cut along the first dimension of its tensors. Each micro-batch is weighted by what its loss divides
        by, or by `weight`: a function of the micro-batch, or a tensor with a row for each row of the batch. A loss that
        cannot be put together from parts is refused with torch.OutOfMemoryError. With a GradScaler as `scaler`, the
        gradients are scaled.
        """
        return self._microbatcher.backward(compute_loss, batch, weight, scaler)

    def _pass_over(self, loader: Iterable[Item]) -> Iterator[Item]:
        """Yield one pass over the loader, or nothing if that pass was finished before a resume."""
        self._activate()
        if self._in_pass:  # A validation inside the training loop, or a second loader beside the first.
            self._second_pass_open = True
            try:
                yield from loader
            finally:
                self._second_pass_open = False
            return
        self._training.stop.request.install()
        self._training.position.note_handlers()
        cursor, line = LoaderCursor(loader, self._loop.batches, self._training.position.passes), loop_line()
        if not self._position.enter_pass(cursor, line):
            return
        self._in_pass = True
        self._state.open_loops += 1
        try:
            if size_change := self._position.size_change(cursor):
                self._say_on_rank_0(size_change)
            if self._position.resuming:
                self._finish_resume(cursor)
            else:
                cursor.open()
            yield from self._batches_of(cursor, line)
            self._state.open_loops -= 1
        finally:
            self._in_pass = False
            self._position.leave_pass(cursor, line)

    def _batches_of(self, cursor: LoaderCursor, line: str) -> Iterator[Any]:
        """Yield the cursor's batches. Before each, take a snapshot if one is due, and stop if a signal has asked."""
        loop, position, length, first_step = self._loop, self._position, cursor.length, self.step
        request = self._training.stop.request
        while True:
            with loop.batch_boundary() as idle:
                request.note_activity()
                position.note_training(line, self.step > first_step)
                at_end = length is not None and cursor.consumed >= length
                # A resume at the end of a pass, or in a validation, would leave the script's training loop empty.
                may_resume_here = idle and not at_end and position.is_training(line, cursor) and not cursor.is_too_early
                if may_resume_here and request.wanted:
                    loop.settle()
                    self._snapshot(cursor, thorough=True)
                    self._stop_on_request()
                elif may_resume_here and self._checkpointer.is_due(cursor.consumed):
                    self._snapshot(cursor, hold=length is None)
                self._training.batch_notes.note_number(self.step, position.batches_so_far)
                try:
                    data = cursor.fetch()
                except StopIteration:
                    self._checkpointer.end_hold(keep=False)
                    return
                self._checkpointer.end_hold(keep=True)
            position.note_batch(cursor)
            if position.batches_so_far - 1 not in self._dropped:
                yield data
                if all(isinstance(optimizer, HandUpdate) for optimizer in loop.models.optimizers):
                    loop.set_step(self.step + 1)
            elif idle and position.batches_so_far - 1 == self.step:  # It would have been a step by itself.
                loop.set_step(self.step + 1)

    def _between_epochs(self, *, is_end: bool) -> None:
        request = self._training.stop.request
        request.install()
        if self._loop.begin_batch() and (is_end or request.wanted or self._checkpointer.is_due(self.step)):
            self._snapshot(None, thorough=is_end or bool(request.wanted))
            self._checkpointer.finish_copy()
            if request.wanted and not is_end:
                self._stop_on_request()

    def _at_finish(self) -> None:
        if self._position.resuming:
            say("relight: the script never reached the place that it was to resume from, so nothing more was trained.")
        elif self._checkpointer.schedule.last_step != self.step and not self._training.gate.weights.spoiled:
            # Without a position: the script has left its loops in the middle, perhaps in the middle of a step.
            with contextlib.suppress(RecordError):
                self._checkpointer.write_live(self._state.everything())

    def _snapshot(self, cursor: LoaderCursor | None, *, hold: bool = False, thorough: bool = False) -> None:
        why_inexact = self._why_inexact(cursor)
        if why_inexact and not self._said_inexact:
            self._said_inexact = True
            self._warn_of_inexactness(why_inexact)

        def state() -> State:
            everything = self._state.everything()
            record = self._record(cursor, everything) | {"inexact": why_inexact}
            return dataclasses.replace(everything, objects=[*everything.objects, NamedObject(POSITION, record)])

        exact = why_inexact is None and self._state.is_scripts  # Otherwise only the check after a resume can tell.
        self._checkpointer.snapshot(state, exact=exact, overlap=cursor is not None, hold=hold, thorough=thorough)

    def _record(self, cursor: LoaderCursor | None, state: State) -> dict[str, Any]:
        """Return what a resume needs beside the objects. The keys are part of the checkpoint format."""
        gate = self._training.gate
        record = self._position.record(cursor) | {"skipped": gate.skips.count, "settings": self._settings}
        record["extras"] = module_flags.record(self._objects, gate.gradients.waiting)
        return record | ({"buckets": self._buckets.record()} if self._events.rank_info else {})

    def _warn_of_inexactness(self, why: str) -> None:
        self._say_on_rank_0(f"a resume from here on will not be exact: {why}.")

    def _why_inexact(self, cursor: LoaderCursor | None) -> str | None:
        if self._second_pass_open:
            return "two loaders are read side by side; pass run.batches one that joins them"
        return cursor.why_inexact() if cursor else None

    def _stop_on_request(self) -> NoReturn:
        number = self._training.stop.request.wanted or signal.SIGTERM
        if number == signal.SIGINT:
            self._training.stop.interrupt()
        self._exit(number)

    def _exit(self, number: int) -> NoReturn:
        self._process.graceful_stop(number)
        raise SystemExit(128 + number)

    def _is_training(self) -> bool:
        return (self._in_pass or self._in_epochs) and not self._position.resuming

    def _begin(self) -> None:
        left_out = [note for named in self._state.objects for note in _notes_on(named)]
        self._find_source()
        self._activate()
        self._events.resumable(self._training.gate.policy)
        self._process.mode.on_run_made()
        for note in left_out:
            self._say_on_rank_0(f"{note} On a resume, such values stay as the script has set them.")

    def _find_source(self) -> None:
        config = self._process.config
        folder, last_step = self._process.mode.resume_point(self._events.folder)
        if folder and (source := self._checkpointer.find_latest(folder, lambda saved: saved.step <= last_step)):
            try:
                self._match(source)
            except RecordError as problem:
                hint = "Its checkpoints are untouched; name another folder to start anew."
                raise RecordError(f"cannot resume {display_path(folder.path)}: {problem}. {hint}") from None
            self._load_from(source)
        elif config.restarted:
            self._events.resumed(0)
        elif not config.folder_was_named and not self._events.rank:
            mention_unfinished(config.program, self._events.folder)
        self._dropped = read_run_state(folder).dropped_batches if folder else set()

    def _match(self, source: CheckpointReader) -> None:
        """Find each object's entry. Raises RecordError."""
        if absent := [named.variable for named in self._state.objects if named.name not in source.entries]:
            raise RecordError(f"it was saved without {listed(absent)}")
        self._names = source.match(self._objects)

    def _load_from(self, source: CheckpointReader) -> None:
        changes = [] if self._process.config.restarted else program_changes(run_state_if_readable(self._events.folder))
        source.load(self._objects, self._names)
        self._source = source
        self._position.set_resume_target(target := source.state(POSITION))
        changes += self._reconcile_settings(target)
        self._loop.set_step(source.step)
        self._checkpointer.note_resume(source.step)
        self._events.resumed(source.step)
        self._say_on_rank_0("\n  ".join([f"resuming from step {source.step} of {source.origin}.", *changes]))

    def _reconcile_settings(self, target: dict[str, Any]) -> list[str]:
        """Keep the optimizers' loaded settings, and return how the script's differ."""
        asked, self._settings = self._settings, target.get("settings") or settings_of(self._objects)
        return overridden(asked, self._settings)

    def _say_on_rank_0(self, message: str) -> None:
        if not self._events.rank:
            say(f"relight: {message}")

    def _finish_resume(self, cursor: LoaderCursor | None) -> None:
        """Move the data to the saved position, and load the objects a second time.

        Whatever the script has done to them on its way here, it had also done before the snapshot.
        """
        assert self._source
        source, target = self._source, self._position.target
        difference = self._position.fast_forward(cursor)
        if source.ranks != self._events.ranks:
            difference = f"it was saved by {counted(source.ranks, 'rank')}, and is resumed by {self._events.ranks}"
        source.load(self._objects, self._names)
        left_behind = load_companions(source, source.left_behind(self._objects, self._names), self._state)
        difference = difference or left_behind
        self._buckets.rebuild(target.get("buckets", []))
        self._training.gate.resume(target["skipped"], module_flags.restore(self._objects, target["extras"]))
        self._before_arrival(target)
        self._position.arrive()
        self._source = None
        is_whole = source.exact or TRAINING in target
        if why := difference or target["inexact"] or (None if is_whole else "a part of the state was not saved"):
            self._said_inexact = True
            if source.ranks == self._events.ranks or not self._events.rank:
                say(f"relight: this resume is not exact: {why}.")
        self._loop.resume(source.step)

    def _before_arrival(self, target: dict[str, Any]) -> None:
        """The objects have been loaded for the last time."""


class _Batches(Generic[Item]):
    """What `run.batches` returns: an iterable with the loader's length, for progress bars."""

    def __init__(self, run: Run, loader: Iterable[Item]) -> None:
        self._run, self._loader = run, loader

    def __iter__(self) -> Iterator[Item]:
        return self._run._pass_over(self._loader)

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]


def _notes_on(named: NamedObject) -> list[str]:
    """Return notes on the values that cannot be saved. An object that fails as a whole is named by the snapshot."""
    with contextlib.suppress(Exception):
        return describe(named).notes
    return []


def _named_for_files(objects: dict[str, Any]) -> list[NamedObject]:
    """Give each object the name of its file. The main model comes first, and is `model` whatever it is called."""
    for name, obj in objects.items():
        if not re.fullmatch(r"[^\W_]\w*", name):
            raise ValueError(f"relight.Run: {name!r} cannot name a file. Use letters, digits and underscores.")
        if name == MAIN_MODEL and not isinstance(obj, nn.Module):
            raise TypeError(f"relight.Run: model must be a torch.nn.Module, and is of type {type(obj).__name__}")
    models = [name for name, obj in objects.items() if isinstance(obj, nn.Module)]
    main = MAIN_MODEL if MAIN_MODEL in objects else next(iter(models), None)
    names = sorted(objects, key=lambda name: name != main)
    return [NamedObject(MAIN_MODEL if name == main else name, objects[name], name) for name in names]
