"""Installing a patch once torch has been imported."""

from contextlib import ExitStack
from typing import Any

from relight.torch_utils import compat
from relight.torch_utils.warn_once import WarnOnce
from relight.util.patches import Function, Patch


def wrap(undo: ExitStack, patch: Patch, around: Function) -> None:
    """Install a row of the table of patches, with a wrapper that TorchScript knows and `torch.compile` skips."""

    def prepare(wrapper: Function, original: Function) -> None:
        compat.dynamo_skip(wrapper)
        undo.callback(compat.script_like(wrapper, original))

    patch.install(undo, around, prepare)


def contained(around: Function, part: str) -> Function:
    """Return a handler whose own errors never reach the script. Whatever they are, the original is called once."""
    warn_once = WarnOnce(part)

    def handler(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        results: list[Any] = []
        raised: list[int] = []  # Holding the error itself would make a cycle, and keep its frames' tensors alive.

        def call_original(*args: Any, **kwargs: Any) -> Any:
            try:
                results.append(original(*args, **kwargs))
            except Exception as error:
                raised.append(id(error))
                raise
            return results[0]

        try:
            return around(call_original, *args, **kwargs)
        except Exception as error:
            if id(error) in raised or not warn_once.swallows(error):
                raise
            if raised and error.__context__:
                raise error.__context__ from None
        return results[0] if results else original(*args, **kwargs)

    return handler
