"""Telling what plain python is running."""

import os
import sys
from typing import Any

from relight.record.config import Program
from relight.util.entrypoints import PYTHON_VARIABLE


def own_program() -> Program:
    """Return the script or module that plain python is running."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    if not hasattr(sys.modules["__main__"], "__file__"):
        notebook = os.path.basename(os.environ.get("JPY_SESSION_NAME", ""))
        return Program(name=notebook if notebook.endswith(".ipynb") else "python")
    name = spec.name.removesuffix(".__main__") if spec and spec.name != "__main__" else None
    python = None if sys.executable == os.environ.get(PYTHON_VARIABLE, sys.executable) else sys.executable
    return Program(
        name=name or sys.argv[0], is_module=bool(name), arguments=sys.argv[1:], cwd=os.getcwd(), python=python
    )


def running_ipython() -> Any:
    """Return the IPython shell that this process is, or None."""
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
