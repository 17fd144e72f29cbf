"""Finding, in the frames that an error has left, the code of the step, so that it can be run with another batch."""

import ast
import functools
import inspect
import linecache
import traceback
import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor

from relight.loop.data.batches import Batch
from relight.torch_utils import compat
from relight.torch_utils.callsite import is_closure, is_script
from relight.torch_utils.module_compat import MODULE_CALL
from relight.torch_utils.tree import Path, flatten, leaves_of, map_leaves

SAME_BATCH = object()  # in the place of a batch: the variables are left as the failed step has left them

_Loop = ast.For | ast.While
_Arguments = tuple[list[Any], dict[str, Any]]
_BATCH_VARIABLE = "_relight_batch"
_NOT_CALLABLE_AGAIN = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class StepCode(NamedTuple):
    """Code that led to the error, and the variables that it starts from."""

    run: Callable[[object], None]  # takes a batch
    variables: dict[str, Any]


def step_codes(error: BaseException, batch: Batch | None) -> list[StepCode]:
    """Return what there is of these: the training loop's body, a call with the batch, and the optimizer's closure."""
    entries = list(traceback.walk_tb(error.__traceback__))
    frames = [frame for frame, _ in entries]
    codes = [_loop_body(entries, batch), batch and _call_with_batch(frames, batch)]
    codes += [_call_in(frame, {}) for frame in frames if is_closure(frame)][:1]
    return [code for code in codes if code]


def _loop_body(entries: list[tuple[types.FrameType, int]], batch: Batch | None) -> StepCode | None:
    """Return the body, up to the statement that failed, of the innermost loop that fetches the batch or else of any."""
    fetching = batch.loader.loop.rpartition("  # ")[0] if batch and batch.loader.loop else None
    loops = []
    for frame, line in entries:
        if frame.f_code.co_name == MODULE_CALL:
            break
        loops += [(frame, line, loop) for loop in _loops_around(frame, line)]
    for frame, line, loop in reversed(loops):
        lines = [text.strip() for text in linecache.getlines(frame.f_code.co_filename)]
        if fetching in lines[loop.lineno - 1 : line]:
            return _compiled(frame, line, loop, binds=fetching in lines[loop.lineno - 1 : loop.body[0].lineno - 1])
    return _compiled(*loops[-1], binds=False) if loops else None


def _loops_around(frame: types.FrameType, line: int) -> list[_Loop]:
    """Return the script's loops that the frame is in, outermost first. A file that has been edited since has none."""
    code = frame.f_code
    with suppress(SyntaxError):
        tree = ast.parse("".join(linecache.getlines(code.co_filename)) if is_script(frame) else "")
        if _contains_code(compile(tree, code.co_filename, "exec", dont_inherit=True), code):
            loops = [node for node in ast.walk(tree) if isinstance(node, _Loop) and node.lineno >= code.co_firstlineno]
            return [loop for loop in loops if loop.body[0].lineno <= line <= (loop.body[-1].end_lineno or 0)]
    return []


def _contains_code(fresh: types.CodeType, running: types.CodeType) -> bool:
    """Return whether code just compiled has a part with the running code's lines, and no name that this lacks."""

    def lines(code: types.CodeType) -> set[int | None]:
        return {line for _, _, line in code.co_lines()}

    if fresh.co_name == running.co_name and lines(fresh) == lines(running):
        return set(fresh.co_names) <= set(running.co_names)  # A resume adds its own to the loops' headers.
    return any(_contains_code(part, running) for part in fresh.co_consts if isinstance(part, types.CodeType))


def _compiled(frame: types.FrameType, line: int, loop: _Loop, *, binds: bool) -> StepCode | None:
    is_global = frame.f_locals is frame.f_globals
    scope = frame.f_globals if is_global else {**frame.f_globals, **frame.f_locals}
    target = loop.target if binds and isinstance(loop, ast.For) else None
    if isinstance(target, ast.Tuple) and len(target.elts) == 2 and type(scope.get(ast.unparse(target.elts[0]))) is int:
        target = target.elts[1]  # after `enumerate`
    once = ast.parse("for _relight_turn in [0]: pass").body[0]
    assert isinstance(once, ast.For)
    once.body = [statement for statement in loop.body if statement.lineno <= line]
    try:
        body = compile(ast.Module([once], []), frame.f_code.co_filename, "exec")
    except SyntaxError:  # It has a `return` or a `yield`.
        return None

    def run(batch: object) -> None:
        if target and batch is not SAME_BATCH:
            scope[_BATCH_VARIABLE] = batch
            exec(f"{ast.unparse(target)} = {_BATCH_VARIABLE}", scope)
        exec(body, scope)

    return StepCode(run, scope)


def _call_with_batch(frames: list[types.FrameType], batch: Batch) -> StepCode | None:
    """Return the outermost call of a module or of a script's function whose arguments hold tensors of the batch."""
    paths = {_identity(leaf): path for path, leaf in batch.leaves.items()}
    callers = (frame for frame in frames if is_script(frame) or frame.f_code.co_name == MODULE_CALL)
    return next(filter(None, (_call_in(frame, paths) for frame in callers)), None) if paths else None


def _call_in(frame: types.FrameType, paths: dict[object, Path]) -> StepCode | None:
    """Return the frame's call, if it can be made again and its arguments hold one of any tensors in `paths`."""
    if frame.f_code.co_flags & (inspect.CO_OPTIMIZED | _NOT_CALLABLE_AGAIN) == inspect.CO_OPTIMIZED:
        with suppress(KeyError):  # It has deleted an argument.
            arguments = _arguments_of(frame)
            if not paths or any(isinstance(leaf, Tensor) and _identity(leaf) in paths for leaf in flatten(arguments)):
                return StepCode(functools.partial(_call_again, frame, arguments, paths), dict(frame.f_locals))
    return None


def _call_again(frame: types.FrameType, arguments: _Arguments, paths: dict[object, Path], batch: object) -> None:
    code, leaves = frame.f_code, leaves_of(batch)

    def swapped(leaf: object) -> object:
        return leaves[paths[_identity(leaf)]] if isinstance(leaf, Tensor) and _identity(leaf) in paths else leaf

    args, kwargs = arguments if batch is SAME_BATCH else map_leaves(swapped, arguments)
    cells = tuple(types.CellType(frame.f_locals.get(name)) for name in code.co_freevars)
    types.FunctionType(code, frame.f_globals, closure=cells)(*args, **kwargs)


def _arguments_of(frame: types.FrameType) -> _Arguments:
    names, rest, keywords, values = inspect.getargvalues(frame)
    count = frame.f_code.co_argcount
    args = [*(values[name] for name in names[:count]), *(values[rest] if rest else ())]
    return args, {**{name: values[name] for name in names[count:]}, **(values[keywords] if keywords else {})}


def _identity(tensor: Tensor) -> object:
    return compat.address_of(tensor), tuple(tensor.shape)
