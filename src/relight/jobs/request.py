"""What a job asks for."""

import math
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from relight.util.errors import CommandError

TIME_TO_SAVE_S = 180
_SHARE_OF_LIMIT = 4
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_MIB = {"k": 2**-10, "m": 1, "g": 2**10, "t": 2**20}
_DNS_NAME = r"[a-z0-9](?:[a-z0-9.-]*[a-z0-9])?"
_LABEL_PART = r"[A-Za-z0-9](?:[\w.-]{0,61}[A-Za-z0-9])?"


@dataclass(frozen=True, kw_only=True)
class PodOptions:
    """What a job on Kubernetes runs in. The field names are written to disk."""

    image: str
    claim: str
    path: str  # at which the pods and the submitter mount the claim
    namespace: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    template: str | None = None

    @property
    def mount_paths(self) -> list[str]:
        """The path, and where it leads if it is a link here: a working directory is known only by the latter."""
        return list(dict.fromkeys([self.path, os.path.realpath(self.path)]))

    def holds(self, path: str | Path) -> bool:
        return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(self.path))


@dataclass(frozen=True, kw_only=True)
class Resources:
    """A job's resources. GPUs, cores and memory are for each node. None leaves the choice to the site."""

    nodes: int = 1
    gpus: int = 0
    gpu_type: str | None = None
    cores: int | None = None
    memory_mib: int | None = None  # 0: all of the node's
    time_s: int | None = None
    partition: str | None = None
    sbatch: list[str] = field(default_factory=list)
    pods: PodOptions | None = None

    @property
    def resumes_by_itself(self) -> bool:
        """Whether the user has said that the script may be started again, although it has no `Run`."""
        return self.has_option("--requeue")

    def has_option(self, name: str) -> bool:
        return any(word.partition("=")[0] == name for word in self.sbatch)


def margin_s(limit_s: int | None) -> int:
    """Return how long before its time limit a job saves."""
    return min(TIME_TO_SAVE_S, limit_s // _SHARE_OF_LIMIT) if limit_s else TIME_TO_SAVE_S


def parse_gpus(text: str) -> tuple[int, str | None]:
    """Return the number and the type."""
    found = re.fullmatch(rf"(?:({_LABEL_PART}):)?([0-9]{{1,6}})", text, re.ASCII)
    if not found or (found[1] and not int(found[2])):
        raise CommandError(f"{text!r} is not a number of GPUs: write 2, or with a type a100:2")
    return int(found[2]), found[1]


def parse_volume(text: str) -> tuple[str, str]:
    """Return the claim and the path."""
    found = re.fullmatch(rf"({_DNS_NAME}):(/[^:]*)", text)
    if not found or not os.path.normpath(found[2]).strip("/"):
        raise CommandError(f"{text!r} is not a claim and the absolute path to mount it at, as in shared:/home/jovyan")
    return found[1], os.path.normpath(found[2])


def parse_label(text: str) -> tuple[str, str]:
    if not (found := re.fullmatch(rf"((?:{_DNS_NAME}/)?{_LABEL_PART})=((?:{_LABEL_PART})?)", text, re.ASCII)):
        raise CommandError(f"{text!r} is not a label that Kubernetes takes, such as kueue.x-k8s.io/queue-name=team")
    return found[1], found[2]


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
