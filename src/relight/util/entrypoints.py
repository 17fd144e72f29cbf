"""The programs that relight starts as processes of their own.

Lower layers start higher ones, so these are names and not imports. They are started by path, never with `-m`: a file in
the working directory could otherwise stand in for one of relight's.
"""

import enum
import sys
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
TRAINER = PACKAGE / "runtime" / "entry.py"


class EntryPoint(enum.Enum):
    """A module whose `main()` is a program."""

    CHECKPOINT_WRITER = "relight.supervisor.writer"
    TORCHRUN = "relight.runtime.torchrun_main"
    RANK_AGENT = "relight.supervisor.rank_agent"

    def command(self) -> list[str]:
        """Return the command that starts the program. Its arguments may be appended."""
        source = f"import sys; sys.path[0] = sys.argv.pop(1); from {self.value} import main; main()"
        return [sys.executable, "-c", source, str(PACKAGE.parent)]
