"""Taking the program's own output out of the records of a log collector: JSON lines and CSV."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

# The names that collectors and structured loggers give to the text of a record, in JSON and in a CSV header.
_MESSAGE = r"(?i)[@_]?(?:log|message|msg|text|textPayload|line|content|body|event|raw|LogEntry|LogMessage)"
_EXCEPTION = r"(?i)(?:error\.)?(?:exc_info|exc_text|exception|traceback|stack(?:_?trace|_info)?|error)"
_PROSE = r"\n|[A-Za-z]:? [A-Za-z]+ [A-Za-z]"  # Any other field that has a sentence may hold the error.
_LEVEL = r"(?i)level|levelname|severity"
_SURE_COLUMN = r"(?i)time|date|^@?message$"  # A line of a plain log may have commas and the word "text" too.
_COLUMN_NAME = r"[\w@.() \[\]-]{0,30}"
_MAX_FIELD_CHARACTERS = 1 << 20
_TITLE_LINES = 3  # that may stand above a CSV header


def json_message(line: str) -> str | None:
    """Return the text that a JSON record carries, or None if the line is anything else, such as a record of metrics."""
    line = line.strip().removesuffix(",")
    if not line.startswith(('{"', '{ "', '[{"', '"')):
        return None
    try:
        texts = list(_texts(json.loads(f"{{{line}}}" if line.startswith('"') else line)))  # one line of indented JSON
    except (ValueError, RecursionError):
        return None
    return "\n".join(texts) if texts else None


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, dict):
        level = next((str(value[key]).upper() for key in value if re.fullmatch(_LEVEL, key)), "")
        for key, item in value.items():
            if not isinstance(item, str):
                yield from _texts(item)
            elif re.fullmatch(_MESSAGE, key):
                yield ("[WARNING] " if level.startswith("WARN") else "") + item.removesuffix("\n")
            elif re.fullmatch(_EXCEPTION, key) or re.search(_PROSE, item):
                yield item.removesuffix("\n")


def csv_layout(start: str) -> tuple[str, int] | None:
    """Return the delimiter and the column of the messages, if the text starts like a log that was exported as CSV."""
    for header in start.replace("\0", "").splitlines()[: _TITLE_LINES + 1]:
        for delimiter in ",;\t":
            names = [name.strip() for name in next(csv.reader([header], delimiter=delimiter), [])]
            columns = [index for index, name in enumerate(names) if re.fullmatch(_MESSAGE, name)]
            is_header = len(names) > 1 and all(re.fullmatch(_COLUMN_NAME, name) for name in names)
            if columns and is_header and any(re.search(_SURE_COLUMN, name) for name in names):
                return delimiter, next((index for index in columns if "message" in names[index].lower()), columns[-1])
    return None


def csv_messages(blocks: Iterable[str], delimiter: str, column: int) -> Iterator[str]:
    """Yield each row's message, and its fields of several lines. Blocks must end with a line. Raises `csv.Error`."""
    csv.field_size_limit(_MAX_FIELD_CHARACTERS)
    lines = (line for block in blocks for line in block.replace("\0", "").splitlines(keepends=True))
    for row in csv.reader(lines, delimiter=delimiter):
        if column < len(row):
            texts = [field for index, field in enumerate(row) if index == column or "\n" in field]
            yield "\n".join(texts) + "\n"
        else:
            yield delimiter.join(row) + "\n"
