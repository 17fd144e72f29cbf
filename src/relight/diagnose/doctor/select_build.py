"""Choosing the newest official build that fits a set-up, and saying what stands in the way of a newer one."""

from dataclasses import dataclass, replace
from itertools import combinations

from relight.diagnose.doctor.command import BuildChoice, recommend
from relight.diagnose.doctor.facts import Environment
from relight.diagnose.doctor.hosts import JETSON_TORCH
from relight.diagnose.doctor.rocm import choose_rocm_build
from relight.diagnose.wheels.builds import Build, Platform, builds, newest_generation, tables_date
from relight.diagnose.wheels.drivers import last_branch, oldest_driver, toolkit_driver
from relight.diagnose.wheels.kernels import Support, capability_of, support
from relight.diagnose.wheels.tables import Numbers, dotted, numbers
from relight.util.format import listed

_SELECTOR = "https://pytorch.org/get-started/locally/"


@dataclass(frozen=True)
class _Constraints:
    """What a build has to fit. An empty field rules nothing out."""

    platform: Platform
    system: str | None  # of the driver
    capabilities: tuple[Numbers, ...]
    driver: Numbers
    python: Numbers
    glibc: Numbers
    avoids_newest_cuda: bool = False  # for a driver that is not known

    def unmet(self, build: Build) -> dict[str, str]:
        """Return what would have to change for `build` to fit, by field."""
        driver = oldest_driver(build.cuda, self.system) or ""
        changes = {}
        if self.python and not build.python_min <= self.python <= build.python_max:
            changes["python"] = f"Python {dotted(build.python_min)} to {dotted(build.python_max)}"
        is_too_new = self.avoids_newest_cuda and build.cuda[0] == builds(self.platform)[-1].cuda[0]
        if is_too_new or (self.driver and self.driver < numbers(driver)):
            changes["driver"] = f"driver {driver} or newer"
        if self.glibc and self.glibc < build.glibc_min:
            changes["glibc"] = f"glibc {dotted(build.glibc_min)} (a newer system, or a container)"
        return changes

    def best(self, changing: tuple[str, ...] = ()) -> Build | None:
        """Return the newest build that fits, if the fields named in `changing` may change."""
        running = filter(self._runs, builds(self.platform))
        fitting = (build for build in running if self.unmet(build).keys() <= set(changing))
        return max(fitting, key=lambda build: self._rank(build, changing), default=None)

    def _runs(self, build: Build) -> bool:
        last = last_branch(self.capabilities)
        has_driver = last is None or numbers(oldest_driver(build.cuda, self.system) or "")[0] <= last
        has_kernels = (support(build.architectures, gpu, build.cuda) is Support.NATIVE for gpu in self.capabilities)
        return build.may_recommend and has_driver and all(has_kernels)

    def _rank(self, build: Build, changing: tuple[str, ...]) -> tuple[object, ...]:
        # Of one release's variants, the oldest CUDA major asks least of a driver that is unknown or has to change.
        # Hardly any driver in use is too old for CUDA 10, so below 11 the wheel on PyPI wins.
        older_cuda = -max(build.cuda[0], 11) if "driver" in changing or not self.driver else 0
        return build.release, older_cuda, build.is_pypi_default, build.cuda


def choose_build(environment: Environment) -> BuildChoice:
    torch, platform, system = environment.torch, environment.platform, environment.driver_system
    is_rocm = torch is not None and torch.backend == "rocm"
    if environment.has_only_amd_gpus or (is_rocm and (environment.amd_gpus or not environment.driver)):
        return choose_rocm_build(environment)
    if platform is None:
        where = "Windows on x86-64, and Linux with glibc on x86-64 and aarch64"
        return BuildChoice(advice=(f"relight's tables list builds only for {where}: see {_SELECTOR}",))
    driver = numbers(environment.driver or toolkit_driver(environment.driver_cuda, system) or "")
    needs = _Constraints(platform, system, environment.capabilities, driver, environment.python, environment.glibc)
    if not driver and (cautious := replace(needs, avoids_newest_cuda=True)).best():
        needs = cautious
    build = needs.best()
    # A Jetson runs an official build only if its JetPack, which is rarely updated, is known to be new enough.
    if environment.host == "jetson" and not (build and driver and environment.capabilities):
        return BuildChoice(advice=(JETSON_TORCH,))
    if obstacle := _obstacle(environment):
        return BuildChoice(advice=(obstacle,))
    if build is None:
        return BuildChoice(advice=_when_none_fits(environment, needs))
    pinned = recommend(environment, build.release, build.variant, ["torchvision", *environment.companions])
    install = f"Install {build}, the newest official build that fits:\n  {pinned.command}"
    conditions = _conditions(environment, needs, build)
    newer = [_would_fit(needs, each) for each in _builds_after_changes(needs, build)] or [_nothing_newer(needs, build)]
    return BuildChoice(recommend=pinned, advice=("\n".join([install, *conditions]), "\n".join(newer)))


def _obstacle(environment: Environment) -> str | None:
    """Return why the tables cannot choose at all, if so."""
    if environment.torch and environment.torch.backend == "xpu":
        return f"relight's tables list no builds for Intel's GPUs: pick one at {_SELECTOR}"
    for gpu in environment.gpus:
        if not gpu.capabilities:
            return "To have a build chosen, add the output of: nvidia-smi --query-gpu=name,compute_cap --format=csv"
        if gpu.capabilities[0][0] > newest_generation():
            return f"The {gpu} is newer than relight's tables ({tables_date()}): try the newest build at {_SELECTOR}"
    if not (environment.gpus or environment.driver or environment.driver_cuda):
        return "To have a build chosen, add the output of nvidia-smi to the report."
    return None


def _conditions(environment: Environment, needs: _Constraints, build: Build) -> list[str]:
    """Return what the choice takes for granted, and what to mind when installing it."""
    targets = sorted(map(capability_of, build.architectures))
    unknown = {
        f"a GPU of compute capability {dotted(targets[0])} to {targets[-1][0]}.x": needs.capabilities,
        f"driver {oldest_driver(build.cuda, needs.system)} or newer": needs.driver,
        f"Python {dotted(build.python_min)} to {dotted(build.python_max)}": needs.python,
        f"glibc {dotted(build.glibc_min)} on Linux": needs.glibc or build.glibc_min <= (2, 17),
    }
    assumed = [condition for condition, known in unknown.items() if not known]
    lines = [f"It needs {listed(assumed)}, which the report does not show."] if assumed else []
    if environment.installer.way == "unknown" and environment.system != "windows":
        lines.append("If pip may not write to the environment, add --user.")
    if environment.installer.way == "new-venv":
        lines.append("pip may not change this environment, so the command makes a new one.")
    if environment.torch and environment.torch.from_conda:
        lines.append("Remove conda's torch first: conda remove --force pytorch")
    return lines


def _builds_after_changes(needs: _Constraints, fitting: Build | None) -> list[Build]:
    """Return the newer builds that a change would allow, if it gains more than a smaller change does."""
    reached: dict[tuple[str, ...], Numbers] = {(): fitting.release if fitting else ()}
    found = []
    for count in (1, 2, 3):
        for changing in combinations(("python", "driver", "glibc"), count):
            with_fewer = max(release for fields, release in reached.items() if set(fields) < set(changing))
            build = needs.best(changing)
            if build and build.release > with_fewer:
                reached[changing] = build.release
                found.append(build)
    return found


def _would_fit(needs: _Constraints, build: Build) -> str:
    return f"With {listed(list(needs.unmet(build).values()))}, {build} would fit."


def _nothing_newer(needs: _Constraints, build: Build) -> str:
    if build.release < max(other.release for other in builds(needs.platform) if other.may_recommend):
        return "No newer official build has the kernels, so a newer Python or driver would not open one up."
    return f"relight's tables ({tables_date()}) vouch for no newer build."


def _when_none_fits(environment: Environment, needs: _Constraints) -> tuple[str, ...]:
    if within_reach := _builds_after_changes(needs, None):
        changes = [_would_fit(needs, build) for build in within_reach]
        if any("python" in needs.unmet(build) for build in within_reach):
            changes.append("conda installs another Python without root: conda create -n NAME python=VERSION")
        return ("\n".join(["No official build fits this GPU, driver, Python and system together.", *changes]),)
    apart = {gpu: replace(needs, capabilities=(gpu,)).best() for gpu in needs.capabilities}
    options = [f"For compute capability {dotted(gpu)} alone, {build} fits." for gpu, build in apart.items() if build]
    if options and len(environment.gpus) == 1:
        return ("\n".join(["This name was sold with several chips; torch's own warning tells which.", *options]),)
    if len({gpu.capabilities for gpu in environment.gpus}) > 1:
        return ("\n".join(["No official build has kernels for all these GPUs: use each kind by itself.", *options]),)
    return (
        f"No official build has kernels for the {environment.gpus[0]}, whatever the driver or Python.\n"
        "What is left is the CPU, another GPU, or a torch built from source for this one.",
    )
