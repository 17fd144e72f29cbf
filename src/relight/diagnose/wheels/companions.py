"""Which torchvision and torchaudio go with which torch."""

from relight.diagnose.wheels.tables import Numbers, numbers, rows

COMPANIONS = ("torchvision", "torchaudio")

# Before this, torchvision has no compiled part and runs with any torch.
_FIRST_COMPILED_TORCHVISION = (0, 3)


def companion_for(package: str, torch: Numbers) -> str | None:
    """Return the version of `package` that was released with this torch."""
    return next((row[package] or None for row in rows("companions") if numbers(row["torch"]) == torch), None)


def made_for_another_torch(package: str, version: Numbers, torch: Numbers) -> Numbers | None:
    """Return the torch series that a companion belongs to, if it does not fit `torch`. Patch releases all fit."""
    if package == "torchvision" and version < _FIRST_COMPILED_TORCHVISION:
        return None
    same_series = [row for row in rows("companions") if numbers(row[package])[:2] == version[:2]]
    for row in same_series:
        series = numbers(row["torch"])[:2]
        if series == torch[:2] or (series < torch and package in row["fits_later_torch"].split()):
            return None
    return numbers(same_series[0]["torch"])[:2] if same_series else None
