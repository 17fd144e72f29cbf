"""Reading from a report which imports failed, and whose fault each is."""

import re
from itertools import islice

from relight.diagnose.doctor.extensions import extension_named_in
from relight.diagnose.doctor.facts import LoadError, LoadFailure
from relight.diagnose.doctor.load_errors import MAX_ERROR_CHARACTERS, can_be_of, matches_in
from relight.diagnose.doctor.symptoms import symptoms_in

_MAX_MATCHES = 1000
_MAX_FAILURES = 5
_LINE_CHARACTERS = 400
_TRACEBACK_CHARACTERS = 3000

_PACKAGE = r"(?:site|dist)-packages[/\\](\w+)"
_IMPORT = r"\b(?:from ([A-Za-z_]\w*)[\w.]* import|import ([A-Za-z_]\w*))"
_OF_TORCH = r"torch(gen)?|nvidia|lib(cu|nv|nccl|torch(_|$)|c10|shm)\w*"
_LIBRARY = r"(\w{1,80})[\w.-]{0,60}\.(?:so|pyd|dll)\b"
# Not the frames through which torch loads the libraries of others.
_FRAME = rf'\bFile "?[^"\n]{{0,200}}?{_PACKAGE}(?!\w|(?<=torch)[/\\](?:_ops|_classes|_?library|utils.cpp_ext))'

_IMPORT_ERROR = r"(?<!except )\b(?:ImportError|ModuleNotFoundError)(?:: |\(['\"])\S"
_CRASH = r"Segmentation fault|Illegal instruction|Bus error|Aborted"
_ERROR = r"\b\w{0,40}(?:Error|Exception): \S"
# The outermost frame of a traceback is an import, in a file or typed in.
_TRACEBACK_OF_IMPORT = (
    rf"(?:in <module>|-> \d+)\s[^\n\"]{{0,40}}?{_IMPORT}|{_IMPORT}[\w.]*['\"]?\s[^\n]{{0,40}}?Traceback"
)


def load_failures_in(text: str, has_torch_run: bool) -> tuple[LoadFailure, ...]:
    """Return each package's first failure of a known kind, or else any other sign of a failed import.

    `has_torch_run` tells that the report shows torch at work, so that an error with no path is not its own.
    """
    failures: dict[str | None, LoadFailure] = {}
    taken: list[range] = []
    for kind, found in islice(matches_in(text), _MAX_MATCHES):
        # TensorFlow says "dlerror" of each library that it looks for and can do without.
        if "dlerror" in _line_before(found)[-100:] or any(found.start() in span for span in taken):
            continue
        package = kind.owner or _package_of(found) or _default_package(kind, has_torch_run)
        if can_be_of(kind, package):
            taken.append(range(*found.span()))
            failures.setdefault(package, LoadFailure(package=package, error=_quoted(found), kind=kind))
    return tuple(failures.values())[:_MAX_FAILURES] or _unknown_failure(text)


def package_at_fault(text: str, words: str) -> str | None:
    """Return the package, other than torch, from which the error with these words comes."""
    found = re.search(words, text)
    package = _package_of(found) if found else None
    return extension_named_in(package or "")


def _default_package(kind: LoadError, has_torch_run: bool) -> str | None:
    return None if kind.is_common or (has_torch_run and kind.of) else "torch"


def _unknown_failure(text: str) -> tuple[LoadFailure, ...]:
    errors = islice(re.finditer(_ERROR, text), _MAX_MATCHES)
    on_import = (error for error in errors if re.search(_TRACEBACK_OF_IMPORT, _traceback_before(error)))
    found = re.search(_IMPORT_ERROR, text) or next(on_import, None)
    if found and not symptoms_in(_quoted(found)):
        return (LoadFailure(package=_package_of(found), error=_quoted(found)),)
    for crash in islice(re.finditer(_CRASH, text), _MAX_MATCHES):
        last_lines = text[max(0, crash.start() - 200) : crash.start()].split("\n")[-2:]
        if package := _last(_IMPORT, "\n".join(last_lines)):
            return (LoadFailure(package=package, error=crash[0]),)
    return ()


def _package_of(found: re.Match[str]) -> str | None:
    """Return the package that the error's own line names, or else the last one that the traceback enters."""
    line, traceback = _line_before(found), _traceback_before(found)
    library = _last(_LIBRARY, line)
    name = (
        _last(_PACKAGE, line + found[0])
        or (library if re.fullmatch(_OF_TORCH, library or "") else None)
        or extension_named_in(line + found[0])
        or _last(_FRAME, traceback)
        or library
        or _last(_IMPORT, traceback if "Traceback" in traceback else traceback[-200:])
    )
    return "torch" if re.fullmatch(_OF_TORCH, name or "") else extension_named_in(name or "") or name


def _last(pattern: str, text: str) -> str | None:
    return next((next(filter(None, found.groups())) for found in reversed(list(re.finditer(pattern, text)))), None)


def _line_before(found: re.Match[str]) -> str:
    """Return the start of the match's line. Where lines were joined, that is what follows the last frame."""
    before = found.string[max(0, found.start() - _LINE_CHARACTERS) : found.start()]
    return re.split(r'\n|", line \d', before)[-1]


def _traceback_before(found: re.Match[str]) -> str:
    """Return the traceback that ends at the match, with the line before it."""
    before = found.string[max(0, found.start() - _TRACEBACK_CHARACTERS) : found.start()]
    return before[max(0, before.rfind("Traceback") - 100) :]


def _quoted(found: re.Match[str]) -> str:
    """Return the error's line from the file that it names, without that file's folder."""
    file = re.search(r"[\w.+-]+(?:: version '?|: )?$", _line_before(found)[-120:])
    rest = found.string[found.start() : found.start() + MAX_ERROR_CHARACTERS].partition("\n")[0]
    return ((file[0] if file else "") + rest).strip()
