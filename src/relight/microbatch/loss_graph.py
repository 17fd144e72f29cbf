"""Reading how a loss was reduced over its batch from the top of its autograd graph.

A loss that can be computed in micro-batches is a sum of terms, each of which adds up elements and divides by some
count: of rows, of labels that are not ignored, of a mask. That count is the micro-batch's weight.
"""

import math
from dataclasses import dataclass, field, replace
from itertools import islice

import torch
from torch import Tensor
from torch.autograd.graph import Node

from relight.microbatch.slicing import UnknownReduction
from relight.torch_utils.autograd_graph import leaf_of, nodes_from
from relight.torch_utils.compat import output_shape, saved_value

_MEAN, _SUM = 1, 2  # ATen's numbers for a loss's reduction
_RESHAPING = {"Alias", "Clone", "Neg", "ReshapeAlias", "Squeeze", "ToCopy", "UnsafeView", "Unsqueeze", "View"}
_JOINING = {"Add", "Rsub", "Stack", "Sub"}
_REDUCING = {"Mean", "Sum"}
_OF_WEIGHTS = _RESHAPING | _JOINING | _REDUCING
_OF_WEIGHTS |= {"Abs", "Cat", "Div", "Exp", "LinalgVectorNorm", "Log", "Mul", "Norm", "Pow", "Reciprocal", "Sqrt"}
_MAX_NODES_OF_WEIGHTS = 20_000

Inputs = list[tuple[Node, tuple[int, ...]]]  # the nodes below a node, each with the shape of what it gave


class CompiledLoss(UnknownReduction):
    """The reduction is hidden in a compiled graph, and could be read in eager mode."""


@dataclass(frozen=True)
class Term:
    """Some elements, and what the graph does to them on their way into the loss."""

    shape: tuple[int, ...]
    count: float = 1  # what each element is divided by, up to a constant
    reduced: bool = False  # by a `sum` or `mean` node
    averaged: bool = False  # by a mean, and not only by a division
    divided: bool = False
    by_one: bool = False  # by a tensor that is 1, as a count of nothing is once it has been clamped


@dataclass
class Terms:
    """The terms whose sum is a loss."""

    of_batch: list[Term] = field(default_factory=list)
    has_constant: bool = False  # a term that only the weights go into, such as a penalty


def terms_of(loss: Tensor) -> Terms:
    """Walk down from the loss for as long as the graph is linear. Raises UnknownReduction, and waits for the device."""
    terms = Terms()
    waiting = [(loss.grad_fn, Term(tuple(loss.shape)))] if loss.grad_fn else []
    while waiting:
        node, term = waiting.pop()
        is_scalar = not term.shape or (not term.reduced and math.prod(term.shape) == 1)
        if is_scalar and _only_of_weights(node):
            terms.has_constant = True
        elif (reduction := saved_value(node, "reduction")) in (_MEAN, _SUM):
            terms.of_batch.append(_of_loss_function(node, term, reduction))
        elif below := _below(node, term, is_scalar):
            waiting += below
        elif not is_scalar:
            terms.of_batch.append(term)
        elif (name := _name(node)) == "CompiledFunction":
            raise CompiledLoss("its loss is compiled")
        else:
            raise UnknownReduction(f"its loss is not seen to be a mean or a sum over the rows: it ends in {name}")
    return terms


def _name(node: Node) -> str:
    return type(node).__name__.rpartition("Backward")[0]


def _inputs(node: Node) -> Inputs:
    return [(source, output_shape(source, output)) for source, output in node.next_functions if source is not None]


def _of_loss_function(node: Node, term: Term, reduction: int) -> Term:
    shape = _inputs(node)[0][1]
    counted = saved_value(node, "total_weight")  # of the labels that are not ignored
    count = 1 if reduction == _SUM else math.prod(shape) if counted is None else counted.item()
    return replace(term, shape=shape, count=term.count * count, averaged=term.averaged or reduction == _MEAN)


def _below(node: Node, term: Term, is_scalar: bool) -> list[tuple[Node, Term]]:
    """Return the node's inputs, each with its term, or nothing if the node is not linear in them."""
    name, inputs = _name(node), _inputs(node)
    if name in _REDUCING and inputs[0][1]:
        count = math.prod(inputs[0][1]) / max(1, math.prod(term.shape)) if name == "Mean" else 1
        term = replace(term, count=term.count * count, reduced=True, averaged=term.averaged or name == "Mean")
    elif name in ("Mul", "Div"):
        inputs, factor = _scaled(node, name, inputs)
        by_one = term.by_one or (name == "Div" and factor == 1 and _was_a_tensor(saved_value(node, "other")))
        term = replace(term, count=term.count / factor if factor else math.inf, divided=True, by_one=by_one)
    elif name not in _RESHAPING | _REDUCING:
        joins_scalars = name in _JOINING and (is_scalar or not any(shape for _, shape in inputs))
        inputs = inputs if joins_scalars else []
    return [(source, replace(term, shape=shape)) for source, shape in inputs]


def _scaled(node: Node, name: str, inputs: Inputs) -> tuple[Inputs, float]:
    """Return the input that a `Mul` or `Div` multiplies by a number, if any, and that number."""
    if len(inputs) == 2:  # A weight that is learned is the same for every micro-batch.
        learned = [math.prod(shape) == 1 and _only_of_weights(source) for source, shape in inputs]
        return inputs[:1] if learned[1] else inputs[1:] if learned[0] and name == "Mul" else [], 1
    is_first = node.next_functions[0][0] is not None
    other = saved_value(node, "other" if is_first else "self") if is_first or name == "Mul" else None
    if other is None or (isinstance(other, Tensor) and (other.ndim if inputs[0][1] else other.numel() != 1)):
        return [], 1
    number = abs(float(other))
    return inputs, number if name == "Mul" else 1 / number if number else math.inf


def _was_a_tensor(number: object) -> bool:
    """Tell a tensor from a Python number, which autograd saves as a tensor that gives way in type promotion."""
    if not isinstance(number, Tensor):
        return False
    narrow = torch.ones((), dtype=torch.half if number.is_floating_point() else torch.int8)
    return torch.result_type(number, narrow) == number.dtype


def _only_of_weights(start: Node) -> bool:
    """Return whether the node's value is computed from the weights alone, as a penalty is."""
    weights = largest = 0
    for node in islice(nodes_from(start, set()), _MAX_NODES_OF_WEIGHTS):
        if (leaf := leaf_of(node)) is not None:
            weights += leaf.numel()
        elif _name(node) in _OF_WEIGHTS:
            largest = max(largest, math.prod(output_shape(node)))
        else:
            return False
    return largest <= weights
