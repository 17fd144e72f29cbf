"""Defaults for a command's options, from a table in the nearest pyproject.toml that has it."""

import os
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import click

from relight.cli.errors import CliError
from relight.util.errors import reason
from relight.util.files import display_path

OF_JOBS, OF_RUN = "tool.relight", "tool.relight.run"
_PATHS = ("requirements", "container", "pod-template")


def long_options(command: click.Command) -> dict[str, click.Option]:
    """Return the options that a command's help shows, by their names without the leading dashes."""
    options = (option for option in command.params if isinstance(option, click.Option) and not option.hidden)
    return {option.opts[0][2:]: option for option in options if option.opts[0].startswith("--")}


def read_defaults(command: click.Command, table: str, *, without: Collection[str]) -> dict[str, Any]:
    """Return the table's values as a `default_map` for the command. Raises CliError for a wrong key or value."""
    options = {name: option for name, option in long_options(command).items() if name not in without}
    for file in (folder / "pyproject.toml" for folder in (Path.cwd(), *Path.cwd().parents)):
        if found := _table_in(file, table):
            where, defaults = f"{display_path(file)}: [{table}]", {}
            for key, value in ((key.replace("_", "-"), value) for key, value in found.items()):
                option = _option_named(key, options, where)
                value = str(file.parent / os.path.expanduser(value)) if key in _PATHS and type(value) is str else value
                defaults[str(option.name)] = _as_typed(value, option, click.Context(command), f"{where} {key}")
            return defaults
    return {}


def _table_in(file: Path, table: str) -> dict[str, Any] | None:
    """Return the table's keys, less the table of `relight run` that may lie inside it."""
    try:
        text = file.read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return None
    if "relight" not in text:  # Then a run neither waits for the parser, nor fails for a file that is not its own.
        return None
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        found = tomllib.loads(text)
        for name in table.split("."):
            found = found[name]
    except tomllib.TOMLDecodeError as error:
        raise CliError(f"{display_path(file)} is not valid TOML: {reason(error)}") from error
    except (KeyError, TypeError):
        return None
    if not isinstance(found, dict):
        raise CliError(f"{display_path(file)}: {table} must be a table")
    return {key: value for key, value in found.items() if f"{table}.{key}" != OF_RUN}


def _option_named(key: str, options: Mapping[str, click.Option], where: str) -> click.Option:
    if key in options:
        return options[key]
    import difflib

    like = difflib.get_close_matches(key, options, 1)
    hint = f"Is it {like[0]}?" if like else f"It takes {', '.join(options)}."
    raise CliError(f"{where} has no setting {key}. {hint}")


def _as_typed(value: Any, option: click.Option, context: click.Context, where: str) -> str | bool | list[str]:
    """Return a value as the command line would give it, once the option's type has accepted it."""
    if option.is_flag and isinstance(value, bool):
        return value
    values = value if option.multiple and isinstance(value, list) else [value]
    if any(isinstance(item, bool | list | dict) for item in values):
        raise CliError(f"{where} must be {'a list of strings' if option.multiple else 'a string or a number'}")
    typed = list(map(str, values)) if option.multiple else str(value)
    try:
        option.type_cast_value(context, typed)
    except click.BadParameter as error:
        raise CliError(f"{where}: {error.message}") from error
    return typed
