"""A GPU's compute capability from its name, for pasted reports and drivers too old to tell."""

import re
from functools import cache

from relight.diagnose.wheels.tables import Numbers, numbers, rows

_Words = tuple[str, ...]

# Reports keep or drop these at will. "Quadro" stays: a Quadro RTX 6000 is not an RTX 6000 Ada.
_BRANDS = frozenset({"NVIDIA", "GEFORCE", "TESLA", "GRID", "HGX", "DGX"})


def capabilities_of(name: str) -> tuple[Numbers, ...]:
    """Return every capability that a GPU of this name may have: none if it is unknown, several if it is ambiguous.

    A name that ends in "..." was cut short by nvidia-smi, and stands for every name that starts so.
    """
    words = _words(name)
    if not words:
        return ()
    table = _table()
    found = next((table[words[:end]] for end in range(len(words), 0, -1) if words[:end] in table), set())
    if name.rstrip().endswith("..."):
        start = " ".join(words)
        found = found.union(*(table[known] for known in table if " ".join(known).startswith(start)))
    if not found and words[0] != "QUADRO":
        without_suffix = words[:2] if name.upper().startswith("GRID") else words
        found = table.get(("QUADRO", *without_suffix), set())
    return tuple(sorted(found))


def _words(name: str) -> _Words:
    """Split a name into letters and digits, so that "RTX3090", "K40c" and "V100S-PCIE" start with a listed name."""
    return tuple(word for word in re.findall(r"[A-Z]+|[0-9]+", name.upper()) if word not in _BRANDS)


@cache
def _table() -> dict[_Words, set[Numbers]]:
    table: dict[_Words, set[Numbers]] = {}
    for row in rows("gpus"):
        for model in row["models"].split(";"):
            table.setdefault(_words(f"{row['family']} {model}"), set()).add(numbers(row["capability"]))
    return table
