"""Changing the headers of the loops that a resume has to enter, and of no others. Imports no torch."""

import ast
import builtins
import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any, Protocol

from relight.record.loops import Loop, Source
from relight.util.patches import Function, Patch

_NAME = "_relight_loops"


class Guide(Protocol):
    """What the changed headers call. `level` counts the saved loops from the outermost."""

    has_arrived: bool

    def before(self, level: int) -> None: ...
    def items(self, level: int, iterable: Iterable[Any]) -> Iterable[Any]: ...
    def holds(self, level: int) -> bool: ...


class RewrittenLoops:
    """Has those loops' files compiled with the changed headers. Until there is a `guide`, they run as written."""

    def __init__(self, loops: Sequence[tuple[Source, Loop]]) -> None:
        self.loops = [loop for _, loop in loops]
        self.guide: Guide | None = None
        self._sources = {os.path.realpath(source.file): source for source, _ in loops}
        for level, loop in enumerate(self.loops):
            _rewrite(loop, level)

    def install(self, undo: ExitStack) -> None:
        setattr(builtins, _NAME, self)
        Patch.GET_CODE.install(undo, self._around_get_code)

    def code_of(self, file: str) -> CodeType | None:
        source = self._sources.get(os.path.realpath(file))
        return compile(source.tree, file, "exec", dont_inherit=True) if source else None

    def before(self, level: int) -> None:
        if self.guide:
            self.guide.before(level)

    def items(self, level: int, iterable: Iterable[Any]) -> Iterable[Any]:
        return self.guide.items(level, iterable) if self.guide else iterable

    def holds(self, level: int) -> bool:
        return self.guide is not None and self.guide.holds(level)

    def _around_get_code(self, original: Function, loader: SourceFileLoader, name: str) -> Any:
        return self.code_of(loader.path) or original(loader, name)


def _rewrite(loop: Loop, level: int) -> None:
    """Make it `for x in items(level, before(level) or ITERABLE)`, or `while holds(level) or TEST`."""

    def call(method: str, *arguments: ast.expr) -> ast.expr:
        function = ast.Attribute(ast.Name(_NAME, ast.Load()), method, ast.Load())
        return ast.Call(function, [ast.Constant(level), *arguments], [])

    def in_place_of(old: ast.expr, new: ast.expr) -> ast.expr:
        return ast.fix_missing_locations(ast.copy_location(new, old))

    if isinstance(loop, ast.For):
        loop.iter = in_place_of(loop.iter, call("items", ast.BoolOp(ast.Or(), [call("before"), loop.iter])))
    else:
        loop.test = in_place_of(loop.test, ast.BoolOp(ast.Or(), [call("holds"), loop.test]))
