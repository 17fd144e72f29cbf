"""A real Apptainer in its rootless mode, and an image that holds a copy of this machine's Python."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from support.commands import CHECKOUT
from support.services import unavailable

_LEFT_OUT = shutil.ignore_patterns(
    "site-packages",
    "test",
    "tests",
    "idlelib",
    "config-*",
    "*.opt-?.pyc",
    "_test*",
    "tkinter",
    "turtle*",
    "lib2to3",
    "pydoc_data",
    "ensurepip",
)
_LIBRARIES_OF_TORCH = ("libstdc++.so.6", "libgcc_s.so.1", "libdl.so.2", "librt.so.1", "libpthread.so.0", "libutil.so.1")


class Apptainer:
    """torch is too large to pack for a test. So the tests' packages are mounted, and the image's Python sees them."""

    def __init__(self, folder):
        programs = CHECKOUT / "build/apptainer/bin"
        if not (programs / "apptainer").exists():
            unavailable("Apptainer is not installed")
        packages = os.path.realpath(sysconfig.get_path("purelib"))
        # In a user namespace, as a cluster's user is. For the real root it takes another path, with all capabilities.
        (folder / "bin").mkdir()
        (folder / "bin/apptainer").write_text(f'#!/bin/sh\nexec unshare --map-root-user {programs}/apptainer "$@"\n')
        (folder / "bin/apptainer").chmod(0o755)
        self.variables = {
            "PATH": f"{folder}/bin:{os.environ['PATH']}:{programs.resolve()}",
            "APPTAINER_USERNS": "1",
            "APPTAINER_CONFIGDIR": str(folder / "configuration"),
            "APPTAINER_NO_HOME": "1",  # It may hold the original of the image's Python.
            "APPTAINER_BIND": f"{packages}:/packages:ro",
            "APPTAINERENV_PYTHONPATH": "",
            "PIP_NO_INDEX": "1",
        }
        self.image = folder / "python.sif"
        _fill(folder / "root")
        build = [
            "apptainer",
            "--quiet",
            "build",
            "--mksquashfs-args=-noI -noD -noF -no-duplicates",
            self.image,
            folder / "root",
        ]
        subprocess.run(build, env=os.environ | self.variables, check=True)
        shutil.rmtree(folder / "root")


def _fill(root):
    python, library = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    own_library = root / "usr/local/lib" / library.name
    shutil.copytree(library, own_library, ignore=_LEFT_OUT)
    (own_library / "site-packages").mkdir()
    (own_library / "site-packages/tests.pth").write_text("/packages\n")
    programs = {"usr/local/bin/python3": python, "bin/sh": "/bin/sh"}
    linked = subprocess.run(["ldd", *programs.values(), *library.glob("lib-dynload/*.so")], capture_output=True)
    libraries = set(re.findall(r"(/\S+) \(0x", linked.stdout.decode()))
    system = next(Path(each).parent for each in libraries if each.endswith("/libc.so.6"))
    libraries |= {str(system / name) for name in _LIBRARIES_OF_TORCH}
    for name, source in (programs | {each.lstrip("/"): each for each in libraries}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, root / name)
    for name in ("etc", "tmp", "proc", "sys", "dev", "packages"):
        (root / name).mkdir(exist_ok=True)
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
    (root / "etc/group").write_text("root:x:0:\n")
