"""Finding the op that writes to a tensor which autograd has saved for the backward pass."""

from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from relight.torch_utils import compat
from relight.torch_utils.callsite import CallSite, current_site


class Write(NamedTuple):
    """An op that has written to a tensor."""

    op: str
    site: CallSite


@dataclass(slots=True)
class SavedTensor:
    """A tensor that autograd has saved, and the first write to it since."""

    tensor: Tensor
    version: int
    site: CallSite
    write: Write | None = None


class WriteTrace(compat.DispatchMode):
    """Notes the writes to saved tensors. Once a backward pass needs such a tensor, it is `overwritten`.

    Autograd leaves out its own check of a tensor that was saved through hooks, so the pass goes on.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._saved: dict[int, list[SavedTensor]] = defaultdict(list)  # by storage
        self._last_write: tuple[Write, list[SavedTensor]] | None = None
        self.overwritten: SavedTensor | None = None

    @property
    def written(self) -> list[SavedTensor]:
        """The saved tensors that have been written to, whether or not a backward pass needs them."""
        self._settle_last_write()
        return [saved for of_storage in self._saved.values() for saved in of_storage if saved.write]

    def begin(self, undo: ExitStack) -> "WriteTrace":
        undo.enter_context(saved_tensors_hooks(self._pack, self._unpack))
        undo.enter_context(self)
        return self

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._settle_last_write()
        names, _, written = compat.signature(func)
        arguments = dict(zip(names, args, strict=False)) | (kwargs or {})
        storages = map(compat.storage_id, compat.tensors_in([arguments.get(name) for name in written]))
        if touched := [saved for storage in storages for saved in self._saved.get(storage, ())]:
            self._last_write = Write(func.overloadpacket.__name__, current_site()), touched
        return func(*args, **(kwargs or {}))

    def _settle_last_write(self) -> None:
        """Keep the write if it has raised the version, which happens after the op, and not for one to `.data`."""
        if self._last_write:
            (write, touched), self._last_write = self._last_write, None
            for saved in touched:
                if saved.write is None and compat.version(saved.tensor) != saved.version:
                    saved.write = write

    def _pack(self, tensor: Tensor) -> SavedTensor:
        self._settle_last_write()
        saved = SavedTensor(tensor.detach(), compat.version(tensor), current_site())
        self._saved[compat.storage_id(tensor)].append(saved)
        return saved

    def _unpack(self, saved: SavedTensor) -> Tensor:
        self._settle_last_write()
        if saved.write:
            self.overwritten = self.overwritten or saved
        return saved.tensor
