"""What a job ran: the commit of its code, and the versions of its packages."""

import importlib.metadata
import re
import subprocess
from typing import Any

_GIT_WAIT_S = 20


def git_state(folder: str) -> dict[str, Any] | None:
    """Return the commit and whether files are modified, or None outside a repository or without git."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, errors="replace", timeout=_GIT_WAIT_S)
    except (OSError, subprocess.TimeoutExpired):
        return None
    commit = re.search(r"(?m)^# branch\.oid ([0-9a-f]+)$", done.stdout)
    return commit and {"commit": commit[1], "modified": bool(re.search(r"(?m)^[^#]", done.stdout))}


def package_versions() -> str:
    """List the packages as `pip freeze` does, but without addresses, which can hold a password."""
    versions: dict[str, str] = {}
    for distribution in importlib.metadata.distributions():
        # Only the head: parsing every package's whole description would take a second.
        head = (distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or "").partition("\n\n")[0]
        name, version = (re.search(rf"(?m)^{field}: *(\S+)", head) for field in ("Name", "Version"))
        if name and version:
            versions.setdefault(re.sub(r"[-_.]+", "-", name[1]).lower(), version[1])  # The first is the one imported.
    return "".join(f"{name}=={version}\n" for name, version in sorted(versions.items()))
