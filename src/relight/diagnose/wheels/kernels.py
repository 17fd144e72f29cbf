"""The rules by which compiled code runs on a GPU."""

import re
from collections.abc import Iterable
from enum import IntEnum

from relight.diagnose.wheels.tables import Numbers, digits_as_version

ARCHITECTURE = re.compile(r"(sm|compute)_(\d{2,3})([af]?)")

# Jetson GPUs that desktop code does not cover: never, or only from CUDA 13.2.
_NEVER_COVERED = ((5, 3), (6, 2), (10, 1))
_COVERED_FROM: dict[Numbers, Numbers] = {(7, 2): (13, 2), (8, 7): (13, 2)}


class Support(IntEnum):
    """What a build of torch has for a GPU, from nothing to machine code."""

    NONE = 0
    PTX = 1  # only source that the driver would have to compile
    NATIVE = 2


def support(architectures: Iterable[str], capability: Numbers, cuda: Numbers = ()) -> Support:
    """Return the best that any of `architectures` ("sm_86", "compute_90"), built with `cuda`, offers a GPU."""
    return max((_support(name, capability, cuda) for name in architectures), default=Support.NONE)


def architectures_in(text: str) -> tuple[str, ...]:
    """Return each architecture that `text` names, once: machine code first, then PTX, oldest first."""
    found = sorted(set(ARCHITECTURE.findall(text)), key=lambda parts: (parts[0] != "sm", int(parts[1]), parts[2]))
    return tuple(f"{kind}_{digits}{suffix}" for kind, digits, suffix in found)


def capability_of(architecture: str) -> Numbers:
    return digits_as_version(architecture.partition("_")[2].rstrip("af"))


def _support(architecture: str, capability: Numbers, cuda: Numbers) -> Support:
    target = capability_of(architecture)
    is_ptx = architecture.startswith("compute")
    if architecture.endswith("a"):
        runs = capability == target
    elif is_ptx and not architecture.endswith("f"):
        runs = capability >= target
    elif _needs_own_code(capability, cuda) or _needs_own_code(target, cuda):
        runs = capability == target
    else:
        runs = capability[0] == target[0] and capability >= target
    if not runs:
        return Support.NONE
    return Support.PTX if is_ptx else Support.NATIVE


def _needs_own_code(capability: Numbers, cuda: Numbers) -> bool:
    return capability in _NEVER_COVERED or cuda < _COVERED_FROM.get(capability, ())
