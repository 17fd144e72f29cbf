"""Keeping a replay from changing the files that the real run has left."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from relight.torch_utils.patching import wrap
from relight.util.patches import Patch


def protect_files(undo: ExitStack, scratch: Path) -> None:
    """Keep Python's file functions from changing any file outside `scratch` that is older than this call.

    New files may be made, since libraries read back the caches that they write.
    """
    started = time.time()

    def is_older(path: Any) -> bool:
        try:
            exists = isinstance(path, (str, os.PathLike)) and (os.path.isfile(path) or os.path.isdir(path))
            return exists and not Path(path).absolute().is_relative_to(scratch) and os.stat(path).st_mtime < started
        except OSError:
            return False

    def opening(original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if set(mode) & set("wa+") and is_older(file) and os.path.isfile(file):
            stand_in = os.path.join(tempfile.mkdtemp(dir=scratch), "file")
            file = shutil.copyfile(file, stand_in) if "r" in mode else stand_in
        return original(file, mode, *args, **kwargs)

    def moving(original: Callable[..., Any], src: Any, dst: Any, **kwargs: Any) -> None:
        if os.path.lexists(src) and not is_older(src) and not is_older(dst):
            original(src, dst, **kwargs)

    def removing(original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("dir_fd") is not None or (os.path.lexists(path) and not is_older(path)):
            original(path, *args, **kwargs)

    def removing_tree(original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> None:
        if os.path.isdir(path) and not any(map(is_older, [path, *Path(path).rglob("*")])):
            original(path, *args, **kwargs)

    def saving(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        # torch and safetensors open a path in native code, out of reach of the above.
        if not isinstance(args[1] if args[1:] else kwargs.get("f", ""), (str, os.PathLike)):
            original(*args, **kwargs)

    wrap(undo, Patch.OPEN, opening)
    wrap(undo, Patch.RENAME, moving)
    wrap(undo, Patch.REMOVE, removing)
    wrap(undo, Patch.REMOVE_TREE, removing_tree)
    wrap(undo, Patch.SAVE, saving)
