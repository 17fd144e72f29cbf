"""Where something happened, read from the Python stack: the modules, the user's line and the phase."""

import enum
import functools
import glob
import inspect
import os
import re
import sys
import sysconfig
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType, TracebackType

import torch
from torch import nn

from relight.incidents.incident import Phase
from relight.torch_utils.module_compat import MODULE_CALL
from relight.util.entrypoints import PACKAGE


class _Origin(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()
    HIDDEN = enum.auto()  # torch, relight, the standard library and generated code
    MODULE = enum.auto()
    FUNCTIONAL = enum.auto()
    LOADER = enum.auto()
    AUTOGRAD = enum.auto()
    OPTIMIZER = enum.auto()


_TORCH_FILES = {
    "nn/modules/module.py": _Origin.MODULE,
    "nn/functional.py": _Origin.FUNCTIONAL,
    "utils/data/dataloader.py": _Origin.LOADER,
    "autograd/graph.py": _Origin.AUTOGRAD,
    "optim/optimizer.py": _Origin.OPTIMIZER,
}
_STEP_WRAPPER = "wrapper"
_HIDDEN = _Origin.HIDDEN  # Most frames are, and an enum is slow to give a member.


@dataclass(slots=True)
class CallSite:
    """The modules that were being called, the script's innermost line, and the phase of the step."""

    modules: list[nn.Module] = field(default_factory=list)  # those being called, innermost first
    file: str | None = None
    line: int | None = None
    phase: Phase | None = None
    functional: str | None = None  # the torch.nn.functional function that was called

    def release_modules(self) -> None:
        """Let go of the modules, which would keep the model alive."""
        self.modules.clear()


def current_site() -> CallSite:
    return _site_of(_stack(), {})


def site_of_traceback(trace: TracebackType | None) -> CallSite:
    entries = list(traceback.walk_tb(trace))
    return _site_of([frame for frame, _ in reversed(entries)], dict(entries))


def place_in_worker(message: str) -> tuple[str, int] | None:
    """Return the script's innermost line in a loader's worker, whose traceback arrives only as an error's text."""
    frames = re.findall(r'(?m)^  File "(.+)", line (\d+), in ', message)
    return next(((file, int(line)) for file, line in reversed(frames) if is_script_file(file)), None)


def innermost_module_call(trace: TracebackType | None) -> FrameType | None:
    calls = [frame for frame, _ in traceback.walk_tb(trace) if frame.f_code.co_name == MODULE_CALL]
    return next((frame for frame in reversed(calls) if _origin(frame.f_code.co_filename) is _Origin.MODULE), None)


def outermost_module_call() -> FrameType | None:
    calls = [frame for frame in _stack() if frame.f_code.co_name == MODULE_CALL]
    return next((frame for frame in reversed(calls) if _origin(frame.f_code.co_filename) is _Origin.MODULE), None)


def running_frames() -> list[FrameType]:
    """Return the frames of the script and of its libraries, outermost first."""
    return [frame for frame in _stack() if is_users(frame)][::-1]


def optimizer_steps_under_way() -> int:
    """Count the `optimizer.step` calls on the stack, which may be nested. An exception would upset a counter."""
    count, frame = 0, inspect.currentframe()
    while frame:
        code, frame = frame.f_code, frame.f_back
        count += code.co_name == _STEP_WRAPPER and _origin(code.co_filename) is _Origin.OPTIMIZER
    return count


def is_users(frame: FrameType) -> bool:
    """Return whether the frame belongs to the script, or to a library that trains on its behalf."""
    return _origin(frame.f_code.co_filename) in (_Origin.USER, _Origin.LIBRARY)


def is_closure(frame: FrameType) -> bool:
    """Return whether the frame is, by its name, the closure that an optimizer is given."""
    return frame.f_code.co_name == "closure" and is_users(frame)


def cell_name(filename: str) -> str | None:
    """Return a name such as "In[5]" for the made-up file that holds a notebook's cell."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)
    label_of = getattr(getattr(get_ipython(), "compile", None), "format_code_name", lambda _: None)
    label = label_of(filename)
    return label[1] if label else None


def is_script(frame: FrameType) -> bool:
    return is_script_file(frame.f_code.co_filename)


def is_script_file(filename: str) -> bool:
    return _origin(filename) is _Origin.USER


def _stack() -> list[FrameType]:
    """Return the frames of the callers, innermost first. The caller's own is left out, or it would hold itself."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe(1)
    while frame := frame and frame.f_back:
        frames.append(frame)
    return frames


def _site_of(frames: list[FrameType], lines: dict[FrameType, int]) -> CallSite:
    """Read a call site from frames, innermost first. `lines` has those that they were at, if they have moved on."""
    site = CallSite()
    place = in_library = None
    for frame in frames:
        code = frame.f_code
        origin = _origin(code.co_filename)
        if origin is _HIDDEN:
            continue
        if origin is _Origin.USER:
            place = place or frame
        elif origin is _Origin.LIBRARY:
            in_library = in_library or frame
        elif origin is _Origin.MODULE:
            if code.co_name == MODULE_CALL:
                # Only this frame's locals are read: reading any other's would keep its deleted tensors alive.
                site.modules.append(frame.f_locals["self"])
                site.phase = site.phase or "forward"
        elif origin is _Origin.FUNCTIONAL:
            site.functional = site.functional or code.co_name
            site.phase = site.phase or "forward"
        elif origin is _Origin.LOADER:
            site.phase = "data"
        elif origin is _Origin.AUTOGRAD:
            site.phase = "backward"
        elif code.co_name == _STEP_WRAPPER:
            # Lightning, like a script with L-BFGS, has the optimizer call the forward pass.
            in_closure = not site.phase and any(map(is_closure, frames[: frames.index(frame)]))
            site.phase = site.phase or ("forward" if in_closure else "optimizer")
    if place := place or in_library:
        site.file, site.line = place.f_code.co_filename, lines.get(place) or place.f_lineno
    return site


@functools.cache
def _origin(filename: str) -> _Origin:
    if filename.startswith("<"):
        return _Origin.USER if filename.startswith(("<ipython", "<stdin", "<python-input")) else _Origin.HIDDEN
    path = Path(os.path.abspath(filename))
    torch_folder = Path(torch.__file__).parent
    if path.is_relative_to(torch_folder):
        return _TORCH_FILES.get(path.relative_to(torch_folder).as_posix(), _Origin.HIDDEN)
    compiled = os.environ.get("TORCHINDUCTOR_CACHE_DIR")  # Inductor sets it, if the user has not.
    if path.is_relative_to(PACKAGE) or (compiled and path.parent.parent == Path(os.path.abspath(compiled))):
        return _Origin.HIDDEN
    if "site-packages" in path.parts or "dist-packages" in path.parts or _is_installed(path):
        return _Origin.LIBRARY
    return _Origin.HIDDEN if path.is_relative_to(sysconfig.get_path("stdlib")) else _Origin.USER


def _is_installed(file: Path) -> bool:
    """Return whether the file's package has been installed in its folder, as by `pip install --target`."""
    packages = [folder for folder in file.parents if os.path.exists(folder / "__init__.py")]
    return bool(packages) and any(packages[-1].parent.glob(f"{glob.escape(packages[-1].name)}-*.dist-info"))
