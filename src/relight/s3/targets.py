"""Decides which file each key becomes. Anybody may have chosen a key, so none may lead out of the folder."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path

from relight.s3.location import S3Object

STAGING_DIR = ".relight-staging"


def targets_of(objects: Mapping[str, S3Object], folder: Path) -> tuple[dict[Path, S3Object], dict[str, str]]:
    """Return each object's file, and the reason for each that gets none. `objects` are by name under the prefix."""
    inside = Path(os.path.realpath(folder))
    folders = {name[:index] for name in objects for index, character in enumerate(name) if character == "/"}

    @functools.cache
    def stays_inside(parent: str) -> bool:
        return Path(os.path.realpath(folder / parent)).is_relative_to(inside)

    targets, refused = {}, {}
    for name, wanted in objects.items():
        parts = name.split("/")
        if not wanted.size and (name in folders or not parts[-1]):
            continue  # Consoles mark a folder with an empty object.
        if {"", ".", ".."} & set(parts) or "\0" in name or parts[0] == STAGING_DIR:
            refused[name] = "its key is not a plain path inside the folder"
        elif name in folders:
            refused[name] = "other keys need a folder of that name"
        elif not stays_inside(name.rpartition("/")[0]):
            refused[name] = "a symbolic link on its way leads out of the folder"
        else:
            targets[folder / name] = wanted
    return targets, refused
