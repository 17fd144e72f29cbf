"""What the training state is: found without the script's help, or declared to a `Run`."""

import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from relight.loop.history import BY_HAND, TrainingHistory
from relight.loop.tracker import LoopTracker
from relight.record.checkpoint.manifest import POSITION
from relight.state.discovery import companions_of, find_state, name_objects
from relight.state.inventory import State
from relight.state.rescue import parameter_bytes
from relight.state.serialize.objects import NamedObject
from relight.state.serialize.plain import has_own_format, is_customised
from relight.torch_utils import compat
from relight.torch_utils.modules import parameters_in, unwrap_optimizer, unwrap_scheduler
from relight.torch_utils.variables import Variables, named_objects
from relight.util.format import listed

_FREE_SEARCH_S = 0.02
_SEARCH_SHARE = 0.001


class _RepeatedSearch:
    """Holds a search's result weakly. It searches again when the optimizers change, and as often as time allows."""

    def __init__(self, loop: LoopTracker, history: TrainingHistory) -> None:
        self._loop, self._history = loop, history
        self._found: list[tuple[NamedObject, weakref.ref[object]]] = []
        self._tensor_names: dict[int, str] = {}
        self._found_for: list[int] | None = None  # the ids of the optimizers at the last search
        self._spent_s, self._since = 0.0, time.monotonic()

    def result(self, search: Callable[[Variables], list[NamedObject]]) -> State:
        optimizers = list(map(id, self._loop.models.optimizers))
        found = [replace(named, obj=reference()) for named, reference in self._found]
        has_time = self._spent_s < _FREE_SEARCH_S + _SEARCH_SHARE * ((started := time.monotonic()) - self._since)
        if has_time or optimizers != self._found_for or any(named.obj is None for named in found):
            found = search(variables := named_objects())
            self._found = [(replace(named, obj=None), weakref.ref(named.obj)) for named in found]
            self._found_for, self._tensor_names = optimizers, _tensor_names(variables)
            self._spent_s += time.monotonic() - started
        return State(found, self._tensor_names, self._history.orphans(), _on_other_threads(found, self._loop))

    def has_found(self, obj: object) -> bool:
        return any(reference() is obj for _, reference in self._found)

    def forget(self) -> None:
        self._found_for = None


class DeclaredState:
    """The objects that a script has passed to its `Run`, which also picks the moments for snapshots."""

    automatic = False

    def __init__(
        self,
        objects: list[NamedObject],
        at_finish: Callable[[], None],
        is_training: Callable[[], bool],
        loop: LoopTracker,
        history: TrainingHistory,
    ) -> None:
        self.objects, self._variables = objects, {named.variable for named in objects}
        self.at_finish = at_finish  # for when the script has ended well
        self.is_training = is_training  # whether another batch boundary is to be expected
        self._loop, self._history, self._search = loop, history, _RepeatedSearch(loop, history)
        self.is_scripts = True  # False if relight has declared it, for a framework
        self.open_loops = 0  # those of the `Run` that have begun and not run to their end
        self._trained_before = loop.step  # A resume repeats what the script has trained before its `Run`.

    def everything(self, error: BaseException | None = None) -> State:
        """Return the objects, with the schedulers, scalers and optimizers that the script has not passed."""
        found = self._search.result(self._undeclared)
        return replace(found, objects=[*self.objects, *found.objects], orphans=())

    def companions(self) -> list[NamedObject]:
        """Search for the schedulers and scalers that the script has not passed."""
        self._loop.models.search()
        return [named for named in self._undeclared(named_objects()) if not named.only_checked]

    def _undeclared(self, variables: Variables) -> list[NamedObject]:
        declared = {id(unwrap_optimizer(named.obj)) for named in self.objects}
        optimizers = [named.obj for named in self.objects if isinstance(named.obj, Optimizer)]
        declared |= {id(unwrap_scheduler(named.obj)) for named in self.objects}
        found = companions_of(optimizers, self._loop.models, variables)
        found += self._history.stepped_after(self._trained_before)
        taken = {POSITION, *(named.name.lower() for named in self.objects)}
        free = {key: variable for key, variable in variables.items() if variable[0] not in self._variables}
        state = name_objects([obj for obj in found if id(obj) not in declared], free, taken)
        return [
            replace(named, plain=_is_read_plainly(named.obj), only_checked=isinstance(named.obj, Optimizer))
            for named in state
        ]


class DiscoveredState:
    """The models, optimizers, schedulers and scalers that a search of the heap and of the script's variables finds.

    Without `automatic` no snapshots are taken, as while the slots hold what a restarted `Run` will load.
    """

    def __init__(self, loop: LoopTracker, history: TrainingHistory, *, automatic: bool = True) -> None:
        self.automatic = automatic
        self._loop, self._history, self._search = loop, history, _RepeatedSearch(loop, history)
        self._held_variables: Variables = {}
        self._held: list[object] = []

    def hold(self) -> None:
        """Keep the state alive, and under its present names, though the script lets go of it."""
        self._held = self._history.latest_objects()
        variables = named_objects().items()
        self._held_variables = {key: (name, obj) for key, (name, obj) in variables if type(obj) is not Tensor}

    def let_go(self) -> None:
        self._held, self._held_variables = [], {}

    def switch_on(self) -> "DiscoveredState":
        """Start the automatic snapshots, and return this provider."""
        self.automatic = True
        return self

    def everything(self, error: BaseException | None = None) -> State:
        """Search for the state, also in the frames that `error` has left."""
        found = find_state(self._loop, self._history, variables := named_objects(error) | self._held_variables)
        found = [replace(named, plain=is_customised(named.obj) and not has_own_format(named.obj)) for named in found]
        notes, latest = _on_other_threads(found, self._loop), self._history.latest
        lacks_weights = latest is not None and latest.is_gone and bool(latest.layers)
        if latest and latest.optimizer() is None and (latest.is_gone or latest.kind != BY_HAND):
            what = f"Weights that {latest.kind} has trained" if latest.is_gone else f"The optimizer, {latest.kind},"
            notes.append(f"{what} could not be saved: the script no longer has {'them' if latest.is_gone else 'it'}.")
        if not lacks_weights and (step := self._history.last_step_of_dropped_model()):
            notes.append(f"The model that was trained up to step {step} is not in it: the script no longer has it.")
            models = [named.obj for named in found if isinstance(named.obj, nn.Module)]
            lacks_weights = all(self._history.last_step_of(model) is None for model in models)
        return State(found, _tensor_names(variables), self._history.orphans(), notes, lacks_weights)

    def for_snapshot(self) -> State:
        """Return what is worth copying often."""
        return self._search.result(self._worth_copying)

    def search_again(self) -> None:
        """Forget the last search. The script's variables may have been rebound, as between a notebook's cells."""
        self._search.forget()

    def _worth_copying(self, variables: Variables) -> list[NamedObject]:
        """Search for the state, and leave out an untrained model that is larger than the main one, as a teacher is."""
        found, trained = find_state(self._loop, self._history, variables), set(map(id, self._loop.models.parameters))
        largest = parameter_bytes(found[:1])

        def is_wanted(obj: object) -> bool:
            if not isinstance(obj, nn.Module) or self._search.has_found(obj):
                return True
            return parameter_bytes([NamedObject("", obj)]) <= largest or not trained.isdisjoint(
                map(id, parameters_in(obj))
            )

        return [replace(named, plain=_is_read_plainly(named.obj)) for named in found if is_wanted(named.obj)]


def _is_read_plainly(obj: object) -> bool:
    """Return whether a snapshot does without `state_dict()`. An optimizer's own format may link it to another."""
    return isinstance(obj, GradScaler) or (
        is_customised(obj) and not (isinstance(obj, Optimizer) and has_own_format(obj))
    )


def _on_other_threads(found: list[NamedObject], loop: LoopTracker) -> list[str]:
    """Return a note if other threads are training, since their updates cannot be waited for."""
    others = {thread.ident for thread in threading.enumerate()} - {loop.thread, threading.get_ident()}
    busy = {id(optimizer) for optimizer, use in loop.models.uses.items() if use.stepped and use.thread in others}
    names = [named.name for named in found if id(named.obj) in busy]
    return [f"Beware: another thread steps {listed(names)}, and may have been in the middle of it."] if names else []


def _tensor_names(variables: Variables) -> dict[int, str]:
    tensors = ((name, obj) for name, obj in reversed(variables.values()) if type(obj) in (Tensor, nn.Parameter))
    return {compat.storage_id(tensor): name for name, tensor in tensors}


StateProvider = DiscoveredState | DeclaredState
