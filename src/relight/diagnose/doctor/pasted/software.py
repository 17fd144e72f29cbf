"""Reading torch, its companions, Python and the operating system from a report."""

import re
from dataclasses import replace

from relight.diagnose.doctor.facts import Torch, TorchBackend
from relight.diagnose.doctor.pasted.text import loosely
from relight.diagnose.wheels.companions import COMPANIONS
from relight.diagnose.wheels.kernels import architectures_in
from relight.diagnose.wheels.tables import Numbers, cuda_of_tag, numbers

_VERSION = r"(\d{1,2}\.\d{1,2}(?:\.\d{1,2})?(?:(?:a|b|rc|\.dev|\.post)\d{1,9})?(?:\+\w[\w.]{0,40}(?<!\.))?)"
# Between a label and its value: an issue template's hint or a word of another script, and punctuation.
_IS = r"(?: ?\(e\.g\.,? ?[\d.]{1,5}\)| ?[^\x00-\x7f]{1,12})?[ :=|\"']{0,5}(?:is )?v?"
_PRINTS = r"\)? ?[:=#]{0,2}\s?(?:is |returns? |Out\[\d{1,4}\]: )?['\"]?"  # between an expression and what it printed
_ARCHITECTURES = r"((?:[\s,'\"\[]{0,5}(?:sm|compute)_\d{2,3}[af]?){1,40})"

# For reports too old to have a true "Libc version".
_GLIBC_OF_SYSTEM = {
    r"(?:CentOS|Red Hat|Scientific)[A-Za-z ]{1,40}6\b": (2, 12),
    r"(?:CentOS|Red Hat|Scientific)[A-Za-z ]{1,40}7\b": (2, 17),
    r"Ubuntu 14\.04": (2, 19),
    r"Ubuntu 16\.04": (2, 23),
    r"Debian GNU/Linux 9\b": (2, 24),
    r"Amazon Linux (?:release )?2\b": (2, 26),
    r"Ubuntu 18\.04": (2, 27),
}

_SYSTEMS = (
    ("windows", rf"(?:\bOS|platform){_IS}(?:Microsoft|Win)"),
    ("macos", rf"(?:\bOS|platform){_IS}(?:mac ?OS|Darwin)"),
    ("linux", rf"(?:\bOS|platform){_IS}(?:Linux|Ubuntu|CentOS|Debian|Red Hat)|glibc|Persistence-M|WSL"),
    ("windows", r"\bWDDM\b|\bTCC\b|\b[A-Z]:\\|MSC v\.|\\site-packages"),
    ("linux", r"lib(?:64)?/python\d|\bLinux\b|\bUbuntu\b"),
)


def torch_in(text: str) -> Torch | None:
    version = _first(
        text,
        rf"{loosely('PyTorch version')}{_IS}{_VERSION}",
        rf"\btorch\.__version__{_PRINTS}{_VERSION}",
        rf"(?:Your installed torch==|but you have torch ){_VERSION}",
        rf"Successfully installed (?:\S{{1,60}} ){{0,40}}torch-{_VERSION}",
    ) or _package_version("(?:py)?torch", text)
    built_with = _first(
        text,
        rf"{loosely('CUDA used to build PyTorch')}{_IS}(\d{{1,2}}\.\d|None|Could not collect|No CUDA|N/A)",
        rf"\btorch\.version\.cuda{_PRINTS}(\d{{1,2}}\.\d|None)",
        r"\bpytorch [\d.]{5,8} py[\d.]{3,4}_(?:cuda(\d{1,2}\.\d)|(cpu))",
    )
    cuda = numbers(built_with or "") or cuda_of_tag(version or "")
    backend = _backend(text, version, cuda, says_no_cuda=bool(version and built_with))
    from_conda = bool(re.search(r"\bpytorch [\d.]{5,8} (?:py[\d.]{3,4}_|cuda|cpu|gpu)", text))
    torch = Torch(version=version, backend=backend, cuda=cuda, from_conda=from_conda and "+" not in (version or ""))
    torch = _with_stated_architectures(torch, text)
    return None if torch == Torch() else torch


def companions_in(text: str, torch: Torch | None) -> dict[str, str]:
    listed_torch = _package_version("torch", text)
    # collect_env asks whichever pip is first on the PATH, which may be another environment's.
    if torch is None or (listed_torch and numbers(listed_torch) != numbers(torch.version or "")):
        return {}
    return {package: version for package in COMPANIONS if (version := _package_version(package, text))}


def cuda_available_in(text: str) -> bool | None:
    answer = _first(
        text,
        rf"{loosely('Is CUDA available')}{_IS}(True|False|Yes|No)(?![a-z])",
        rf"\bcuda\.is_available\(\){_PRINTS}(True|False)",
        rf"\bCUDA available{_IS}(True|False|Yes|No)\b",
    )
    return None if answer is None else answer.lower() in ("true", "yes")


def python_in(text: str) -> Numbers:
    found = _first(
        text,
        rf"{loosely('Python version')}{_IS}([23]\.\d{{1,2}})",
        r"(?:lib(?:64)?|bin)/python([23]\.\d{1,2})",
        rf"\bPython{_IS}([23]\.\d{{1,2}})",
    )
    on_windows = _first(text, r"\\Python3(\d{1,2})\\")
    return numbers(found or (f"3.{on_windows}" if on_windows else ""))


def system_in(text: str) -> str | None:
    return next((system for system, pattern in _SYSTEMS if re.search(pattern, text, re.IGNORECASE)), None)


def machine_in(text: str) -> str | None:
    return _first(text, r"\((32-bit) runtime\)", r"(?:\(|-|Architecture: )(aarch64|arm64|ppc64le)\b")


def glibc_in(text: str, python: Numbers) -> Numbers:
    stated = numbers(_first(text, rf"\b(?:Libc version{_IS}glibc-|glibc{_IS})(2\.\d{{1,2}})") or "")
    # Before 3.8, Python tells the oldest glibc that its own executable could run on: "glibc-2.3.4".
    if stated >= (2, 12) and (not python or python >= (3, 8)):
        return stated
    of_system = (glibc for name, glibc in _GLIBC_OF_SYSTEM.items() if re.search(rf"(?i)\bOS{_IS}{name}", text))
    return next(of_system, ())


def toolkit_in(text: str) -> Numbers:
    return numbers(_first(text, rf"(?:CUDA runtime version{_IS}|compilation tools, release )(\d{{1,2}}\.\d)") or "")


def _first(text: str, *patterns: str) -> str | None:
    """Return what the first pattern that matches has captured."""
    matches = (re.search(pattern, text, re.IGNORECASE) for pattern in patterns)
    return next((next(filter(None, found.groups())) for found in matches if found), None)


def _package_version(package: str, text: str) -> str | None:
    """Return the version in a list from pip or conda, or in a sentence, but not in an attempt to install."""
    pattern = rf"(?<![\w/.-]){package}(?: version|\.__version__|\nVersion)?{_IS}{_VERSION}"
    for found in re.finditer(pattern, text, re.IGNORECASE):
        line_before = text[max(0, found.start() - 200) : found.start()].rpartition("\n")[2]
        if not re.search(r"\b(?:install|requires?|Collecting|Uninstalling)\b[^\[]*$", line_before):
            return found[1]
    return None


def _backend(text: str, version: str | None, cuda: Numbers, says_no_cuda: bool) -> TorchBackend | None:
    tag = (version or "").partition("+")[2]
    if cuda:
        return "cuda"
    if "rocm" in tag or re.search(rf"ROCM used to build PyTorch{_IS}\d|HIP error|Found GPU.{{0,40}}Radeon", text):
        return "rocm"
    if "xpu" in tag:
        return "xpu"
    return "cpu" if tag.startswith("cpu") or says_no_cuda else None


def _with_stated_architectures(torch: Torch, text: str) -> Torch:
    """Return `torch` with the architectures that the report lists, or whose range it gives."""
    listed = _first(
        text,
        rf"{loosely('supports CUDA capabilities')}((?:[\s\d_smcoputeaf]){{5,400}})",
        rf"arch[_ ]list(?:\(\))?{_PRINTS}{_ARCHITECTURES}",
        rf"\[('sm_\d{{2,3}}'{_ARCHITECTURES})",
    )
    built_for = re.findall(rf"(\d{{1,2}})\.(\d)\s?{loosely('which supports hardware CC')}", text)
    flags = re.findall(r"arch=compute_\w{2,4},code=(\w{5,12})", _first(text, r"NVCC architecture flags:(.*)") or "")
    names = re.sub(r"\s", "", listed or "") or " ".join([*(f"sm_{major}{minor}" for major, minor in built_for), *flags])
    if architectures := architectures_in(names):
        return replace(torch, backend="cuda", architectures=architectures, origin="report")
    bounds = r"\s?\((\d{1,2})\.(\d)\)\s?-\s?\((\d{1,2})\.(\d)\)"
    if found := re.search(rf"{loosely('by this version of PyTorch is')}[^(]{{0,60}}{bounds}", text):
        oldest, newest = int(found[1] + found[2]), int(found[3] + found[4])
        between = (digits for digits in (50, 60, 70, 80, 90, 100, 120) if oldest < digits < newest)
        names = " ".join(f"sm_{digits}" for digits in (oldest, *between, newest))
        return replace(torch, backend="cuda", architectures=architectures_in(names), origin="range")
    return torch
