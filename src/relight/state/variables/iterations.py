"""Telling a `for` loop's iteration by the values of its target, and reading what a loop's text says of its names."""

import ast
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from relight.record.loops import Loop, own_nodes
from relight.state.variables.values import MAPPINGS, SCALARS, is_array, is_tensor

_MAX_MEMBERS = 16
_MAX_DEPTH = 3


def exact_mark(loop: ast.For, variables: Mapping[str, Any]) -> dict[str, Any]:
    """Return the numbers and strings among the target's names, less those that the loop's body assigns."""
    names = [name for name in _stored([loop.target]) if name not in _rebound(loop)]
    return {name: variables[name] for name in names if name in variables and type(variables[name]) in SCALARS[1:]}


def rough_mark(loop: ast.For, variables: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Return a digest of each of the target's values that has one. Moving or reshaping a tensor leaves it as it is."""
    # The body often assigns a batch that it has moved. A number that it has assigned says nothing of the item.
    is_counter = isinstance(loop.iter, ast.Call) and getattr(loop.iter.func, "id", None) in ("range", "trange")
    names = [
        name
        for name in _stored([loop.target])
        if name not in _rebound(loop) or type(variables.get(name)) not in SCALARS
    ]
    digests = {name: _digest(variables.get(name), 0) for name in ([] if is_counter else names)}
    return {name: digest for name, digest in digests.items() if digest}


def is_same_item(loop: ast.For, item: Any, mark: Mapping[str, Any]) -> bool:
    variables = bind(loop.target, item)
    if exact := mark.get("exact"):
        return all(
            type(variables.get(name)) is type(value) and variables[name] == value for name, value in exact.items()
        )
    found = rough_mark(loop, variables)
    return found.keys() == mark["rough"].keys() and all(_is_close(found[name], mark["rough"][name]) for name in found)


def counters_in(loop: ast.For, item: Any, mark: Mapping[str, Any]) -> dict[str, Any]:
    """Return the part of an exact mark for which the item has values of the same type."""
    variables = bind(loop.target, item)
    return {name: value for name, value in mark.get("exact", {}).items() if type(variables.get(name)) is type(value)}


def bind(target: ast.expr, item: Any) -> dict[str, Any]:
    """Return the names that assigning the item to the target would set."""
    if isinstance(target, ast.Name):
        return {target.id: item}
    parts = getattr(target, "elts", []) if isinstance(item, (tuple, list)) else []
    return {
        name: value
        for part, member in zip(parts, item if parts else (), strict=False)
        for name, value in bind(part, member).items()
    }


@functools.cache
def written_in(loop: Loop) -> frozenset[str]:
    """Return the names and attributes that the loop's body assigns or appends to."""
    nodes = list(own_nodes(loop.body))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    lists = [node.value for node in attributes if node.attr == "append"]
    named = [getattr(node, "id", None) or getattr(node, "attr", "") for node in lists]
    return frozenset([*_rebound(loop), *named, *(node.attr for node in attributes if isinstance(node.ctx, ast.Store))])


@functools.cache
def is_assigned_first(loop: Loop, name: str) -> bool:
    """Return whether an iteration assigns the name before it reads it, if each loop inside it runs at least once."""
    return _first_use([loop], name) is ast.Store


def _first_use(statements: Sequence[ast.AST], name: str) -> type[ast.expr_context] | None:
    for node in statements:
        match node:
            case ast.Assign():
                use = _first_use([node.value, *node.targets], name)
            case ast.For():
                use = _first_use([node.iter, node.target, *node.body], name)
            case ast.While():
                use = _first_use([node.test, *node.body], name)
            case ast.With():
                use = _first_use([*node.items, *node.body], name)
            case ast.If():
                branches = {_first_use(node.body, name), _first_use(node.orelse, name)}
                of_branches = ast.Load if ast.Load in branches else None if None in branches else ast.Store
                use = _first_use([node.test], name) or of_branches
            case _:
                uses = {type(each.ctx) for each in ast.walk(node) if isinstance(each, ast.Name) and each.id == name}
                use = (
                    None if not uses else ast.Store if uses == {ast.Store} and isinstance(node, ast.expr) else ast.Load
                )
        if use:
            return use
    return None


@functools.cache
def _rebound(loop: Loop) -> frozenset[str]:
    nodes = list(own_nodes(loop.body))
    # A comprehension's variables are its own.
    own = {id(each) for node in nodes if isinstance(node, ast.comprehension) for each in ast.walk(node.target)}
    names = (node for node in nodes if isinstance(node, ast.Name) and id(node) not in own)
    return frozenset(node.id for node in names if not isinstance(node.ctx, ast.Load))


def _stored(nodes: Sequence[ast.AST]) -> list[str]:
    return [node.id for node in own_nodes(nodes) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


def _digest(value: Any, depth: int) -> list[Any]:
    if type(value) in SCALARS[1:]:
        return [value]
    if is_array(value) or (is_tensor(value) and value.layout is torch.strided and not value.is_complex()):
        flat = (value.detach().cpu() if is_tensor(value) else torch.tensor(value.astype("float64"))).double().flatten()
        return [
            len(flat),
            float(flat.nan_to_num(0, 0, 0) @ torch.arange(1.0, len(flat) + 1, device="cpu").double().sqrt()),
        ]
    if depth < _MAX_DEPTH and type(value) in (*MAPPINGS, list, tuple):
        members = list(value.values() if type(value) in MAPPINGS else value)[:_MAX_MEMBERS]
        return [part for member in members for part in _digest(member, depth + 1)]
    return []


def _is_close(found: Sequence[Any], saved: Sequence[Any]) -> bool:
    def agree(one: Any, other: Any) -> bool:
        return math.isclose(one, other, rel_tol=1e-12) if type(one) is type(other) is float else bool(one == other)

    return len(found) == len(saved) and all(map(agree, found, saved))
