"""Defaults for `relight job submit`, from `[tool.relight]` in the nearest pyproject.toml that has it."""

import difflib
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from relight.util.errors import CommandError, reason
from relight.util.files import display_path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_PATHS = ("requirements", "container", "pod-template")


def read_defaults(options: Mapping[str, click.Option]) -> tuple[Path | None, dict[str, Any]]:
    """Return the file and its values by option name. The values are text, as on the command line."""
    for file in (folder / "pyproject.toml" for folder in (Path.cwd(), *Path.cwd().parents)):
        if table := _table_in(file):
            values = {key.replace("_", "-"): value for key, value in table.items()}
            return file, {key: _checked(key, value, file, options) for key, value in values.items()}
    return None, {}


def _table_in(file: Path) -> dict[str, Any] | None:
    try:
        text = file.read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return None
    try:
        table = tomllib.loads(text)["tool"]["relight"] if "relight" in text else None
    except tomllib.TOMLDecodeError as error:
        raise CommandError(f"{display_path(file)} is not valid TOML: {reason(error)}") from error
    except (KeyError, TypeError):
        return None
    if table is not None and not isinstance(table, dict):
        raise CommandError(f"{display_path(file)}: tool.relight must be a table")
    return table


def _checked(key: str, value: Any, file: Path, options: Mapping[str, click.Option]) -> str | bool | list[str]:
    where = f"{display_path(file)}: [tool.relight]"
    if key not in options:
        like = difflib.get_close_matches(key, options, 1)
        raise CommandError(
            f"{where} has no setting {key}. " + (f"Is it {like[0]}?" if like else f"It takes {', '.join(options)}.")
        )
    is_list = options[key].multiple
    if options[key].is_flag and isinstance(value, bool):
        return value
    values = value if is_list and isinstance(value, list) else [value]
    if any(isinstance(item, bool | list | dict) for item in values):
        raise CommandError(f"{where} {key} must be {'a list of strings' if is_list else 'a string or a number'}")
    if key in _PATHS:
        return str(file.parent / os.path.expanduser(str(value)))
    return list(map(str, values)) if is_list else str(value)
