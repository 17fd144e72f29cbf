"""`PYTHONPATH=tests python -m support.cuda_host ARGUMENTS` runs `python ARGUMENTS` over the stand-in."""

import hashlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

from support import SITE

SOURCES = Path(__file__).resolve().parent / "csrc"
CHECKOUT = SOURCES.parents[3]
# The wheels that come with torch have the headers, except for the folder `crt`, which only Triton's has.
INCLUDES = ("nvidia/cu13/include", "nvidia/nccl/include", "triton/backends/nvidia/include")


def build() -> Path:
    """Return the path of the library, and compile it if the sources have changed."""
    packages = Path(importlib.util.find_spec("torch").origin).parents[1]
    if missing := [folder for folder in INCLUDES if not (packages / folder).is_dir()]:
        sys.exit(f"The stand-in needs a torch that is built for CUDA 13, and {packages} has no {missing[0]}.")
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sorted(SOURCES.iterdir())))
    library = CHECKOUT / "build" / "cuda-host" / f"{digest.hexdigest()[:12]}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        draft = library.with_suffix(f".{os.getpid()}")
        # With the driver's soname, torch finds the stand-in where it opens the driver by name.
        options = ["-std=c++20", "-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
        options += [f"-isystem{packages / folder}" for folder in INCLUDES]
        subprocess.run(["g++", *options, SOURCES / "cuda_host.cpp", "-o", draft], check=True)
        draft.replace(library)
    return library


if __name__ == "__main__":
    paths = [str(SITE), *map(os.path.abspath, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))]
    variables = {"LD_PRELOAD": str(build()), "CUDA_HOST": "1", "PYTHONPATH": os.pathsep.join(paths)}
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | variables)
