"""Where in the script the nodes of a compiled graph come from. That is never cached, so an edit cannot outdate it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from torch import nn

from relight.torch_utils.callsite import CallSite
from relight.torch_utils.modules import instances_of, named_modules_in, unwrap, unwrapped_path


@dataclass(frozen=True)
class TracedModule:
    """A module as dynamo has seen it. The graph may later serve another of its class."""

    path: tuple[str, ...]  # below the variable that dynamo has reached it from
    kind: type[nn.Module]
    identity: int = field(compare=False)


@dataclass(frozen=True)
class NodeSite:
    """The modules around a node, outermost first, the script's innermost line, and the function that was called."""

    modules: tuple[TracedModule, ...] = ()
    line: tuple[str, int] | None = None
    function: str | None = None


@dataclass(frozen=True)
class GraphSites:
    """The sites of one graph's nodes, by name."""

    nodes: Mapping[str, NodeSite]

    def within(self, outer: CallSite, node: str) -> CallSite:
        """Return the node's site, given that from which the graph was run."""
        site = self.nodes.get(node, NodeSite())
        inner = [found for traced in reversed(site.modules) if (found := self._find(traced, outer.modules)) is not None]
        file, line = site.line or (outer.file, outer.line)
        phase = outer.phase or "forward"
        return replace(
            outer, modules=inner + outer.modules, file=file, line=line, functional=site.function, phase=phase
        )

    def _find(self, traced: TracedModule, called: list[nn.Module]) -> nn.Module | None:
        """Return the module at that path in one that is being called, or else the very one that was traced."""
        for root in map(unwrap, called):
            for path, module in named_modules_in(root):
                if type(module) is traced.kind and ".".join(traced.path) in (path, unwrapped_path(root, path)):
                    return module
        return next((module for module in instances_of(traced.kind) if id(module) == traced.identity), None)
