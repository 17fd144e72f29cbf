"""The `Run` of a callback that relight has added to an unmodified script."""

import signal
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NoReturn

from torch import nn

from relight.integrations.framework_run import FrameworkRun
from relight.record.checkpoint.manifest import POSITION, TRAINING
from relight.runtime.loop_heads import frames_outside_frameworks
from relight.runtime.process import ProtectedProcess
from relight.runtime.resume import Saved
from relight.runtime.script_position import record_variables
from relight.state.changes import Settings, apply_mended, constants_of, settings_of
from relight.state.data_position.loader_cursor import LoaderCursor
from relight.state.inventory import State
from relight.state.variables.walk import ChangedVariables, Hints, Scopes, put_back
from relight.torch_utils.modules import parameters_in
from relight.torch_utils.variables import is_scheduler
from relight.torch_utils.warn_once import WarnOnce
from relight.util.errors import RecordError
from relight.util.gaps import note_gap


class AutomaticRun(FrameworkRun):
    """Keeps a framework's position and changes nothing else: it is silent, and resumes only under `--resume`.

    The script has not chosen what is saved, so its other models and its changed variables are added.
    """

    def __init__(
        self, objects: dict[str, Any], owners: dict[str, Any], number: int, on_sigterm: Callable[[], NoReturn] | None
    ) -> None:
        self._owners, self._number, self._on_sigterm = owners, number, on_sigterm
        super().__init__(**objects)

    def release(self) -> None:
        """Go back to automatic snapshots. The last one with the position stays in its slot."""
        super().release()
        if self._checkpointer.declared is self._state:
            self._checkpointer.release_run(persist=False)

    def _begin(self) -> None:
        self._variables, self._state.is_scripts = ChangedVariables(self._scopes()), False
        self._settings = self._present_settings()
        self._training.stop.request.install(again=True)
        if (resumption := self._process.resumption) and resumption.awaited:
            try:
                source = self._checkpointer.find_latest(self._events.folder, self._is_own)
                if source is None:
                    raise RecordError("its checkpoint has gone")
                self._match(source)
            except RecordError as problem:
                resumption.refuse(str(problem))
            self._load_from(source)
            resumption.arrive()
        self._activate()

    def _is_own(self, saved: Saved) -> bool:
        return bool(saved.entries[POSITION].state.get(TRAINING) == self._number)

    def _scopes(self) -> Scopes:
        return Scopes(frames_outside_frameworks(), self._owners)

    def _present_settings(self) -> Settings:
        schedulers = {name: constants_of(obj) for name, obj in self._objects.items() if is_scheduler(obj)}
        return settings_of(self._objects) | schedulers

    def _record(self, cursor: LoaderCursor | None, state: State) -> dict[str, Any]:
        variables = record_variables(self._variables, self._scopes(), state.objects, Hints())
        return super()._record(cursor, state) | {TRAINING: self._number, "variables": variables}

    def _reconcile_settings(self, target: dict[str, Any]) -> list[str]:
        return apply_mended(self._objects, self._settings, target["settings"])

    def _before_arrival(self, target: dict[str, Any]) -> None:
        self._reconcile_settings(target)
        homeless = put_back(target["variables"], self._scopes())
        self._training.resume_check.suspects = [*target["variables"]["unsaved"], *homeless]

    def _warn_of_inexactness(self, why: str) -> None:
        note_gap("An exact resume", why)

    def _exit(self, number: int) -> NoReturn:
        """End as the script would have without the callback."""
        if number == signal.SIGTERM and self._on_sigterm:
            self._process.graceful_stop(number)
            self._on_sigterm()
        self._process.stop_now(number)
        raise SystemExit(128 + number)  # The first process of a container outlives its own signal.


class AutomaticOptions:
    """Stands in for `CallbackOptions` in a callback that relight has added."""

    is_automatic = True

    def __init__(self) -> None:
        self._run: AutomaticRun | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"_run": None}  # A trainer is pickled for the ranks that it spawns.

    def start(
        self, objects: dict[str, Any], owners: dict[str, Any], on_sigterm: Callable[[], NoReturn] | None = None
    ) -> FrameworkRun | None:
        """Return a `Run` for this training, or None if the script has its own, or a resume is bound for a later one."""
        self.end()
        process = ProtectedProcess.active
        if process is None or (training := process.training) is None or training.checkpointer.declared:
            return None
        with WarnOnce("Keeping the framework's place"):
            process.take_place()
            number, resumption = next(training.framework_trainings), process.resumption
            if not (resumption and resumption.awaited and resumption.awaited_training != number):
                others = _other_models(training.checkpointer.discovered.for_snapshot(), objects)
                self._run = AutomaticRun(objects | others, owners, number, on_sigterm)
        return self._run

    def end(self) -> None:
        if self._run:
            self._run.release()
            self._run = None


def add_for_now(callback: Any, callbacks: Callable[[], list[Any]], undo: ExitStack) -> None:
    """Give the callback automatic options, and add it until `undo` is closed, unless the script has its own."""

    def remove() -> None:
        callbacks()[:] = [each for each in callbacks() if each is not callback]

    if not any(isinstance(each, type(callback)) for each in callbacks()):
        callback._options = options = AutomaticOptions()
        callbacks().append(callback)
        undo.callback(remove)
        undo.callback(options.end)


def note_unsupported(why: str) -> None:
    """Give the reason why the framework's position is not kept."""
    if (process := ProtectedProcess.active) and process.training:
        process.training.position.why_no_callback = why


def _other_models(found: State, objects: Mapping[str, Any]) -> dict[str, nn.Module]:
    """Return the script's models that are no part of the framework's, such as an average of the weights."""
    known = {id(weight) for weight in parameters_in(objects["model"])}
    models = (named for named in found.objects if isinstance(named.obj, nn.Module) and named.name not in objects)
    return {named.name: named.obj for named in models if known.isdisjoint(map(id, parameters_in(named.obj)))}
