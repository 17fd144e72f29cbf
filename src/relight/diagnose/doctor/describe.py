"""Describes the interpreter that runs it, without importing torch.

Other interpreters run this file's source, so it keeps to Python 3.6 and the standard library.
"""

import importlib.util
import json
import os
import sys
import sysconfig

MARK = "relight-describe:"


def package_folder(name: str) -> "str | None":
    """Return the folder of an installed package, without importing it."""
    spec = importlib.util.find_spec(name)
    # A bare folder of that name, such as an uninstall leaves behind, has no origin.
    return os.path.dirname(spec.origin) if spec and spec.origin and os.path.isfile(spec.origin) else None


def describe() -> "dict[str, object]":
    paths = sysconfig.get_paths()
    try:
        libc = os.confstr("CS_GNU_LIBC_VERSION")
    except (AttributeError, ValueError, OSError):
        libc = None
    return {
        "python": list(sys.version_info[:2]),
        "platform": sys.platform,
        "machine": sysconfig.get_platform().rpartition("-")[2] if sys.maxsize > 2**32 else "32-bit",
        "libc": libc,
        "folders": {name: package_folder(name) for name in ("torch", "torchvision", "torchaudio", "pip")},
        "path": sys.path,
        "is_venv": sys.prefix != sys.base_prefix or hasattr(sys, "real_prefix"),
        "is_writable": os.access(paths["purelib"], os.W_OK),
        "is_managed": os.path.exists(os.path.join(paths["stdlib"], "EXTERNALLY-MANAGED")),
    }


if __name__ == "__main__":
    print("\n" + MARK + json.dumps(describe()))
