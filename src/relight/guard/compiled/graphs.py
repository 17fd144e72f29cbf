"""The compiled graphs of this process, and the op by which each hands in its checks when it runs."""

import functools
import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from relight.guard.compiled.checks import FINE
from relight.guard.compiled.sites import GraphSites
from relight.torch_utils import compat, cuda
from relight.torch_utils.warn_once import WarnOnce
from relight.util.console import say_once
from relight.util.gaps import note_gap
from relight.util.patches import Function

Handler = Callable[[Tensor, GraphSites, str, Sequence[int]], None]
PART = "Guarding compiled code"
_LEDGER_SLOTS = 1 << 14


class CompiledGraphs:
    """Lives as long as the process, since compiled code outlasts a protection. That only sets the `handler`."""

    def __init__(self) -> None:
        self.handler: Handler = raise_if_failed
        self._sites: dict[str, GraphSites] = {}
        self._ledgers: dict[torch.device, Tensor] = {}
        self._slots: dict[tuple[torch.device, str, str], Tensor] = {}
        self._warn_once = WarnOnce(PART)

    def let_go(self) -> None:
        self.handler = raise_if_failed

    def around_compile(
        self, original: Function, module: fx.GraphModule, inputs: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Wrap `compile_fx`. Its arguments after the first two are passed by name."""
        with self._warn_once:
            if not args and (patches := self._patches_for(module, inputs, dict(kwargs.get("config_patches") or {}))):
                kwargs["config_patches"] = patches
        return original(module, inputs, *args, **kwargs)

    def _patches_for(self, module: fx.GraphModule, inputs: Any, patches: dict[str, Any]) -> dict[str, Any] | None:
        from relight.guard.compiled import compiling
        from relight.torch_utils import inductor_compat

        others = inductor_compat.passes_in(patches)
        is_inner_call = any(isinstance(each, compiling.GuardPass) for each in others)
        if is_inner_call or not inductor_compat.is_for_this_process():
            return None
        _define_ops()
        # Now, because what is allocated while a CUDA graph warms up would belong to that graph.
        with inductor_compat.real_tensors():
            for device in compiling.devices_in(module, inputs) - self._ledgers.keys():
                if device.type == "cuda":
                    self._ledgers[device] = torch.empty(_LEDGER_SLOTS, dtype=torch.int64, device=device)
        name = self._register(GraphSites(compiling.sites_in(module)))
        return patches | {inductor_compat.POST_GRAD_PASS: compiling.GuardPass(name, others, self._warn_once)}

    def _register(self, sites: GraphSites) -> str:
        """Return a name for the graph that is the same in the next run, also after an edit has moved its lines."""
        digest = hashlib.sha256(" ".join(sites.nodes).encode()).hexdigest()[:12]
        names = (f"{digest}-{number}" for number in itertools.count())
        return next(name for name in names if self._sites.setdefault(name, sites) == sites)

    @compat.dynamo_skip
    def note(self, results: Tensor, graph: str, descriptions: str, sizes: Sequence[int]) -> None:
        """Pass on the results of a graph's checks. Inductor reuses their memory once this has returned."""
        sites = self._sites.get(graph) or GraphSites({})
        with compat.no_torch_function():
            if not cuda.is_making_graph():
                self.handler(results if results.is_cpu else results.clone(), sites, descriptions, sizes)
            elif (slot := self._slot_for(results, graph, descriptions)) is not None:
                slot.copy_(results)  # A replay runs that copy, but none of this Python.
                cuda.after_graph(lambda: self.handler(slot.clone(), sites, descriptions, sizes))

    def _slot_for(self, results: Tensor, graph: str, descriptions: str) -> Tensor | None:
        """Return memory for these results whose address never changes."""
        if (key := (results.device, graph, descriptions)) not in self._slots:
            if len(free := self._ledgers.get(results.device, results[:0])) < len(results):
                why = f"its CUDA graphs have more than {_LEDGER_SLOTS} checks"
                note_gap(PART, why)
                say_once(f"relight: in some compiled code a bad index will be clamped without an error: {why}.")
                return None
            self._slots[key], self._ledgers[results.device] = free[: len(results)], free[len(results) :]
        return self._slots[key]


@functools.cache
def compiled_graphs() -> CompiledGraphs:
    return CompiledGraphs()


def raise_if_failed(results: Tensor, *_: object) -> None:
    """Answer for a graph's checks where nothing is protected, as in a forked child."""
    if failed := [value for value in results.tolist() if value != FINE]:
        raise IndexError(f"index {failed[0]} is out of range in compiled code")


@functools.cache
def _define_ops() -> torch.library.Library:
    library = torch.library.Library("relight", "FRAGMENT")
    # It writes nothing. Declaring that it does keeps Inductor from dropping the call.
    library.define("note(Tensor(a!) results, str graph, str descriptions, SymInt[] sizes) -> ()")
    library.impl("note", compiled_graphs().note, "CompositeExplicitAutograd")
    torch.library.register_fake("relight::note", lambda *_: None, lib=library)
    fx.node.has_side_effect(torch.ops.relight.note.default)
    library.define("worst(Tensor values) -> Tensor")
    library.impl("worst", torch.amax, "CompositeExplicitAutograd")
    torch.library.register_fake("relight::worst", lambda values: values.new_empty(()), lib=library)
    return library
