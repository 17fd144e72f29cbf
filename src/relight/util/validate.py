"""Converting what was read from JSON to the types that the code expects."""

import contextlib
import dataclasses
import functools
import math
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar, overload

Value = TypeVar("Value")
_MAX_INTEGER = 2**64
field_types: Callable[[type], dict[str, Any]] = functools.cache(typing.get_type_hints)


@overload
def from_json(hint: type[Value], value: Any) -> Value: ...
@overload
def from_json(hint: object, value: Any) -> Any: ...
def from_json(hint: Any, value: Any) -> Any:
    """Return `value` as the type `hint`, which may be or hold a dataclass. Raises TypeError if it does not fit.

    A later release may add fields and `Literal` values, so unknown fields are passed over and any text is accepted.
    """
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        for alternative in arguments:
            with contextlib.suppress(TypeError):
                return from_json(alternative, value)
    elif origin in (list, Sequence) and type(value) is list:
        return [from_json(arguments[0], item) for item in value]
    elif origin is dict and type(value) is dict:
        return {key: from_json(arguments[1], item) for key, item in value.items()}
    elif isinstance(hint, type) and dataclasses.is_dataclass(hint) and type(value) is dict:
        return hint(**{name: from_json(kind, value[name]) for name, kind in field_types(hint).items() if name in value})
    elif hint is Any or _is_scalar(value, str if origin is Literal else hint):
        return value
    raise TypeError(f"expected {hint}, and found {type(value).__name__}")


def _is_scalar(value: Any, hint: Any) -> bool:
    if type(value) is int and hint in (int, float):
        return abs(value) <= _MAX_INTEGER
    return type(value) is hint and (hint is not float or math.isfinite(value))
