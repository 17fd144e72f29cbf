"""Finding the loops around a line of a script, and finding them again after the script has been edited."""

import ast
import functools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import CodeType

from relight.util.errors import RecordError, reason
from relight.util.files import display_path

Loop = ast.For | ast.While
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
MODULE_LEVEL = "<module>"


@dataclass(frozen=True, kw_only=True)
class LoopSite:
    """What tells a loop from the others beside it. The field names are written to disk."""

    header: str
    target: str | None  # of a `for`
    index: int  # among those with the same header
    count: int  # of those


@dataclass(frozen=True, kw_only=True)
class FrameSite:
    """A function that was running, and its open loops, outermost first. The field names are written to disk."""

    file: str
    name: str
    scope: str  # its dotted name in the file; only of one with open loops
    loops: list[LoopSite]
    call: int | None  # which of its calls of the next function was running, if it has several


class Source:
    """A parsed file. Raises OSError, SyntaxError or ValueError."""

    def __init__(self, file: str) -> None:
        self.file, self.tree = file, ast.parse(Path(file).read_bytes(), file)
        self._scopes = [(MODULE_LEVEL, self.tree), *_scopes_in(self.tree, "")]
        self.around = functools.cache(self._around)
        self.call_at = functools.cache(self._call_at)

    def match(self, site: FrameSite) -> list[Loop]:
        """Return the loops that are now the saved ones. Raises RecordError."""
        where = f"{display_path(self.file)}{'' if site.scope == MODULE_LEVEL else f', in {site.scope},'}"
        scopes = [node for name, node in self._scopes if name == site.scope]
        if len(scopes) != 1:
            raise RecordError(f"{display_path(self.file)} has {len(scopes) or 'no'} functions named {site.scope}")
        found: list[Loop] = []
        for saved in site.loops:
            beside = _loops_in(found[-1].body if found else getattr(scopes[0], "body", []))
            if len(same := [loop for loop in beside if _header(loop) == saved.header]) == saved.count:
                found.append(same[saved.index])
                continue
            alike = same or [loop for loop in beside if _target(loop) == saved.target]
            if len(alike) != 1 or saved.count != 1:
                raise RecordError(f"{where} has {'several loops' if alike else 'no loop'} like `{saved.header}`")
            found += alike
        return found

    def interrupt_handlers(self, line: int) -> list[ast.AST]:
        """Return the `try` statements around the line that would catch a KeyboardInterrupt."""
        return [node for node in self._catching if node.lineno <= line <= (node.body[-1].end_lineno or 0)]

    @functools.cached_property
    def _catching(self) -> list[ast.Try]:
        def catches(handler: ast.ExceptHandler) -> bool:
            names = {
                node.id for node in ast.walk(handler.type or ast.Name("BaseException")) if isinstance(node, ast.Name)
            }
            return not names.isdisjoint(("BaseException", "KeyboardInterrupt"))

        return [node for node in ast.walk(self.tree) if isinstance(node, ast.Try) and any(map(catches, node.handlers))]

    def _scope_of(self, code: CodeType) -> tuple[str, ast.AST] | None:
        for name, node in self._scopes:
            lines = [each.lineno for each in (node, *getattr(node, "decorator_list", ())) if hasattr(each, "lineno")]
            if name.rpartition(".")[2] == code.co_name and (not lines or min(lines) == code.co_firstlineno):
                return name, node
        return None

    def _around(self, code: CodeType, line: int) -> tuple[str, list[tuple[Loop, LoopSite]]]:
        """Return the name of the code's scope, and its loops around the line, outermost first."""
        name, node = self._scope_of(code) or ("", None)
        found: list[tuple[Loop, LoopSite]] = []
        beside = _loops_in(getattr(node, "body", []))
        while loop := next((each for each in beside if contains(each, line)), None):
            same = [each for each in beside if _header(each) == _header(loop)]
            site = LoopSite(header=_header(loop), target=_target(loop), index=same.index(loop), count=len(same))
            found.append((loop, site))
            beside = _loops_in(loop.body)
        return name, found

    def _call_at(self, code: CodeType, line: int, callee: str) -> int | None:
        """Return which of the scope's calls of `callee` is at the line, or None unless there are several."""
        _, node = self._scope_of(code) or ("", None)
        calls = [each for each in own_nodes(getattr(node, "body", [])) if isinstance(each, ast.Call)]
        calls = [each for each in calls if callee in (getattr(each.func, "id", None), getattr(each.func, "attr", None))]
        at_line = (index for index, each in enumerate(calls) if each.lineno <= line <= (each.end_lineno or 0))
        return next(at_line, None) if len(calls) > 1 else None


class Sources:
    """Parses each file once."""

    def __init__(self) -> None:
        self._parsed: dict[str, Source] = {}

    def of(self, file: str) -> Source:
        """Raises RecordError."""
        if (path := os.path.realpath(file)) not in self._parsed:
            try:
                self._parsed[path] = Source(file)
            except (OSError, SyntaxError, ValueError, RecursionError) as error:
                raise RecordError(f"{display_path(file)} cannot be read: {reason(error)}") from error
        return self._parsed[path]

    def match(self, sites: Sequence[FrameSite]) -> list[Loop]:
        """Return each saved loop as it is in the files now, outermost first. Raises RecordError."""
        return [loop for site in sites if site.loops for loop in self.of(site.file).match(site)]


def contains(loop: Loop, line: int) -> bool:
    return loop.lineno <= line <= (loop.body[-1].end_lineno or 0)


def is_header(loop: Loop, line: int) -> bool:
    return loop.lineno <= line <= ((loop.iter if isinstance(loop, ast.For) else loop.test).end_lineno or 0)


def own_nodes(nodes: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """Yield the nodes and those inside them in the order of the text, without entering a function or a class."""
    for node in nodes:
        yield node
        if not isinstance(node, _SCOPES):
            yield from own_nodes(list(ast.iter_child_nodes(node)))


def _scopes_in(scope: ast.AST, prefix: str) -> Iterator[tuple[str, ast.AST]]:
    for node in _statements(getattr(scope, "body", []), enter_loops=True):
        if isinstance(node, _SCOPES):
            yield prefix + node.name, node
            yield from _scopes_in(node, f"{prefix}{node.name}.")


def _loops_in(body: Sequence[ast.AST]) -> list[Loop]:
    return [node for node in _statements(body, enter_loops=False) if isinstance(node, Loop)]


def _statements(body: Sequence[ast.AST], *, enter_loops: bool) -> Iterator[ast.AST]:
    for node in (node for node in body if not isinstance(node, ast.expr)):
        yield node
        if isinstance(node, Loop) and not enter_loops:
            yield from _statements(node.orelse, enter_loops=False)
        elif not isinstance(node, _SCOPES):
            yield from _statements(list(ast.iter_child_nodes(node)), enter_loops=enter_loops)


def _header(loop: Loop) -> str:
    if isinstance(loop, ast.While):
        return f"while {ast.unparse(loop.test)}"
    return f"for {_target(loop)} in {ast.unparse(loop.iter)}"


def _target(loop: Loop) -> str | None:
    return (
        ", ".join(map(ast.unparse, getattr(loop.target, "elts", [loop.target]))) if isinstance(loop, ast.For) else None
    )
