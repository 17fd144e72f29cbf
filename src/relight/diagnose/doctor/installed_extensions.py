"""Finding the installed packages whose compiled code is linked to torch, without loading any of it."""

import csv
import re
from collections.abc import Iterable
from importlib.metadata import Distribution, distributions
from pathlib import Path

from packaging.utils import canonicalize_name

from relight.diagnose.doctor.extensions import torch_in_version
from relight.diagnose.doctor.facts import Extension
from relight.diagnose.wheels.companions import COMPANIONS
from relight.diagnose.wheels.tables import numbers

# "torch (==2.4.0)" or "torch==2.4.*", unless a marker or an extra limits it.
_PIN = re.compile(r"torch ?\(?==(\d+\.\d+)[^;]*")
# A package that has a library for each release of torch picks the right one itself.
_FOR_ONE_RELEASE = re.compile(r"torch[_-]?\d[._]?\d")
_TORCH_LIBRARIES = ("libtorch", "libc10", "libcaffe2")


def installed_extensions(path: Iterable[str]) -> dict[Extension, list[str]]:
    """Return each extension on this import path, with the paths of its libraries that need torch's."""
    found: dict[Extension, list[str]] = {}
    seen = {"torch", *COMPANIONS}
    for distribution in distributions(path=list(path)):
        try:
            files = _compiled_files(distribution)
            name = canonicalize_name(distribution.metadata["Name"] or "") if files else ""
        except (OSError, ValueError, KeyError, TypeError, csv.Error):  # Its records are damaged.
            continue
        if not name or name in seen:
            continue
        seen.add(name)
        libraries = [str(file) for file in files if _needs_torch(file)]
        # A library for Windows is not read, so there a pin alone makes an extension.
        if libraries or any(file.suffix == ".pyd" for file in files):
            version = distribution.version or ""
            pins = (numbers(pin[1]) for each in distribution.requires or () if (pin := _PIN.fullmatch(each)))
            built_for = torch_in_version(version) or next(pins, ())
            if libraries or built_for:
                found[Extension(name=name, version=version, built_for=built_for)] = libraries
    return found


def _compiled_files(distribution: Distribution) -> list[Path]:
    """Read RECORD itself: `Distribution.files` looks at every file on the disk."""
    names = (row[0] for row in csv.reader((distribution.read_text("RECORD") or "").splitlines()) if row)
    compiled = (name for name in names if name.endswith((".so", ".pyd")) and not _FOR_ONE_RELEASE.search(name))
    return [Path(str(distribution.locate_file(name))).absolute() for name in compiled]


def _needs_torch(file: Path) -> bool:
    try:
        from relight.diagnose.wheels.binary import needed_libraries  # pyelftools is slow to import
    except ModuleNotFoundError:  # relight runs from a checkout
        return False
    return any(name.startswith(_TORCH_LIBRARIES) for name in needed_libraries(file))
