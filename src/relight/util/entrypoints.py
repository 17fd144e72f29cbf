"""The programs that relight starts as processes of their own.

Lower layers start higher ones, so these are names and not imports. They are started by path, never with `-m`: a file in
the working directory could otherwise stand in for one of relight's.
"""

import enum
import os
import shutil
import sys
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
TRAINER = PACKAGE / "runtime" / "entry.py"
SITE = PACKAGE / "runtime" / "site"
PYTHON_VARIABLE = "_RELIGHT_PYTHON"  # the interpreter of `relight run`, which has all of relight's libraries


class EntryPoint(enum.Enum):
    """A module whose `main()` is a program."""

    CHECKPOINT_WRITER = "relight.supervisor.writer"
    NOTIFIER = "relight.supervisor.notify.notifier"
    TORCHRUN = "relight.runtime.torchrun_main"
    RANK_AGENT = "relight.supervisor.rank_agent"

    def command(self, python: str | None = None) -> list[str]:
        """Return the command that starts the program, by default in relight's own Python. Arguments may be appended."""
        source = f"import sys; sys.path[0] = sys.argv.pop(1); from {self.value} import main; main()"
        own = shutil.which(os.environ.get(PYTHON_VARIABLE, "")) or sys.executable
        # Another Python must not have relight's neighbours on its path: runtime/site lends it what it needs.
        return [python or own, "-c", source, str(SITE if python else PACKAGE.parent)]
