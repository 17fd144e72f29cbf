"""Finding the line of the script that adds to a variable."""

import ast
import contextlib
import linecache
import operator
import re
import sys
from collections.abc import Iterator
from types import CodeType

from torch import nn

from relight.memory.heap.referents import is_scripts_module
from relight.torch_utils import module_compat
from relight.torch_utils.callsite import is_script, running_frames
from relight.torch_utils.modules import modules_in
from relight.torch_utils.variables import namespace_of

_ADDING = ("append", "appendleft", "extend", "add", "insert", "put", "setdefault", "update")
_MAX_FILES = 200

AppendSite = tuple[str, int]  # a file and a line


def find_append_site(path: str) -> AppendSite | None:
    """Return the line that adds to the variable at `path`, or None if in doubt.

    The line whose target matches the most of the path's last names wins; of several, the one in running code.
    """
    names = re.sub(r"\[.*?\]", "", path).split(".")
    running = {site for frame in running_frames() for site in _sites_in(frame.f_code)}
    running_files = {file for file, _ in running}
    ratings = {
        site: (sum(map(operator.eq, names[::-1], target[::-1])), site in running, file in running_files)
        for file in _script_files()
        for site, target in _additions_to(names[-1], file)
    }
    best = [site for site, rating in ratings.items() if rating == max(ratings.values())]
    return best[0] if len(best) == 1 else None


def is_in_hook(site: AppendSite, models: list[nn.Module]) -> bool:
    hooks = (hook for model in models for module in modules_in(model) for hook in module_compat.hooks_of(module))
    codes = {getattr(getattr(hook, "func", hook), "__code__", None) for hook in hooks}
    return any(site in _sites_in(code) for code in codes if code)


def _sites_in(code: CodeType) -> set[AppendSite]:
    return {(code.co_filename, line) for _, _, line in code.co_lines() if line}


def _script_files() -> list[str]:
    files = [frame.f_code.co_filename for frame in running_frames() if is_script(frame)]
    files += [namespace_of(module)["__file__"] for module in filter(is_scripts_module, list(sys.modules.values()))]
    return list(dict.fromkeys(files))[:_MAX_FILES]


def _additions_to(name: str, file: str) -> Iterator[tuple[AppendSite, list[str]]]:
    source = "".join(linecache.getlines(file))
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        for node in ast.walk(ast.parse(source)) if name in source else ():
            for target in _added_to(node):
                if (names := _names(target))[-1:] == [name]:
                    yield (file, target.lineno), names


def _added_to(node: ast.AST) -> list[ast.expr]:
    """Return what grows in `x += y`, `x.append(y)`, `x[key] = y` or `x = f(x)`."""
    match node:
        case ast.AugAssign(target=target):
            return [target]
        case ast.Call(func=ast.Attribute(value=target, attr=method)) if method in _ADDING:
            return [target]
        case ast.Assign(targets=targets, value=value):
            assigned = [part for target in targets for part in getattr(target, "elts", [target])]
            read = list(map(_names, ast.walk(value)))
            return [target for target in assigned if isinstance(target, ast.Subscript) or _names(target) in read]
    return []


def _names(node: ast.AST) -> list[str]:
    match node:
        case ast.Name(id=name):
            return [name]
        case ast.Attribute(value=owner, attr=name):
            return [*_names(owner), name]
        case ast.Subscript(value=owner):
            return _names(owner)
    return []
