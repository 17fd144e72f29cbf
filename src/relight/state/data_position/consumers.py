"""Telling what stands between a DataLoader and the loop that gets its batches."""

import gc
import inspect
import itertools
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from relight.loop.data.batches import BatchTracker
from relight.torch_utils.callsite import is_users
from relight.torch_utils.loader_compat import LoaderIterator

_PROGRESS_BARS = ("tqdm", "rich")
_PLAIN = (enumerate, zip, itertools.islice, tuple)
_MAX_DEPTH = 6


class Blank:
    """Takes the place of a finished batch that nothing will look at."""

    def __init__(self, iterator: LoaderIterator) -> None:
        self.iterator = iterator


def is_fetched_by_wrapper() -> bool:
    """Return whether a generator or an iterator class makes the present fetch. It may hold the batch back."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        code = frame.f_code
        if code is BatchTracker.record_next.__code__:  # A `Run` is asking.
            break
        if is_users(frame) and not str(frame.f_globals.get("__name__")).startswith(_PROGRESS_BARS):
            return bool(code.co_flags & inspect.CO_GENERATOR) or code.co_name == "__next__"
    return False


def takes_blanks(iterator: object, depth: int = 0) -> bool:
    """Return whether the iterator is free of those built-in ones that use or keep their items, as `map` does."""
    if inspect.isgenerator(iterator):  # A progress bar's has yet to ask what it was given for an iterator.
        given = inspect.getgeneratorlocals(iterator)
        parts = [given.get("sequence"), given.get("iterable"), getattr(given.get("self"), "iterable", None)]
    elif isinstance(iterator, _PLAIN):
        parts = gc.get_referents(iterator)
    else:
        is_built_in = isinstance(iterator, Iterator) and type(iterator).__module__ in ("builtins", "itertools")
        return not is_built_in or isinstance(iterator, (itertools.count, type(iter(range(0)))))
    return depth < _MAX_DEPTH and all(takes_blanks(part, depth + 1) for part in parts)


def with_batches(item: Any) -> Any:
    """Return the item with each loader's next batch in place of its blank."""
    if type(item) is tuple:
        return tuple(map(with_batches, item))
    return next(item.iterator) if type(item) is Blank else item
