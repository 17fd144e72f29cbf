"""Changing the headers of the loops that a resume has to enter, and of no others. Imports no torch.

This happens as a Python starts, before it is known whether it will train, and from which checkpoint.

It cannot wait for the import of torch: by then the script's code has been compiled. The script's own file is reached
through `sys.path_hooks`, as if it were a zip file.
"""

import ast
import builtins
import copy
import json
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType
from typing import Any, Protocol

from relight.record.loops import FrameSite, Loop, Sources
from relight.util.errors import RecordError
from relight.util.patches import Function, Patch
from relight.util.validate import from_json

_NAME = "_relight_loops"


class Guide(Protocol):
    """What the changed headers call."""

    def before(self, loop: Loop) -> None: ...
    def items(self, loop: Loop, iterable: Iterable[Any]) -> Iterable[Any]: ...
    def holds(self, loop: Loop) -> bool: ...


class RewrittenLoops:
    """Has the saved loops' files compiled with changed headers. Until there is a `guide`, they run as written."""

    def __init__(self, stacks: Sequence[Sequence[FrameSite]]) -> None:
        self.stacks = stacks
        self.guide: Guide | None = None
        self.on_header: Callable[[], None] = lambda: None  # may bring a guide
        self._sites = [site for sites in stacks for site in sites if site.loops]
        self._files = {os.path.realpath(site.file) for site in self._sites}
        self._sources = Sources()
        self._loops: list[Loop] = []  # A header passes its loop's index.

    def install(self) -> None:
        setattr(builtins, _NAME, self)
        Patch.GET_CODE.install(ExitStack(), self._around_get_code)
        sys.path_hooks.insert(0, self._importer_of)

    def let_go(self) -> None:
        """Have the loops run as written from now on, as in a forked child."""
        self.guide, self.on_header = None, lambda: None

    def match(self, sites: Sequence[FrameSite]) -> list[Loop]:
        """Return the saved loops as they are now, outermost first. Raises RecordError."""
        if not all(site in self._sites for site in sites if site.loops):
            raise RecordError("this process was started in a way that keeps relight out of its loops")
        return self._sources.match(sites)

    def code_of(self, file: str) -> CodeType | None:
        """Return the file's code with the changed headers, or None if it has none of the loops."""
        if (path := os.path.realpath(file)) not in self._files:
            return None
        loops: list[Loop] = []
        for site in (site for site in self._sites if os.path.realpath(site.file) == path):
            with suppress(RecordError):  # If it is needed, `match` raises that again.
                loops += self._sources.match([site])
        if not loops:
            return None
        tree, copies = copy.deepcopy((self._sources.of(file).tree, loops := list(dict.fromkeys(loops))))
        for loop, rewritten in zip(loops, copies, strict=True):
            _rewrite(rewritten, len(self._loops))
            self._loops.append(loop)
        return compile(tree, file, "exec", dont_inherit=True)

    def before(self, index: int) -> None:
        if guide := self._guide():
            guide.before(self._loops[index])

    def items(self, index: int, iterable: Iterable[Any]) -> Iterable[Any]:
        return self.guide.items(self._loops[index], iterable) if self.guide else iterable

    def holds(self, index: int) -> bool:
        return (guide := self._guide()) is not None and guide.holds(self._loops[index])

    def _guide(self) -> Guide | None:
        if self.guide is None:
            self.on_header()
        return self.guide

    def _around_get_code(self, original: Function, loader: SourceFileLoader, name: str) -> Any:
        return self.code_of(loader.path) or original(loader, name)

    def _importer_of(self, path: str) -> "_Script":
        if code := self.code_of(path):
            return _Script(path, code)
        raise ImportError


class _Script:
    """Runs a script as if it were a zip file. That is the one hook that Python and `runpy` have for a script's code."""

    def __init__(self, path: str, code: CodeType) -> None:
        self._path, self._code = path, code

    def find_spec(self, name: str, _target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, origin=self._path) if name == "__main__" else None  # type: ignore[arg-type]

    def get_code(self, _name: str) -> CodeType:
        return compile("__loader__.run(globals())", __file__, "exec")

    def run(self, names: dict[str, Any]) -> None:
        """Undo what tells a zip file from a script, and run it."""
        sys.path.remove(self._path)
        is_by_python = sys._getframe(3).f_code.co_name == "_run_module_as_main"
        if is_by_python and not (getattr(sys.flags, "safe_path", False) or sys.flags.isolated):
            sys.path.insert(0, os.path.dirname(os.path.realpath(self._path)))
        names.update(__spec__=None, __package__=None, __loader__=SourceFileLoader("__main__", self._path))
        exec(self._code, names)


def rewrite_loops_of(stacks: str) -> None:
    RewrittenLoops(from_json(list[list[FrameSite]], json.loads(stacks))).install()


def rewritten_loops() -> RewrittenLoops:
    """Return those of this process, which may be none."""
    return getattr(builtins, _NAME, None) or RewrittenLoops([])


def _rewrite(loop: Loop, index: int) -> None:
    """Make it `for x in items(index, before(index) or ITERABLE)`, or `while holds(index) or TEST`."""

    def call(method: str, *arguments: ast.expr) -> ast.expr:
        function = ast.Attribute(ast.Name(_NAME, ast.Load()), method, ast.Load())
        return ast.Call(function, [ast.Constant(index), *arguments], [])

    def in_place_of(old: ast.expr, new: ast.expr) -> ast.expr:
        return ast.fix_missing_locations(ast.copy_location(new, old))

    if isinstance(loop, ast.For):
        loop.iter = in_place_of(loop.iter, call("items", ast.BoolOp(ast.Or(), [call("before"), loop.iter])))
    else:
        loop.test = in_place_of(loop.test, ast.BoolOp(ast.Or(), [call("holds"), loop.test]))
