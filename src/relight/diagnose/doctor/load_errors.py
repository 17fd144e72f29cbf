"""The errors with which torch or an extension fails to load, what each means, and its cure."""

import re
from collections.abc import Iterator

from relight.diagnose.doctor.facts import LoadError, LoadFailure

MAX_ERROR_CHARACTERS = 400

_VERSIONED = r"\.so(?:\.\d{1,4}){0,3}"
_IS_MISSING = ": cannot open shared object file"
_LIBRARY = rf"\blib[\w+.-]{{1,60}}?{_VERSIONED}"
_CUDA_LIBRARY = rf"\blib(?:cu(?!rl|ps)|nccl|nv|npp)[\w+-]{{0,60}}{_VERSIONED}"
_TORCH_LIBRARY = r"\blib(?:torch|c10|caffe2|shm)(?:_(?:cpu|cuda|gpu|hip|xpu|python|global)\w{0,20})?\.so"
_WITH_FILE = r"(?:.{0,300}?\.(?:dll|pyd)\b)?"
_TORCH_SYMBOL = r"(?:_Z\w{0,8}?(?:3c10|2at|5torch|6caffe2)|aoti_torch|torch_|THP|THC)\w{0,300}"
_UNDEFINED = r"(?:undefined symbol: \w{1,300}|symbol \w{1,300},? version \S{1,60} not defined)"
_OWN_LIBRARIES = "Run with LD_LIBRARY_PATH unset (env -u LD_LIBRARY_PATH python ...): torch brings its own libraries."

# Where two rows match the same words, the first counts.
LOAD_ERRORS = (
    LoadError(
        name="mkl-too-new",
        pattern=r"undefined symbol: iJIT_\w{1,40}",
        meaning="conda's torch needs a symbol that mkl dropped in 2024.1.",
        advice=('Go back to the mkl before that: conda install "mkl<2024.1"',),
        owner="torch",
    ),
    LoadError(
        name="mkl-missing",
        pattern=rf"\blibmkl_\w{{1,40}}{_VERSIONED}{_IS_MISSING}",
        meaning="torch was linked to another release of mkl than the installed one.",
        advice=('Let conda choose the two together: conda install --force-reinstall pytorch "mkl<2024.1"',),
        owner="torch",
    ),
    LoadError(
        name="static-tls",
        pattern="cannot allocate memory in static TLS block",
        meaning="The library was loaded after others had used up the room for thread-local data, as is common on Arm.",
        advice=("Import torch before any other package, or put the path of that library in LD_PRELOAD.",),
    ),
    LoadError(
        name="executable-stack",
        pattern="cannot enable executable stack",
        meaning="The library asks for an executable stack, which glibc 2.41 and WSL 1 refuse.",
        advice=("Install a newer release, or take the request out: patchelf --clear-execstack LIBRARY",),
    ),
    LoadError(
        name="old-libstdc++",
        pattern=r"\b(?:GLIBCXX|CXXABI)_[\d.]{3,10}'? not found",
        meaning="The libstdc++ that was loaded is older than the one that the library was built with.",
        advice=(
            "In conda: conda install -c conda-forge libstdcxx-ng, and put $CONDA_PREFIX/lib first on LD_LIBRARY_PATH.",
            "Elsewhere, load a newer gcc's module, or use a container with a newer system.",
        ),
    ),
    LoadError(
        name="old-glibc",
        pattern=r"\bGLIBC_[\d.]{3,10}'? not found",
        meaning="The library was built for a newer glibc than this system's.",
        advice=("Install an older release, build it from source here, or use a container with a newer system.",),
    ),
    LoadError(
        name="numpy-2",
        pattern=r"compiled using NumPy 1\.x cannot be run in|Failed to initialize NumPy: _ARRAY_API not found",
        meaning="torch or an extension was built with NumPy 1, and NumPy 2 is installed.",
        advice=('Go back to NumPy 1: pip install "numpy<2". Or install torch 2.4.1 or newer.',),
        owner="numpy",
        title="NumPy is too new",
    ),
    LoadError(
        name="no-driver-library",
        pattern=rf"\blib(?:cuda|nvidia-ml)\.so\.1{_IS_MISSING}",
        meaning="That library is part of NVIDIA's driver, not of torch.",
        advice=("In Docker, pass --gpus all. Elsewhere, use a machine with a GPU, or have the driver installed.",),
        cause="no-gpu-visible",
    ),
    LoadError(
        name="no-driver-link",
        pattern=rf"\blibcuda\.so{_IS_MISSING}",
        meaning="The driver's library is not found under the name libcuda.so.",
        advice=("Put the folder that has libcuda.so on LD_LIBRARY_PATH; on WSL it is /usr/lib/wsl/lib.",),
        owner="libcuda.so",
    ),
    LoadError(
        name="other-cudnn",
        pattern=r"cuDNN version (?:incompatibility|mismatch)|CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH",
        meaning="Another cuDNN was loaded than the one that torch was built with.",
        advice=(_OWN_LIBRARIES,),
        owner="torch",
        title="torch has loaded another cuDNN",
        install="same-build",
    ),
    LoadError(
        name="other-toolkit",
        pattern=r"The detected CUDA version \([\d.]{3,8}\) mismatches the version that was used to compile"
        r"|Installed CUDA version [\d.]{3,8} does not match the version torch was compiled with",
        meaning="An extension has to be compiled with the CUDA toolkit (nvcc) of torch's own CUDA version.",
        advice=("Point CUDA_HOME at a toolkit of the version in torch.version.cuda; conda installs one without root.",),
        owner="nvcc",
        title="the CUDA toolkit does not fit torch",
    ),
    LoadError(
        name="other-triton",
        pattern=r"cannot import name '\w{1,60}' from 'triton[\w.]{0,60}'",
        meaning="The installed triton is not the one that was released with this torch.",
        title="triton is of another release",
        install="same-build",
    ),
    LoadError(
        name="damaged-file",
        pattern=rf"{_VERSIONED}: (?:file too short|invalid ELF header|cannot read file data|ELF load command)",
        meaning="The file is damaged, as after an install that was cut short or a full disk.",
        install="same-build",
    ),
    LoadError(
        name="half-installed",
        pattern=r"No module named 'torch(?:\._C|\.version|gen)\b[\w.]{0,60}'|name '_C' is not defined"
        r"|Failed to load PyTorch C extensions",
        meaning="Parts of torch are missing, or were built for another Python.",
        advice=("If Python was started in a checkout of torch, start it in another folder.",),
        owner="torch",
        install="same-build",
    ),
    LoadError(
        name="extension-for-other-torch",
        pattern=rf"(?:undefined symbol: |Symbol not found: _){_TORCH_SYMBOL}"
        rf"|{_TORCH_LIBRARY}{_IS_MISSING}"
        r"|xFormers can't load C\+\+/CUDA extensions"
        r"|Skipping import of cpp extensions due to incompatible torch version",
        meaning="It was built for another torch: another release, C++ ABI or kind of build.",
        of="extension",
    ),
    LoadError(
        name="extension-for-other-cuda",
        pattern=rf"{_CUDA_LIBRARY}{_IS_MISSING}|bitsandbytes was compiled without GPU support"
        "|CUDA Setup failed despite GPU being available",
        meaning="It was built for another CUDA than the one that torch brings.",
        of="extension",
    ),
    LoadError(
        name="extension-not-loaded",
        pattern=rf"DLL load failed while importing (?:_C|_ext|\w{{1,40}}_cuda)\b|\[WinError 127\]{_WITH_FILE}"
        r"|Could not load this library: \S{1,300}",
        meaning="That is most often an extension that was built for another torch.",
        of="extension",
    ),
    LoadError(
        name="other-library-loaded",
        pattern=_UNDEFINED,
        meaning="One of the libraries that were loaded is of another version than torch was built with.",
        advice=(_OWN_LIBRARIES,),
        of="torch",
        install="same-build",
    ),
    LoadError(
        name="library-of-torch-missing",
        pattern=rf"(?:{_CUDA_LIBRARY}|{_TORCH_LIBRARY}){_IS_MISSING}"
        r"|\blib\w{1,30}\.so\.\*\S{0,10} not found in the system path",
        meaning="A library that is installed with torch is missing, or is of another CUDA version.",
        of="torch",
        install="same-build",
    ),
    LoadError(
        name="windows-dll",
        pattern=rf"\[WinError (?:126|127|182|193|1114)\]{_WITH_FILE}|DLL load failed",
        meaning="Windows cannot load one of torch's libraries, or a library that it needs.",
        advice=(
            "Install the newest Visual C++ Redistributable: https://aka.ms/vs/17/release/vc_redist.x64.exe",
            "Import torch before any other package. If fbgemm.dll of torch 2.4.0 fails, install 2.4.1 or newer.",
        ),
        of="torch",
    ),
    LoadError(
        name="illegal-instruction",
        pattern="Illegal instruction",
        meaning="torch or its BLAS library uses instructions that this processor lacks.",
        advice=(
            "On Arm, try OPENBLAS_CORETYPE=ARMV8, and then another release of torch.",
            "In a virtual machine, pass the host's processor type through.",
        ),
        of="torch",
        is_common=True,
    ),
    LoadError(
        name="dependency-missing",
        pattern=r"No module named '(?!torch')[\w.]{1,60}'|cannot import name '\w{1,60}'",
        meaning="A package that torch needs is missing or of the wrong version, or a file of yours has its name.",
        advice=("`python -m pip check` lists what is missing.",),
        of="torch",
        is_common=True,
        install="same-build",
    ),
    LoadError(
        name="system-library-missing",
        pattern=rf"{_LIBRARY}{_IS_MISSING}",
        meaning="It needs a library that it does not bring along.",
        advice=("Install the system's or conda's package of that library, or put its folder on LD_LIBRARY_PATH.",),
        of="torch",
        is_common=True,
    ),
)


def matches_in(text: str) -> Iterator[tuple[LoadError, re.Match[str]]]:
    """Yield each row with each place at which it matches, whoever's error that is."""
    for kind in LOAD_ERRORS:
        for found in re.finditer(kind.pattern.replace(" ", r"\s"), text):
            yield kind, found


def can_be_of(kind: LoadError, package: str | None) -> bool:
    return kind.of in (None, "torch" if package == "torch" else "extension")


def load_failure(package: str, error: str) -> LoadFailure:
    """Return the failure of a package that was seen to give this error."""
    kind = next((kind for kind, _ in matches_in(error) if can_be_of(kind, package)), None)
    return LoadFailure(package=package, error=error[:MAX_ERROR_CHARACTERS], kind=kind)
