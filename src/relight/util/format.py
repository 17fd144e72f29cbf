"""Small pieces of English that several messages share."""

from collections.abc import Sequence

_MAX_LISTED = 8
_UNITS = {"TiB": 2**40, "GiB": 2**30, "MiB": 2**20, "KiB": 2**10}


def listed(items: Sequence[object]) -> str:
    """Return "1", "1 and 2", "1, 2 and 3", or the first few and a count."""
    words = [str(item) for item in items[:_MAX_LISTED]]
    if len(items) > _MAX_LISTED:
        words.append(f"{len(items) - _MAX_LISTED} more")
    return " and ".join([", ".join(words[:-1]), words[-1]]) if len(words) > 1 else "".join(words)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def samples_named(samples: Sequence[int]) -> str:
    if len(samples) == 1:
        return f"sample {samples[0]}"
    if len(samples) > 2 and list(samples) == list(range(samples[0], samples[0] + len(samples))):
        return f"samples {samples[0]} to {samples[-1]}"
    return f"samples {listed(samples)}"


def with_article(noun: str) -> str:
    spelled_out = noun[:2].isupper() and noun[0] in "FHLMNRSX"
    return f"an {noun}" if noun[:1].upper() in "AEIO" or spelled_out else f"a {noun}"


def age(seconds: float) -> str:
    for unit, length_s in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * length_s:
            return counted(int(seconds // length_s), unit)
    return counted(max(0, int(seconds)), "second")


def format_bytes(count: float, smallest_unit: str = "B", largest_unit: str = "TiB") -> str:
    """Return a number of bytes in the largest binary unit that it fills, such as "1.5 GiB"."""
    for unit, size in _UNITS.items():
        if size <= _UNITS[largest_unit] and (abs(count) >= size or unit == smallest_unit):
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def printable(text: str) -> str:
    """Replace control characters: the name of a folder or a process must not steer the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else "?" for char in text)


def table(rows: Sequence[Sequence[str]], alignments: str) -> list[str]:
    """Return the lines of a table. `alignments` has a < or a > for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, alignments, widths, strict=True)).rstrip()
        for row in rows
    ]
