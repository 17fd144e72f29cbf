"""The place of a script that has no `Run`: its open loops, its changed variables and its random states."""

import ast
import dataclasses
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from relight.guard.gate.gate import Gate
from relight.loop.hand_update import HandUpdate
from relight.loop.listener import LoopListener
from relight.loop.tracker import LoopTracker, StepPhase
from relight.record.checkpoint.manifest import LOOPS
from relight.record.loops import MODULE_LEVEL, FrameSite, Loop, is_header
from relight.runtime.loop_heads import (
    HeadTrace,
    InFramework,
    Level,
    NoPosition,
    Stack,
    is_at_head,
    is_in_generator,
    is_still_in,
    own_frames,
    release_traced_variables,
)
from relight.state import module_flags
from relight.state.changes import Settings, constants_of, plain_settings
from relight.state.data_position.passes import OpenPasses
from relight.state.distributed.ddp_buckets import DdpBucketOrder
from relight.state.inventory import State
from relight.state.serialize.objects import NamedObject
from relight.state.serialize.rng import global_randomness
from relight.state.variables.iterations import exact_mark, is_assigned_first, rough_mark, written_in
from relight.state.variables.walk import ChangedVariables, Hints, Path, Scopes, bare
from relight.torch_utils import compat, loader_compat, module_compat
from relight.torch_utils.cuda import may_sync
from relight.torch_utils.loader_compat import LoaderIterator
from relight.torch_utils.modules import modules_in, unwrap_scheduler
from relight.torch_utils.tree import tensors_of
from relight.torch_utils.variables import is_scheduler, variables_of
from relight.torch_utils.warn_once import WarnOnce
from relight.util.weak import WeakMap

Act = Callable[[], object]


class ScriptPosition(LoopListener):
    """Puts a snapshot or a stop off until the top of an iteration, and adds the script's place to what is saved."""

    def __init__(self, loop: LoopTracker, gate: Gate, home: str | None, has_run: Callable[[], object]) -> None:
        self.home = home  # the working directory of the `relight run` that could start the script again, if one could
        self.passes, self.stack = OpenPasses(loop), Stack()
        self.variables: ChangedVariables | None = None
        self._settings: WeakMap[object, Any] = WeakMap()  # as the script has made them
        self.first_steps: dict[str, int] = {}  # the earliest step at which each outermost loop was seen
        self.fetches_in_body = False  # whether the latest batch was taken by `next`, and not by a `for`
        self.fetching: LoaderIterator | None = None
        self.why_no_callback: str | None = None  # in a framework's loop
        self.buckets = DdpBucketOrder(loop.models)
        self.before_open: Callable[[], None] = lambda: None
        self.obstacle: str | None = None  # why the latest attempt has found no position, until one has
        self._outermost: set[Loop] = set()  # of the positions so far
        self._handlers: list[ast.AST] | None = None
        self._loop, self._gate, self._has_run = loop, gate, has_run
        self._trace: HeadTrace | None = None
        self._waiting: dict[Act, bool] = {}  # each with whether it is of use only with a place
        self._here: tuple[list[Level], list[dict[str, Any]]] | None = None
        self._put_off_at: int | None = None  # the step, if that was at the start of a pass
        self._is_acting = self._is_in_generator = False
        self._warn_once = WarnOnce("Keeping the script's place")

    @property
    def is_kept(self) -> bool:
        return self.home is not None and not self._has_run()

    @property
    def is_step_driven(self) -> bool:
        """Whether the top of an iteration is to be looked for after a step, and not at a loader's fetch."""
        return not self._loop.batch_driven or self.fetches_in_body

    @property
    def is_at_top(self) -> bool:
        """Whether a save would have the position just now."""
        return self._here is not None

    def training_loop(self) -> Callable[[], bool] | None:
        """If the script is inside a loop that has had a position, return a test of whether it still is."""
        with suppress(NoPosition):
            for level in [level for level in self.stack.levels() if level.loops][:1]:
                if self.is_kept and level.loops[0][0] in self._outermost:
                    return functools.partial(is_still_in, level.frame, level.loops[0][0])
        return None

    def note_handlers(self) -> None:
        """Note which of the script's `try` statements would catch Ctrl-C here, at the top of an iteration."""
        self._handlers = self.stack.interrupt_handlers()

    def has_same_handlers(self) -> bool:
        return self._handlers == self.stack.interrupt_handlers()

    def on_optimizer(self, optimizer: Optimizer) -> None:
        self.buckets.start_anew()
        if self.is_kept and not isinstance(optimizer, HandUpdate):
            self._settings[optimizer] = plain_settings(optimizer)

    def first_settings(self, objects: Mapping[str, Any]) -> Settings:
        """Return the settings that the script has given its optimizers and schedulers. Ask before they are loaded."""
        for obj in objects.values():
            if is_scheduler(inner := unwrap_scheduler(obj)) and inner not in self._settings:
                self._settings[inner] = constants_of(inner)
        known = {name: unwrap_scheduler(obj) for name, obj in objects.items()}
        return {name: self._settings[each] for name, each in known.items() if each in self._settings}

    def on_any_backward(self) -> None:
        if self.variables is None and self.is_kept:
            self.variables, self._is_in_generator = ChangedVariables(Scopes(own_frames())), is_in_generator()
        if self.home is not None:
            self.buckets.follow()
        if self._trace and not self._trace.is_waiting:
            self._trace = None
            release_traced_variables()

    def on_step(self, step: int, loss: float) -> None:
        if self._trace and self._trace.is_waiting and not self._is_acting:  # No head has come that would do.
            self._trace.stop()
            self._act()

    def around_open(self, original: Callable[[Any], LoaderIterator], loader: Any) -> LoaderIterator:
        if threading.get_ident() != self._loop.thread or not (self.is_kept or self._has_run()):
            return original(loader)
        self.before_open()
        return self.passes.around_open(original, loader)

    def close(self) -> None:
        if self._trace:
            self._trace.stop()

    def at_fetch(self, act: Act) -> None:
        """Call `act` now, unless a better moment is near. The script is asking a loader for a batch."""
        levels, is_put_off = [], False
        with self._warn_once:
            levels = self._levels()
            self.fetches_in_body = not is_at_head(levels) and HeadTrace.is_possible(levels)
            is_early = self.fetching is not None and self.passes.is_too_early(self.fetching)
            is_put_off = self.fetches_in_body or (is_early and is_at_head(levels))
            if is_put_off and self.fetching is not None and not loader_compat.has_yielded(self.fetching):
                # If each step begins a new pass, no better fetch will ever come.
                is_again = self._put_off_at not in (None, self._loop.step)
                self._put_off_at = self._put_off_at or self._loop.step
                self.fetches_in_body |= is_again and HeadTrace.is_possible(levels)
                is_put_off = self.fetches_in_body or not is_again
        if not is_put_off:
            self._waiting[act] = False
            if not (is_at_head(levels) and self._on_head(levels, by_loader=True)):
                self._act()

    def after_step(self, act: Act, *, also_now: bool = False) -> None:
        """Call `act` at the top of the next iteration, or now if there is no telling where that is."""
        if self._is_acting:
            return
        with self._warn_once:
            if not self._waiting and HeadTrace.is_possible(levels := self._levels()):
                self._trace = HeadTrace(levels, self._on_traced_head, self._act)
        if is_waiting := bool(self._trace and self._trace.is_waiting):
            self._waiting[act] = also_now
        if also_now or not is_waiting:
            act()

    def added_to(self, state: State) -> State:
        """Return the state with the script's place, if that is at the top of an iteration."""
        if self._here is None or not state.has_values:
            return state
        place = _Place(functools.partial(self._record, *self._here, state.objects))
        return dataclasses.replace(state, objects=[*state.objects, NamedObject(LOOPS, place)])

    def _levels(self) -> list[Level]:
        """Return the running frames, or none if no position can be had from them."""
        if not (self.variables and self._loop.step and self.is_kept):
            return []
        try:
            levels = self.stack.levels()
            if self._is_in_generator:
                raise NoPosition("it trains inside a generator")
            if not (looping := [level for level in levels if level.loops]):
                raise NoPosition("no `for` or `while` statement is around its steps")
            # If a calling function's loop cannot be found again, no later moment is worth waiting for.
            self._marks(looping[:-1], by_loader=False, has_innermost=False)
        except NoPosition as obstacle:
            self._note(obstacle)
            return []
        if not HeadTrace.is_possible(levels) and not is_at_head(levels):
            self._note(NoPosition("a debugger or a coverage tool is tracing it"))
        return levels

    def _note(self, obstacle: NoPosition) -> None:
        why = self.why_no_callback if isinstance(obstacle, InFramework) else str(obstacle)
        self.obstacle = None if self._outermost else why

    def _on_traced_head(self, levels: list[Level]) -> bool:
        self._is_acting = True
        try:
            compat.unobserved(self._loop.notice_update)
        finally:
            self._is_acting = False
        return self._loop.phase is StepPhase.IDLE and compat.unobserved(self._on_head, levels, by_loader=False)

    def _on_head(self, levels: list[Level], *, by_loader: bool) -> bool:
        """Act if it can be told which iteration each open loop is in."""
        marks = None
        with self._warn_once:
            try:
                marks = self._marks(levels, by_loader=by_loader)
            except NoPosition as obstacle:
                self._note(obstacle)
        if marks is not None:
            self._here, self.obstacle = (levels, marks), None
            self._outermost.add(next(level.loops[0][0] for level in levels if level.loops))
            self.note_handlers()
            try:
                self._act()
            finally:
                self._here = None
        return marks is not None

    def _act(self) -> None:
        waiting, self._waiting, self._is_acting, self._put_off_at = self._waiting, {}, True, None
        try:
            for act in (act for act, needs_place in waiting.items() if self._here or not needs_place):
                compat.unobserved(act)
        finally:
            self._is_acting = False

    @may_sync
    def _marks(self, levels: list[Level], *, by_loader: bool, has_innermost: bool = True) -> list[dict[str, Any]]:
        """Return what tells each loop's present iteration from its others. Raises NoPosition."""
        marks: list[dict[str, Any]] = []
        for level in levels:
            variables = dict(variables_of(level.frame)) if level.loops else {}
            for loop, site in level.loops:
                is_innermost = has_innermost and level is levels[-1] and loop is level.loops[-1][0]
                if not is_innermost and is_header(loop, level.frame.f_lineno):
                    raise NoPosition(f"it trains while `{site.header}` is fetching its next item")
                if not isinstance(loop, ast.For):
                    marks.append({})
                elif exact := exact_mark(loop, variables):
                    marks.append({"exact": exact})
                elif by_loader and is_innermost:
                    marks.append({"by_loader": True})
                elif rough := rough_mark(loop, variables):
                    marks.append({"rough": rough})
                    self.fetches_in_body &= not is_innermost  # The script may have gone on to a `for` over a loader.
                else:
                    raise NoPosition(f"the iterations of `{site.header}` cannot be told apart")
        return marks

    @may_sync
    def _record(self, levels: list[Level], marks: list[Any], state: Sequence[NamedObject]) -> dict[str, Any]:
        """Return what a resume needs. The keys are part of the checkpoint format."""
        assert self.variables
        objects, sites = {named.name: named.obj for named in state}, frame_sites_of(levels)
        outermost = next(f"{site.scope} {site.loops[0].header} {site.loops[0].index}" for site in sites if site.loops)
        outermost += str([site.call for site in sites[: next(at for at, site in enumerate(sites) if site.loops)]])
        variables = record_variables(self.variables, Scopes([level.frame for level in levels]), state, _hints(levels))
        return {
            "frames": list(map(dataclasses.asdict, sites)),
            "home": self.home,
            "marks": marks,
            "variables": variables,
            "passes": self.passes.record(),
            "random": global_randomness(),
            "extras": module_flags.record(objects, self._gate.gradients.waiting),
            "buckets": self.buckets.record(),
            "skipped": self._gate.skips.count,
            "settings": self.first_settings(objects),
            "first_step": self.first_steps.setdefault(outermost, self._loop.step),
            "first_steps": self.first_steps,
        }


class _Place:
    """Makes the record when a snapshot reads it, so that this counts towards the snapshot's time."""

    _relight_type_tag = "Loops"

    def __init__(self, record: Callable[[], dict[str, Any]]) -> None:
        self._record = record

    def state_dict(self) -> dict[str, Any]:
        return self._record()

    def load_state_dict(self, _state: object) -> None:
        raise TypeError("only a resume can put a script back in its place")


def record_variables(
    variables: ChangedVariables, scopes: Scopes, state: Sequence[NamedObject], hints: Hints
) -> dict[str, Any]:
    """Return the variables that training has changed, less the tensors that the saved objects hold."""
    storages = set(map(compat.storage_id, _tensors_in([named.obj for named in state])))
    entries = {id(bare(named.obj)): named.name for named in state}
    return variables.record(scopes, entries, lambda tensor: compat.storage_id(tensor) in storages, hints)


def frame_sites_of(levels: Sequence[Level]) -> list[FrameSite]:
    sites = []
    for level, inner in zip(levels, [*levels[1:], None], strict=True):
        code, line, source = level.frame.f_code, level.frame.f_lineno, level.source
        call = source.call_at(code, line, inner.frame.f_code.co_name) if source and inner else None
        loops = [site for _, site in level.loops]
        file = source.file if source else code.co_filename
        sites.append(FrameSite(file=file, name=code.co_name, scope=level.scope, loops=loops, call=call))
    return sites


def _hints(levels: Sequence[Level]) -> Hints:
    frame, innermost = levels[-1].frame, levels[-1].loops[-1][0]
    scope = str(frame.f_globals.get("__name__") if frame.f_code.co_name == MODULE_LEVEL else len(levels) - 1)

    def is_unread(path: Path) -> bool:
        return path[0] == scope and is_assigned_first(innermost, path[1])

    return Hints(frozenset[str]().union(*(written_in(level.loops[0][0]) for level in levels if level.loops)), is_unread)


def _tensors_in(objects: Sequence[object]) -> list[Tensor]:
    modules = [module for obj in objects if isinstance(obj, nn.Module) for module in modules_in(obj)]
    states = [list(obj.state.values()) for obj in objects if isinstance(obj, Optimizer)]
    return [*module_compat.parameters_of_each(modules), *module_compat.buffers_of_each(modules), *tensors_of(states)]
