"""The official CUDA builds of torch for x86-64."""

from dataclasses import dataclass, replace
from functools import cache

from relight.diagnose.wheels.kernels import capability_of
from relight.diagnose.wheels.tables import Numbers, cuda_of_tag, dotted, numbers, rows


@dataclass(frozen=True, kw_only=True)
class Build:
    """One official wheel, and what it runs on."""

    release: Numbers
    variant: str  # "cu126"
    is_pypi_default: bool  # on Linux; PyPI's Windows wheels have no CUDA
    may_recommend: bool  # false where nobody has confirmed that the wheel exists as described
    architectures: tuple[str, ...]
    python_min: Numbers
    python_max: Numbers
    glibc_min: Numbers

    @property
    def cuda(self) -> Numbers:
        return cuda_of_tag(self.variant)

    def __str__(self) -> str:
        return f"torch {dotted(self.release)} ({self.variant})"


@cache
def builds(system: str | None) -> tuple[Build, ...]:
    """Return the builds for Windows, or else for Linux, oldest first."""
    if system == "windows":
        return tuple(
            replace(build, architectures=_architectures(row), glibc_min=())
            for build in builds("linux")
            for row in rows("windows-builds")
            if build.variant in row["variants"].split()
            and numbers(row["first"]) <= build.release <= numbers(row["last"])
        )
    return tuple(
        Build(
            release=numbers(row["version"]),
            variant=row["variant"],
            is_pypi_default=row["is_pypi_default"] == "true",
            may_recommend=row["recommend"] == "true",
            architectures=_architectures(row),
            python_min=numbers(row["python_min"]),
            python_max=numbers(row["python_max"]),
            glibc_min=numbers(row["glibc_min"]),
        )
        for row in rows("linux-builds")
    )


def find_build(release: Numbers, cuda: Numbers, system: str | None) -> Build | None:
    return next((build for build in builds(system) if (build.release, build.cuda) == (release, cuda)), None)


def pypi_build(release: Numbers) -> Build | None:
    return next((build for build in builds("linux") if build.release == release and build.is_pypi_default), None)


def nearest_build(release: Numbers, cuda: Numbers, system: str | None) -> Build | None:
    """Return the listed build that is most like an unlisted one. None for a release outside the table's range."""
    if not builds("linux")[0].release[:2] <= release[:2] <= builds("linux")[-1].release[:2]:
        return None
    return min(
        (build for build in builds(system) if build.cuda[:1] == cuda[:1]),
        key=lambda build: (_distance(build.cuda, cuda), _distance(build.release, release)),
        default=None,
    )


def newest_generation() -> int:
    """Return the highest major compute capability that any build has code for."""
    return max(capability_of(name)[0] for build in builds("linux") for name in build.architectures)


def tables_date() -> str:
    return max(row["date"] for row in rows("linux-builds"))


def _architectures(row: dict[str, str]) -> tuple[str, ...]:
    return (*row["sass"].split(), *row["ptx"].split())


def _distance(one: Numbers, other: Numbers) -> Numbers:
    return tuple(abs(a - b) for a, b in zip(one, other, strict=False))
