"""Reading from a loader's frames which sample it is at, in the process and at the moment in which it fails.

That runs none of the script's code, and so also holds for a failure that would not come a second time.
"""

import dis
import io
import numbers
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import PurePath
from types import FrameType
from typing import Any, cast

from torch.utils.data import Subset

from relight.loop.data.outlines import Outline, outline_of
from relight.torch_utils import loader_compat
from relight.torch_utils.patching import wrap
from relight.torch_utils.variables import namespace_of
from relight.util.patches import Function, Patch

_ATTRIBUTE = "_relight_failure"
_MAX_FILES = 3
_MAX_PATH_LENGTH = 4096


@dataclass(frozen=True, kw_only=True)
class LoadFailure:
    """Where the loading of a batch has failed: in the dataset, or in the collate function if there are `outlines`."""

    row: int | None = None  # the place in the batch of the sample that the dataset was asked for
    files: dict[str, int] = field(default_factory=dict)  # those that the failing code had at hand, with their sizes
    outlines: list[Outline] | None = None  # of the samples that the collate function got


def send_failures_along() -> None:
    """Have this worker add a `LoadFailure` to each error that it sends to the trainer."""

    def around_wrapping(original: Function, wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
        original(wrapper, *args, **kwargs)
        if error := sys.exc_info()[1]:
            setattr(wrapper, _ATTRIBUTE, failure_behind(error))

    wrap(ExitStack(), Patch.WORKER_ERROR, around_wrapping)


def failure_behind(error: BaseException) -> LoadFailure | None:
    """Return what the traceback of a loader's error shows, or what the worker has sent with it.

    Returns None for an error that comes from neither the dataset nor the collate function, such as a timeout.
    """
    with suppress(Exception):  # The samples and the variables are the user's objects.
        if sent := getattr(loader_compat.wrapper_behind(error), _ATTRIBUTE, None):
            return cast(LoadFailure, sent)
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        fetch, below = _outermost_fetch(frames)
        if fetch and fetch.loaded is not None:
            return LoadFailure(outlines=list(map(outline_of, fetch.loaded)))
        if fetch:
            return LoadFailure(row=_row_being_loaded(frames), files=_files_at_hand(below))
    return None


def sample_being_loaded(frames: Sequence[FrameType]) -> int | None:
    """Return the index of the sample that these frames, outermost first, are loading."""
    fetch, row = _outermost_fetch(frames)[0], _row_being_loaded(frames)
    key = None if fetch is None or row is None else fetch.keys[row]
    return int(key) if isinstance(key, numbers.Integral) else None


def _row_being_loaded(frames: Sequence[FrameType]) -> int | None:
    fetch, below = _outermost_fetch(frames)
    if fetch is None or fetch.keys is None or fetch.loaded is not None:
        return None
    for frame in below:
        if request := loader_compat.turn_of_loop_in(frame) or _item_asked_for(frame):
            for dataset, keys in _through_subsets(fetch.dataset, list(fetch.keys)):
                if dataset is request[0]:
                    return keys.index(request[1]) if request[1] in keys else None
    return None


def _outermost_fetch(frames: Sequence[FrameType]) -> tuple[loader_compat.Fetch | None, Sequence[FrameType]]:
    for depth, frame in enumerate(frames):
        if fetch := loader_compat.fetch_in(frame):
            return fetch, frames[depth + 1 :]
    return None, ()


def _item_asked_for(frame: FrameType) -> tuple[object, object] | None:
    """Return the object and the key of a `__getitem__` call, unless its code assigns to the key's variable."""
    code = frame.f_code
    if code.co_name != "__getitem__" or code.co_argcount < 2:
        return None
    owner, key = code.co_varnames[:2]
    stored = [each.argval for each in dis.get_instructions(code) if "STORE_" in each.opname]
    if any(key in (names if isinstance(names, tuple) else [names]) for names in stored):
        return None
    return frame.f_locals.get(owner), frame.f_locals.get(key)


def _through_subsets(dataset: object, keys: list[Any]) -> Iterator[tuple[object, list[Any]]]:
    yield dataset, keys
    if isinstance(dataset, Subset):
        yield from _through_subsets(dataset.dataset, [dataset.indices[key] for key in keys])


def _files_at_hand(frames: Sequence[FrameType]) -> dict[str, int]:
    """Return the files that the variables name, of the innermost frame that has any."""
    for frame in reversed(frames):
        paths = set(filter(None, map(_path_in, frame.f_locals.values())))
        files = [path for path in paths if len(path) < _MAX_PATH_LENGTH and os.path.isfile(path)]
        if files := sorted(path for path in files if not path.endswith((".py", ".pyc", ".so"))):
            return {path: os.path.getsize(path) for path in files[:_MAX_FILES]}
    return {}


def _path_in(value: object) -> str | None:
    """Return the path that a value is or reads from. PIL's images keep theirs as `filename`, or else as `fp`."""
    members = namespace_of(value)
    value = members.get("filename") or members.get("fp") or value
    if isinstance(value, io.BufferedReader):
        value = value.name
    return os.fspath(value) if isinstance(value, (str, PurePath)) else None
