"""Naming parameters in a message."""

from collections.abc import Iterable


def layer_of(parameter: str) -> str:
    """Return the module that holds a parameter. One of the model itself stands for itself."""
    return parameter.rpartition(".")[0] or parameter


def covering(chosen: Iterable[str], everything: Iterable[str]) -> list[str]:
    """Return the fewest modules and parameters that hold the `chosen` parameters, and no others."""
    chosen = list(chosen)
    mixed = {path for name in set(everything) - set(chosen) for path in _paths_to(name)}
    return list(dict.fromkeys(next((path for path in _paths_to(name) if path not in mixed), name) for name in chosen))


def _paths_to(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
