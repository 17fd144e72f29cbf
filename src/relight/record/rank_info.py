"""Which rank of a distributed run a process is."""

import hashlib
import os
from dataclasses import dataclass

from relight.record.launchers import TORCHRUN, Launcher, number_in


@dataclass(frozen=True, kw_only=True)
class RankInfo:
    """Identifies one rank, and the launch and attempt that it belongs to."""

    rank: int
    size: int
    launch: str  # the same for all ranks that were started together
    attempt: int = 0  # how often they have been restarted

    @property
    def attempt_name(self) -> str:
        return f"{self.launch}-{self.attempt}"

    @classmethod
    def given_by(cls, launcher: Launcher | None) -> "RankInfo | None":
        """Return the rank that the launcher's variables describe, or None for a single process."""
        found = launcher.rank_and_size() if launcher else None
        return cls.of_rank(*found, launcher) if found and launcher else None

    @classmethod
    def of_rank(cls, rank: int, size: int, launcher: Launcher = TORCHRUN) -> "RankInfo":
        """Return the given rank, with a launch name that every rank derives alike from its environment."""
        facts = [os.environ.get(name, "") for name in launcher.launch]
        if number_in("LOCAL_WORLD_SIZE") == size and (error_file := os.environ.get("TORCHELASTIC_ERROR_FILE")):
            facts.append(error_file.partition("attempt_")[0])  # torchrun's own temporary folder
        elif facts[0] in ("", "none"):
            facts += [os.environ.get("MASTER_ADDR", ""), os.environ.get("MASTER_PORT", "")]
        launch = launch_named(repr([*facts, size]))
        return cls(rank=rank, size=size, launch=launch, attempt=number_in("TORCHELASTIC_RESTART_COUNT") or 0)


def launch_named(text: str) -> str:
    """Return a launch name that is safe in a file name, whatever the text."""
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:12]
