"""Adding the guard's pass to one compilation by Inductor.

A post-grad pass sees forward and backward as ATen ops after partitioning. So it changes neither what is saved nor what
is fused, and it is part of the cache's key.
"""

from typing import Any

import torch
from torch import fx

from relight.guard.compiled import checks, rewrite
from relight.guard.compiled.sites import NodeSite, TracedModule
from relight.torch_utils import inductor_compat
from relight.torch_utils.callsite import is_script_file
from relight.torch_utils.warn_once import WarnOnce

_SOURCES = (__file__, checks.__file__, rewrite.__file__, inductor_compat.__file__)


class GuardPass(inductor_compat.GraphPass):
    """Runs the script's own post-grad passes, and then the rewrite. Its `uuid` keeps the caches apart."""

    def __init__(self, name: str, others: list[Any], warn_once: WarnOnce) -> None:
        self._name, self._others, self._warn_once = name, others, warn_once
        inductor_compat.keep_out_of_fusion(torch.ops.relight.worst.default)

    def __call__(self, graph: fx.Graph) -> None:
        for other in self._others:
            other(graph)
        with self._warn_once:
            for each in list(inductor_compat.graphs_to_guard(graph)):
                rewrite.Rewrite(each, self._name).apply()
                if each is not graph and each.owning_module:
                    each.owning_module.recompile()

    def uuid(self) -> Any:
        others = [other.uuid() if isinstance(other, inductor_compat.GraphPass) else None for other in self._others]
        return (inductor_compat.hash_of_files(_SOURCES), self._name, *others) if all(others) else None


def sites_in(module: fx.GraphModule) -> dict[str, NodeSite]:
    """Return the site of each node of dynamo's graph and of its subgraphs, by name."""
    graphs = [each.graph for each in module.modules() if isinstance(each, fx.GraphModule)]
    return {node.name: _site_of(node) for graph in reversed(graphs) for node in graph.nodes}


def devices_in(module: fx.GraphModule, inputs: list[Any]) -> set[torch.device]:
    values = [*inputs, *(node.meta.get("example_value") for node in module.graph.nodes)]
    return {value.device for value in values if isinstance(value, torch.Tensor)}


def _site_of(node: fx.Node) -> NodeSite:
    modules = (TracedModule(path, kind, identity) for identity, path, kind in inductor_compat.modules_of(node))
    line = next((each for each in reversed(inductor_compat.lines_of(node)) if is_script_file(each[0])), None)
    return NodeSite(tuple(modules), line, getattr(node.target, "__name__", None))
