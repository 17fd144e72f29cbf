"""Warning of a model or an optimizer that training changes, and that the script has not passed to its `Run`."""

from torch import Tensor, nn
from torch.optim import Optimizer

from relight.loop.listener import LoopListener
from relight.record.events.writer import EventWriter
from relight.runtime.checkpointer import Checkpointer
from relight.state.serialize.objects import NamedObject, describe
from relight.torch_utils.compat import storage_id, version
from relight.torch_utils.modules import parameters_in
from relight.torch_utils.variables import named_objects
from relight.torch_utils.warn_once import WarnOnce
from relight.util.console import say


class UntrackedStateWarning(LoopListener):
    """Compares torch's counts of writes after 1, 2, 4, ... steps, which needs no sync."""

    def __init__(self, checkpointer: Checkpointer, events: EventWriter) -> None:
        self._checkpointer, self._events = checkpointer, events
        self._steps = 0
        self._writes: dict[tuple[int, str], int] = {}
        self._said: set[str] = set()
        self._warn_once = WarnOnce("The search for objects that relight.Run was not given")

    def on_step(self, step: int, loss: float) -> None:
        declared = self._checkpointer.declared
        if not declared:
            return
        self._steps += 1
        if self._steps.bit_count() == 1 and not any(map(_chosen_by_callback, declared.objects)):
            with self._warn_once:
                self._warn_of_changes(declared.objects)

    def _warn_of_changes(self, declared: list[NamedObject]) -> None:
        tracked = {storage_id(tensor) for named in declared for tensor in _tensors_of(named.obj)}
        before, self._writes = self._writes, {}
        for identity, (name, obj) in named_objects().items():
            untracked = [tensor for tensor in _tensors_of(obj) if storage_id(tensor) not in tracked]
            if not untracked or name in self._said:
                continue
            writes = self._writes[identity, name] = sum(map(version, untracked))
            if writes != before.get((identity, name), writes) and not _held_by(declared, untracked):
                self._said.add(name)
                if not self._events.rank:  # Every rank looks, in case a state_dict() waits for the others.
                    say(
                        f"relight: training changes {name}, but relight.Run was not given it, so a resume would not "
                        f"bring it back. Pass it too: relight.Run(..., {name}=...)"
                    )


def _tensors_of(obj: object) -> list[Tensor]:
    if isinstance(obj, nn.Module):
        return parameters_in(obj)
    states = obj.state.values() if isinstance(obj, Optimizer) else ()
    return [item for state in states if isinstance(state, dict) for item in state.values() if isinstance(item, Tensor)]


def _held_by(declared: list[NamedObject], tensors: list[Tensor]) -> bool:
    """Return whether a declared object's state includes the tensors, as that of an EMA helper does."""
    held = {storage_id(tensor) for named in declared for tensor in describe(named).tensors.values()}
    return any(storage_id(tensor) in held for tensor in tensors)


def _chosen_by_callback(named: NamedObject) -> bool:
    """Return whether a framework's callback has declared the object. Its user could not follow the advice."""
    return type(named.obj).__module__.startswith("relight.")
