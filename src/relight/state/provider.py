"""What the training state is: found without the script's help, or declared to a `Run`."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from torch import nn

from relight.loop.tracker import LoopTracker
from relight.state.discovery import find_state
from relight.state.rescue import parameter_bytes
from relight.state.serialize.objects import NamedObject, state_of
from relight.torch_utils.variables import named_objects


@dataclass(frozen=True)
class DeclaredState:
    """The objects that a script has passed to its `Run`, which also picks the moments for snapshots."""

    objects: list[NamedObject]
    at_finish: Callable[[], None]  # for when the script has ended well
    automatic = False

    def everything(self, error: BaseException | None = None) -> list[NamedObject]:
        """Return the objects. Nothing is searched, so `error` plays no part."""
        return self.objects


class DiscoveredState:
    """The models and optimizers that a search of the heap and of the script's variables finds.

    Without `automatic` no snapshots are taken, as while the slots hold what a restarted `Run` will load.
    """

    def __init__(self, loop: LoopTracker, *, automatic: bool = True) -> None:
        self.automatic = automatic
        self._loop = loop
        self._found: list[tuple[str, weakref.ref[object], str | None]] = []
        self._found_for: list[int] = []  # the ids of the optimizers at the last search

    def switch_on(self) -> "DiscoveredState":
        """Start the automatic snapshots, and return this provider."""
        self.automatic = True
        return self

    def everything(self, error: BaseException | None = None) -> list[NamedObject]:
        """Search for the state, also in the frames that `error` has left."""
        return find_state(self._loop.models, self._loop.main_optimizer, named_objects(error))

    def for_snapshot(self) -> list[NamedObject]:
        """Return what is worth copying often. The search is repeated only when the optimizers change."""
        optimizers = list(map(id, self._loop.models.optimizers))
        kept = [NamedObject(name, reference(), variable) for name, reference, variable in self._found]
        if optimizers != self._found_for or any(named.obj is None for named in kept):
            self._found_for, state = optimizers, self.everything()
            kept = state[:1] + [named for named in state[1:] if self._worth_copying(named, state[0])]
            self._found = [(named.name, weakref.ref(named.obj), named.variable) for named in kept]
        return kept

    def search_again(self) -> None:
        """Forget the last search. The script's variables may have been rebound, as between a notebook's cells."""
        self._found_for = []

    def _worth_copying(self, named: NamedObject, main: NamedObject) -> bool:
        """Return whether every snapshot is to hold this object.

        An average of the weights is worth it, and so is a model that was trained earlier. A large frozen teacher is
        not.
        """
        if any(reference() is named.obj for _, reference, _ in self._found):
            return True
        if isinstance(named.obj, nn.Module) and parameter_bytes([named]) > parameter_bytes([main]):
            trained = set(map(id, self._loop.models.parameters))
            return any(id(parameter) in trained for parameter in named.obj.parameters())
        with suppress(Exception):
            return state_of(named.obj) is not None
        return False


StateProvider = DiscoveredState | DeclaredState
