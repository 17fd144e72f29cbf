"""The private names of Inductor and of dynamo's graphs. Import this only once the script has imported Inductor."""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx
from torch._guards import CompileContext
from torch._inductor import config, lowering
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import unset_fake_temporarily

GraphPass = CustomGraphPass
hash_of_files = get_hash_for_files
POST_GRAD_PASS = "post_grad_custom_post_pass"
_BRANCHING = ("cond", "while_loop")  # Their subgraphs are ordinary code, unlike the score function of an attention.


def is_for_this_process() -> bool:
    """Return whether `torch.compile` is compiling, and not an exporter, whose result has to run without relight."""
    return CompileContext.try_get() is not None and not (V.aot_compilation is True or torch.compiler.is_exporting())


def passes_in(patches: dict[str, Any]) -> list[Any]:
    """Return the post-grad passes that a compilation with these patches to its config would run."""
    given = patches.get(POST_GRAD_PASS, getattr(config, POST_GRAD_PASS))
    return list(given) if isinstance(given, (list, tuple)) else [given] * (given is not None)


def graphs_to_guard(graph: fx.Graph) -> Iterator[fx.Graph]:
    """Yield a whole forward or backward graph and its branches. A pass is called for every subgraph too."""
    if "user_visible_output_idxs" in graph.output_node().meta:
        yield from _with_branches(graph)


def _with_branches(graph: fx.Graph) -> Iterator[fx.Graph]:
    yield graph
    for node in graph.nodes:
        if isinstance(node.target, torch._ops.HigherOrderOperator) and node.target.name() in _BRANCHING:
            for attribute in (each for each in node.all_input_nodes if each.op == "get_attr"):
                if isinstance(branch := getattr(graph.owning_module, attribute.target, None), fx.GraphModule):
                    yield from _with_branches(branch.graph)


def add_call(graph: fx.Graph, op: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
    """Add a node, with the fake value that Inductor needs."""
    values, named = fx.node.map_arg((args, kwargs), lambda node: node.meta["val"])
    with V.fake_mode:
        value = op(*values, **named)
    node = graph.call_function(op, args, kwargs)
    node.meta["val"] = value
    return node


def traced_from(node: fx.Node) -> str:
    """Return the name of the node in dynamo's graph that this one comes from, or ""."""
    name, sources = "", node.meta.get("from_node")
    while sources:
        name, sources = sources[0].name, sources[0].from_node
    return name


def original_op(node: fx.Node) -> str:
    """Return the name of the ATen op that has been decomposed into this node."""
    return str(node.meta.get("original_aten") or node.target).split(".")[1]


def lines_of(node: fx.Node) -> list[tuple[str, int]]:
    """Return the files and lines that a node of dynamo's graph was traced through, outermost first."""
    return [(file, int(line)) for file, line in re.findall(r'File "(.+)", line (\d+)', node.stack_trace or "")]


def modules_of(node: fx.Node) -> list[tuple[int, tuple[str, ...], type]]:
    """Return the id, the path below its variable, and the class of each module around the node, outermost first."""
    found = []
    for key, (source, kind) in (node.meta.get("nn_module_stack") or {}).items():
        names = [name for name in re.findall(r"\w+", source) if name not in ("getattr", "_modules")]
        found.append((int(number[0]) if (number := re.match(r"\d+", key)) else 0, tuple(names[2:]), kind))
    return found


@functools.cache
def keep_out_of_fusion(maximum: Any) -> None:
    """Lower the op as `amax` in a kernel of its own. Fused, it could change how the model's kernels round."""

    @lowering.register_lowering(maximum, type_promotion_kind=None)
    def lower(values: Any) -> Any:
        before = len(V.graph.buffers)
        result = lowering.lowerings[torch.ops.aten.amax.default](values)
        result.realize()
        V.graph.no_fuse_buffer_names.update(buffer.get_name() for buffer in V.graph.buffers[before:])
        return result


@contextmanager
def real_tensors() -> Iterator[None]:
    with unset_fake_temporarily(), torch.inference_mode(False):
        yield
