"""The file that `relight run` gives to python."""

import os
import sys

if __name__ == "__main__":
    if not (getattr(sys.flags, "safe_path", False) or sys.flags.isolated):
        del sys.path[0]  # This file's folder; the script's takes its place.

    loaded_by_python = set(sys.modules)
    sys.path.insert(0, os.path.join(os.path.dirname(__file__), "site"))  # `python -I` has not looked there.
    __import__("_relight_finder").install()
    del sys.path[0]
    from relight.util.import_hooks import collector_paused

    with collector_paused():
        from relight.runtime.script import main

    main(loaded_by_python)
