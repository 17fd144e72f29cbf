"""The checks of what is installed together: whether torch loads, and whether its extensions were built for it."""

from collections.abc import Iterator

from relight.diagnose.doctor.facts import Environment, Finding, LoadError, LoadFailure, Torch
from relight.diagnose.wheels.companions import COMPANIONS, made_for_another_torch
from relight.diagnose.wheels.tables import cuda_of_tag, dotted, numbers

_BUILDS = {"cuda": "CUDA", "rocm": "ROCm"}


def torch_load_findings(environment: Environment) -> list[Finding]:
    return [_finding(environment, failure, kind) for failure, kind in _known(environment) if failure.package == "torch"]


def extension_findings(environment: Environment) -> Iterator[Finding]:
    """Yield one finding for torchvision and torchaudio together, and one for each other package that does not fit."""
    reasons = mismatched_companions(environment)
    failures = [(failure, kind) for failure, kind in _known(environment) if failure.package != "torch"]
    of_companions = [each for each, kind in failures if each.package in COMPANIONS and kind.of == "extension"]
    if lines := (*reasons.values(), *map(what_failed, of_companions), *environment.symptom("library-mismatch")):
        yield Finding("library-mismatch", lines, install="companions")
    yield from (_finding(environment, failure, kind) for failure, kind in failures if failure not in of_companions)
    failed = {failure.package for failure, _ in failures}
    for extension in environment.extensions:
        if extension.name not in failed and (reason := _built_for_another(environment, extension.name)):
            yield Finding("library-mismatch", reason, certain=False, install="extension", extension=extension.name)


def mismatched_companions(environment: Environment) -> dict[str, str]:
    """Return, for each of torchvision and torchaudio that does not fit torch, a sentence that says why."""
    torch, reasons = environment.torch, {}
    if not (torch and torch.is_prebuilt):
        return {}
    for package, version in environment.companions.items():
        series, cuda = made_for_another_torch(package, numbers(version), torch.release), cuda_of_tag(version)
        backend = "cuda" if cuda else "rocm" if "+rocm" in version else None
        if series and "dev" not in f"{version}{torch.version}":
            reasons[package] = f"{package} {version} belongs to torch {dotted(series)}, not to {torch}."
        elif cuda and torch.cuda and cuda[0] != torch.cuda[0]:
            reasons[package] = f"{package} {version} was built with CUDA {cuda[0]}, and {torch} with {torch.cuda[0]}."
        elif backend and torch.backend not in (None, backend):
            reasons[package] = f"{package} {version} was built for {_BUILDS[backend]}, and {torch} was not."
    return reasons


def what_failed(failure: LoadFailure) -> str:
    return f"{failure.package or 'A package'} fails: {failure.error}"


def _known(environment: Environment) -> list[tuple[LoadFailure, LoadError]]:
    return [(failure, failure.kind) for failure in environment.load_failures if failure.kind]


def _finding(environment: Environment, failure: LoadFailure, kind: LoadError) -> Finding:
    torch, package = environment.torch or Torch(), failure.package
    lines, advice, install = [failure.error, kind.meaning], kind.advice, kind.install
    if failure.cured_by_unsetting:
        lines.append(f"It loads once {failure.cured_by_unsetting} is unset.")
        advice, install = (f"Unset {failure.cured_by_unsetting}, or take out the entry that has this library.",), None
    elif package != "torch" and (kind.of == "extension" or install):
        lines += _built_for_another(environment, package)
        advice, install = (), "extension"
    if package == "torch" and torch.backend in _BUILDS:
        lines.append(f"{torch} does have {_BUILDS[torch.backend]} support: it is the install that is broken.")
    title = kind.title or f"{package or 'an extension'} does not load"
    return Finding(kind.cause, tuple(lines), advice=advice, install=install, extension=package, title=title)


def _built_for_another(environment: Environment, name: str | None) -> tuple[str, ...]:
    """Return a sentence if the extension says of itself that it belongs to another series of torch."""
    torch = environment.torch or Torch()
    return tuple(
        f"{extension.name} {extension.version} was built for torch {dotted(extension.built_for)}, not for {torch}."
        for extension in environment.extensions
        if extension.name == name and torch.release and extension.built_for not in ((), torch.release[:2])
    )
