"""Trying an environment out: whether torch imports, whether its extensions load, and whether kernels run."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace

from relight.diagnose.doctor.facts import Environment, Extension, KernelTest, LoadFailure
from relight.diagnose.doctor.interpreter import run_probe
from relight.diagnose.doctor.load_errors import MAX_ERROR_CHARACTERS, load_failure
from relight.diagnose.doctor.probe import LAUNCH
from relight.diagnose.doctor.symptoms import symptoms_in

# Each can put another library in the place of one of torch's.
_LOADER_VARIABLES = ("LD_LIBRARY_PATH", "LD_PRELOAD")


def with_imports(
    environment: Environment, extensions: Mapping[Extension, list[str]] | None = None, *, launch: bool
) -> Environment:
    """Return the environment with the outcome of loading torch, its companions and the libraries of `extensions`."""
    python, extensions = environment.installer.python, extensions or {}
    libraries = [library for each in extensions.values() for library in each]
    errors = run_probe(python, [*environment.companions, *libraries], launch=launch)
    failures = [*_of_torch(python, errors), *_of_extensions(errors, extensions)]
    symptoms = dict(environment.symptoms)
    for package in environment.companions:
        if shown := symptoms_in(errors.get(package, "")):
            symptoms.update(shown)
        elif errors.get(package):
            failures.append(load_failure(package, errors[package]))
    environment = replace(environment, extensions=tuple(extensions), load_failures=tuple(failures), symptoms=symptoms)
    if not launch:
        return environment
    error = errors["torch"] or errors.get(LAUNCH, "it did not start")
    if not error:  # Whatever the driver's files suggested, the GPU works.
        symptoms = {cause: line for cause, line in symptoms.items() if cause == "library-mismatch"}
    outcome = KernelTest(error=error[:MAX_ERROR_CHARACTERS] or None)
    return replace(environment, launch=outcome, symptoms={**symptoms, **symptoms_in(error)})


def _of_torch(python: str, errors: Mapping[str, str]) -> Iterator[LoadFailure]:
    """Yield torch's failure to import, or to load a library at its first kernel."""
    failure = load_failure("torch", errors["torch"] or errors.get(LAUNCH, ""))
    if failure.kind:
        suspects = (name for name in _LOADER_VARIABLES if os.environ.get(name))
        curing = (name for name in suspects if not any(run_probe(python, launch=LAUNCH in errors, unset=name).values()))
        yield replace(failure, cured_by_unsetting=next(curing, None))
    elif errors["torch"] and not symptoms_in(errors["torch"]):
        yield failure


def _of_extensions(errors: Mapping[str, str], extensions: Mapping[Extension, list[str]]) -> Iterator[LoadFailure]:
    """Yield the extensions that lack something of torch's, or its CUDA runtime.

    Any other error is passed over: the package may load what is missing itself, before it loads that library.
    """
    for extension, libraries in extensions.items():
        failures = (load_failure(extension.name, errors.get(library, "")) for library in libraries)
        if failure := next(filter(_shows_other_torch, failures), None):
            yield failure


def _shows_other_torch(failure: LoadFailure) -> bool:
    name = failure.kind.name if failure.kind else None
    return name == "extension-for-other-torch" or (name == "extension-for-other-cuda" and "libcudart" in failure.error)
