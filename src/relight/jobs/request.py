"""What a job asks for."""

import math
import re
from dataclasses import dataclass, field

from relight.util.errors import CommandError

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_MIB = {"k": 2**-10, "m": 1, "g": 2**10, "t": 2**20}


@dataclass(frozen=True, kw_only=True)
class Resources:
    """A job's resources. GPUs, cores and memory are for each node. None leaves the choice to the site."""

    nodes: int = 1
    gpus: int = 0
    cores: int | None = None
    memory_mib: int | None = None  # 0: all of the node's
    time_s: int | None = None
    partition: str | None = None
    sbatch: list[str] = field(default_factory=list)

    @property
    def resumes_by_itself(self) -> bool:
        """Whether the user has said that the script may be started again, although it has no `Run`."""
        return self.has_option("--requeue")

    def has_option(self, name: str) -> bool:
        return any(word.partition("=")[0] == name for word in self.sbatch)


def parse_duration_s(text: str) -> int:
    """Parse one of Slurm's forms, in which a bare number is minutes, or `1d12h`."""
    if slurms := re.fullmatch(r"(?:([0-9]{1,4})-)?([0-9]{1,7}(?::[0-9]{1,4}){0,2})", text):
        numbers = slurms[2].split(":")
        units = "hms" if slurms[1] or len(numbers) == 3 else "ms"
        pairs = [(slurms[1] or "0", "d"), *zip(numbers, units, strict=False)]
    elif re.fullmatch(r"(?:[0-9]{1,7}(?:\.[0-9]+)?[dhms])+", text):
        pairs = re.findall(r"([0-9.]+)([dhms])", text)
    else:
        raise CommandError(f"{text!r} is not a time: write 90m, 12h, 1d12h, or one of Slurm's forms, such as 12:00:00")
    return math.ceil(sum(float(number) * _SECONDS[unit] for number, unit in pairs))


def duration_text(seconds: int) -> str:
    """Format a duration as Slurm does."""
    days, rest = divmod(seconds, _SECONDS["d"])
    return f"{f'{days}-' if days else ''}{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}"


def parse_memory_mib(text: str) -> int:
    found = re.fullmatch(r"(?i)([0-9]{1,12}(?:\.[0-9]+)?) ?(?:([kmgt])(?:i?b)?)?", text)
    # Slurm would take a bare 64 as 64 MiB, in which not even torch can be imported.
    if not found or (not found[2] and 0 < float(found[1]) < _MIB["g"]):
        raise CommandError(f"{text!r} is not an amount of memory: write it with a unit, such as 64G or 800M")
    return math.ceil(float(found[1]) * _MIB[(found[2] or "m").lower()])
