"""The file that `relight run` gives to python."""

import sys

if __name__ == "__main__":
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]  # This file's folder; the script's takes its place.

    loaded_by_python = set(sys.modules)
    from relight.runtime.script import main

    main(loaded_by_python)
