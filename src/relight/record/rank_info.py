"""Which rank of a distributed run a process is."""

import hashlib
import os
from dataclasses import dataclass

# Together these tell one launch from another, and are the same on all of its nodes.
_LAUNCH_VARIABLES = ("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")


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
    def of_environment(cls) -> "RankInfo | None":
        """Return the rank that torchrun's environment variables describe, or None for a single process."""
        rank, size = _number("RANK"), _number("WORLD_SIZE")
        if rank is None or size is None or size < 2 or rank >= size or "MASTER_PORT" not in os.environ:
            return None
        return cls.of_rank(rank, size)

    @classmethod
    def of_rank(cls, rank: int, size: int) -> "RankInfo":
        """Return the given rank, with a launch name that every rank derives alike from its environment."""
        facts = [os.environ.get(name, "") for name in _LAUNCH_VARIABLES]
        if _number("LOCAL_WORLD_SIZE") == size and (error_file := os.environ.get("TORCHELASTIC_ERROR_FILE")):
            facts.append(error_file.partition("attempt_")[0])  # torchrun's own temporary folder
        elif facts[0] in ("", "none"):
            facts += [os.environ.get("MASTER_ADDR", ""), os.environ.get("MASTER_PORT", "")]
        launch = launch_named(repr([*facts, size]))
        return cls(rank=rank, size=size, launch=launch, attempt=_number("TORCHELASTIC_RESTART_COUNT") or 0)


def launch_named(text: str) -> str:
    """Return a launch name that is safe in a file name, whatever the text."""
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:12]


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None
