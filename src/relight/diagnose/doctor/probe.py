"""Imports torch, loads its extensions and launches real kernels, in the interpreter that is being checked.

Other interpreters run this file's source, so it keeps to Python 3.6, torch 1.0 and the standard library. Each step
prints a line when it starts and one when it ends, so that a crash or a hang is put down to the right one.
"""

import ctypes
import importlib
import json
import os
import signal
import sys
from typing import Any, Callable  # noqa: UP035 - Python 3.6

MARK = "relight-probe:"
LAUNCH = "launch"

_LOAD_TIMEOUT_S = 60


def main(extensions: "list[str]", with_launch: bool) -> None:
    """Run the steps. Each of `extensions` is a module's name or a library's path."""
    if not _step("torch", importlib.import_module):
        return
    for extension in extensions:
        _load_apart(extension)
    if with_launch:
        _step(LAUNCH, _launch)


def _load_apart(extension: str) -> None:
    """Load an extension in a fork, where there is one: two variants of one library abort when they meet."""
    load = ctypes.CDLL if os.path.isabs(extension) else importlib.import_module
    if not hasattr(os, "fork"):
        _step(extension, load)
        return
    child = os.fork()
    if child == 0:
        signal.alarm(_LOAD_TIMEOUT_S)
        _step(extension, load)
        os._exit(0)
    os.waitpid(child, 0)


def _launch(_: str) -> None:
    """Run one op each of torch's own kernels, cuBLAS and cuDNN, on every visible GPU."""
    torch: Any = sys.modules["torch"]
    torch.cuda.init()
    for index in range(max(1, torch.cuda.device_count())):
        x = torch.ones(4, 4, device=f"cuda:{index}") + 1
        total = torch.nn.functional.conv2d(x.mm(x).view(1, 1, 4, 4), x.view(1, 1, 4, 4)).item()
        if abs(total - 512) > 1:
            raise RuntimeError(f"GPU {index} computed {total!r} instead of 512")


def _step(name: str, run: "Callable[[str], object]") -> bool:
    _say(name, None)
    try:
        run(name)
    except (Exception, SystemExit) as error:
        # torch wraps the loader's error, which alone names what is missing.
        root = error.__cause__ if isinstance(error.__cause__, (OSError, ImportError)) else error
        _say(name, type(root).__name__ + ": " + " ".join(str(root).strip().split("\n\n")[0].split()))
        return False
    _say(name, "")
    return True


def _say(name: str, error: "str | None") -> None:
    print("\n" + MARK + json.dumps([name, error]), flush=True)


if __name__ == "__main__":
    main(*json.loads(sys.stdin.read()))
