"""AMD's GPUs: the target ("gfx1100") that a name stands for, and the target whose code may run in its place."""

import re

from relight.diagnose.wheels.tables import rows

TARGET = r"gfx\d{1,2}[\da-f]{2}\b"


def models_in(text: str) -> dict[str, str]:
    """Return the target of each model that `text` names. A laptop's RX 6800M is another chip, and is passed over."""
    targets = {model.upper(): row["target"] for row in rows("amd-gpus") for model in row["models"].split(";") if model}
    pattern = "|".join(model.replace(" ", " ?") for model in targets)
    packed = {model.replace(" ", ""): target for model, target in targets.items()}
    names = re.findall(rf"\b({pattern})(?![\dMS])", text, re.IGNORECASE | re.ASCII)
    return {name: packed[name.upper().replace(" ", "")] for name in names}


def is_in_amd_index(target: str) -> bool:
    """Return whether AMD publishes a torch of its own for this target."""
    return any(row["target"] == target for row in rows("amd-gpus"))


def relative_of(target: str) -> str | None:
    """Return the target of the same generation that HSA_OVERRIDE_GFX_VERSION can pass this one off as."""
    return next((row["relative"] or None for row in rows("amd-gpus") if row["target"] == target), None)


def target_of(major: int, minor: int, stepping: int) -> str:
    return f"gfx{major}{minor:x}{stepping:x}"


def version_of(target: str) -> str:
    """Return "10.3.0" for gfx1030, as HSA_OVERRIDE_GFX_VERSION takes it."""
    return f"{target[3:-2]}.{int(target[-2], 16)}.{int(target[-1], 16)}"
