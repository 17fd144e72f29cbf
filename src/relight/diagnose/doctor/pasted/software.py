"""Reading torch, its companions, Python and the operating system from a report."""

import re
from dataclasses import replace
from itertools import islice

from relight.diagnose.doctor.extensions import extension_named_in, torch_in_version
from relight.diagnose.doctor.facts import Extension, Torch, TorchBackend
from relight.diagnose.doctor.pasted.text import loosely
from relight.diagnose.wheels.amd import TARGET
from relight.diagnose.wheels.companions import COMPANIONS
from relight.diagnose.wheels.kernels import architectures_in
from relight.diagnose.wheels.tables import Numbers, cuda_of_tag, numbers

_VERSION = r"(\d{1,2}\.\d{1,2}(?:\.\d{1,2})?(?:(?:a|b|rc|\.dev|\.post)\d{1,9})?(?:\+\w[\w.]{0,40}(?<!\.))?)"
# Between a label and its value: an issue template's hint or a word of another script, and punctuation.
_IS = r"(?: ?\(e\.g\.,? ?[\d.]{1,5}\)| ?[^\x00-\x7f]{1,12})?[ :=|\"']{0,5}(?:is )?v?"
_PRINTS = r"\)? ?[:=#]{0,2}\s?(?:is |returns? |Out\[\d{1,4}\]: )?['\"]?"  # between an expression and what it printed
_NEEDS_TORCH = r"(?:requires|has requirement) torch==([\d.]{3,10})"  # as pip complains
_MAX_PACKAGES = 5000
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
        rf"(?:Your installed torch==|but you have torch |with CUDA \w{{1,4}} \(you have ){_VERSION}",
        rf"Successfully installed (?:\S{{1,60}} ){{0,40}}torch-{_VERSION}",
    ) or _package_version("(?:py)?torch", text)
    built_with = _first(
        text,
        rf"{loosely('CUDA used to build PyTorch')}{_IS}(\d{{1,2}}\.\d|None|Could not collect|No CUDA)",
        rf"\btorch\.version\.cuda{_PRINTS}(\d{{1,2}}\.\d|None)",
        r"\bpytorch [\d.]{5,8} (?:py[\d.]{3,4}_cuda(\d{1,2}\.\d)|(?:py[\d.]{3,4}_)?(cpu))",
    )
    of_conda_forge = "" if built_with else _first(text, r"\bpytorch [\d.]{5,8} (?:gpu_)?cuda(\d{3})")
    cuda = numbers(built_with or "") or cuda_of_tag(version or "") or cuda_of_tag(f"cu{of_conda_forge}")
    backend = _backend(text, version, cuda, says_no_cuda=bool(version and built_with))
    from_conda = bool(re.search(r"\bpytorch [\d.]{5,8} (?:py[\d.]{3,4}_|cuda|cpu|gpu)", text))
    torch = Torch(version=version, backend=backend, cuda=cuda, from_conda=from_conda and "+" not in (version or ""))
    torch = _with_stated_architectures(torch, text)
    return None if torch == Torch() else torch


def could_not_import_torch(text: str) -> bool:
    return bool(re.search(rf"{loosely('PyTorch version')}{_IS}N/A", text, re.IGNORECASE))


def other_torch_in(text: str, torch: Torch | None) -> str | None:
    """Return the version that pip lists, if it is of another release or build than the torch that was imported."""
    listed, imported = _package_version("torch", text), (torch.version if torch else None) or ""
    if listed and (numbers(listed) != numbers(imported) or cuda_of_tag(listed) not in ((), cuda_of_tag(imported))):
        return listed
    return None


def companions_in(text: str, torch: Torch | None) -> dict[str, str]:
    if not _lists_own_packages(text, torch):
        return {}
    return {package: version for package in COMPANIONS if (version := _package_version(package, text))}


def extensions_in(text: str, torch: Torch | None) -> tuple[Extension, ...]:
    """Return the known extensions in a list of packages, with the torch that a version or pip says each needs."""
    found: dict[str, Extension] = {}
    entries = re.finditer(rf"(?<![\w/.-])([A-Za-z][\w-]{{1,40}})(?:==| ){_VERSION}(?: {_NEEDS_TORCH})?", text)
    for entry in islice(entries, _MAX_PACKAGES if _lists_own_packages(text, torch) else 0):
        name, version = entry[1].lower().replace("_", "-"), entry[2]
        built_for = torch_in_version(version) or numbers(entry[3] or "")[:2]
        is_news = built_for or (name not in found and extension_named_in(name) == name)
        if is_news and name not in COMPANIONS and (entry[3] or not _is_attempt_to_install(entry)):
            found[name] = Extension(name=name, version=version, built_for=built_for)
    return tuple(found.values())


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
    return _first(
        text,
        r"\((32-bit) runtime\)",
        r"(?:\(|-|Architecture: |linux_)(aarch64|arm64|ppc64le)\b",
        r"\b(aarch64) GNU/Linux",
    )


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
    versions = (found[1] for found in re.finditer(pattern, text, re.IGNORECASE) if not _is_attempt_to_install(found))
    return next(versions, None)


def _is_attempt_to_install(found: re.Match[str]) -> bool:
    line_before = found.string[max(0, found.start() - 200) : found.start()].rpartition("\n")[2]
    return bool(re.search(r"\b(?:install|requires?|has requirement|Collecting|Uninstalling)\b[^\[]*$", line_before))


def _lists_own_packages(text: str, torch: Torch | None) -> bool:
    """Return False if collect_env has asked the pip of another environment, which was first on the PATH."""
    return torch is not None and numbers(other_torch_in(text, torch) or "") in ((), numbers(torch.version or ""))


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
    if targets := _first(text, rf"\[((?:\s?'{TARGET}',?){{1,40}})\]"):  # get_arch_list() of a ROCm build
        return replace(torch, backend="rocm", architectures=tuple(re.findall(TARGET, targets)), origin="report")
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
