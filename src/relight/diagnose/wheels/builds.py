"""The official GPU builds of torch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

from relight.diagnose.wheels.kernels import capability_of
from relight.diagnose.wheels.tables import Numbers, cuda_of_tag, dotted, numbers, rows

# Which table of builds applies. All but Windows are Linux with glibc, and all but aarch64 are x86-64.
Platform = Literal["linux", "windows", "aarch64", "rocm"]


@dataclass(frozen=True, kw_only=True)
class Build:
    """One official wheel, and what it runs on."""

    release: Numbers
    variant: str  # "cu126" or "rocm6.4"
    is_pypi_default: bool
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
def builds(platform: Platform) -> tuple[Build, ...]:
    """Return a platform's builds, oldest first."""
    if platform != "linux":
        derived = (build for row in rows(f"{platform}-builds") for build in _builds_in_range(row, platform))
        return tuple(sorted(derived, key=lambda build: (build.release, build.variant)))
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


def find_build(release: Numbers, variant: str, platform: Platform) -> Build | None:
    return next((build for build in builds(platform) if (build.release, build.variant) == (release, variant)), None)


def pypi_build(release: Numbers, platform: Platform) -> Build | None:
    """Return the build that a plain `pip install` takes. None if that is a CPU build, or is not known."""
    return next((build for build in builds(platform) if build.release == release and build.is_pypi_default), None)


def nearest_build(release: Numbers, variant: str, platform: Platform) -> Build | None:
    """Return the listed build that is most like an unlisted one. None for a release outside the tables' range."""
    if not builds("linux")[0].release[:2] <= release[:2] <= builds("linux")[-1].release[:2]:
        return None
    cuda = cuda_of_tag(variant)
    return min(
        (build for build in builds(platform) if (build.cuda[:1] == cuda[:1] if cuda else build.variant == variant)),
        key=lambda build: (_distance(build.cuda, cuda), _distance(build.release, release)),
        default=None,
    )


def newest_generation() -> int:
    """Return the highest major compute capability that any build has code for."""
    return max(capability_of(name)[0] for build in builds("linux") for name in build.architectures)


def tables_date() -> str:
    return max(row["date"] for row in rows("linux-builds"))


def _builds_in_range(row: dict[str, str], platform: Platform) -> Iterator[Build]:
    """Yield the builds of a row that spans releases. Each takes its Pythons and glibc from its Linux counterpart."""
    for linux in builds("linux"):
        for variant in row["variants"].split():
            is_counterpart = linux.is_pypi_default if platform == "rocm" else linux.variant == variant
            if is_counterpart and numbers(row["first"]) <= linux.release <= numbers(row["last"]):
                yield replace(
                    linux,
                    variant=variant,
                    is_pypi_default=row.get("is_pypi_default") == "true",
                    architectures=_architectures(row),
                    glibc_min=() if platform == "windows" else linux.glibc_min,
                )


def _architectures(row: dict[str, str]) -> tuple[str, ...]:
    return tuple(name for column in ("sass", "ptx", "targets") for name in row.get(column, "").split())


def _distance(one: Numbers, other: Numbers) -> Numbers:
    return tuple(abs(a - b) for a, b in zip(one, other, strict=False))
