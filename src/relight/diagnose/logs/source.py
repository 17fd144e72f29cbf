"""Reading a log or a notebook from a stream, a block at a time."""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from html.parser import HTMLParser
from typing import IO, Any

from relight.diagnose.logs.records import csv_layout, csv_messages
from relight.diagnose.text import decode, is_binary

BLOCK_SIZE = 16 << 10


class UnreadableLog(Exception):
    """The input is not a log. The message goes after the input's name."""


def read_text(stream: IO[bytes]) -> tuple[Iterator[str], bool]:
    """Return the text in blocks, and whether it is the outputs of a notebook. Raises `UnreadableLog`."""
    data = _decompressed(stream)
    head = next(data, b"")
    if head.startswith(b"PK\x03\x04"):
        raise UnreadableLog("is a zip archive or a checkpoint: for an archive, try `unzip -p FILE | relight explain -`")
    blocks = decode(head, data)
    first = next(blocks, "")
    if is_binary(first):
        raise UnreadableLog("is binary, not a text log")
    text = itertools.chain([first], blocks)
    if _is_notebook(first):
        return in_blocks(_notebook_outputs("".join(text))), True
    if layout := csv_layout(first):
        return _csv_blocks(csv_messages(ending_with_lines(text), *layout)), False
    return text, False


def in_blocks(text: str) -> Iterator[str]:
    return (text[start : start + BLOCK_SIZE] for start in range(0, len(text), BLOCK_SIZE))


def ending_with_lines(blocks: Iterable[str]) -> Iterator[str]:
    """Yield the same text in blocks that end with a line, unless the line is longer than a block."""
    unfinished = ""
    for block in itertools.chain(blocks, [""]):
        end = block.rfind("\n") + 1 or len(block)
        yield unfinished + block[:end]
        unfinished = block[end:]


def _decompressed(stream: IO[bytes]) -> Iterator[bytes]:
    from xopen import xopen  # the supervisor explains text only, and does not pay for loading it

    opened = xopen(stream, "rb", threads=0)
    try:
        yield from iter(lambda: opened.read(BLOCK_SIZE), b"")
    except Exception as error:  # Each codec has errors of its own.
        if opened is stream:
            raise
        raise UnreadableLog(f"is a damaged compressed file ({error}): unpack what is left, and explain that") from error


def _csv_blocks(messages: Iterator[str]) -> Iterator[str]:
    block = ""
    try:
        for message in messages:
            block += message
            while len(block) >= BLOCK_SIZE:
                yield block[:BLOCK_SIZE]
                block = block[BLOCK_SIZE:]
    except csv.Error as error:
        raise UnreadableLog(f"is damaged CSV ({error}): look for a quote that is not closed") from error
    yield block


def _is_notebook(start: str) -> bool:
    """Return whether the text starts with a notebook's key, and is not a log of one JSON record on each line."""
    return bool(re.match(r'\s*\{\s*"(cells|nbformat\w*|metadata)"\s*:', start)) and bool(
        re.search(r'"(cells|nbformat)"\s*:', start) or not re.match(r"\s*\{.*\}\s*$", start, re.MULTILINE)
    )


def _notebook_outputs(source: str) -> str:
    """Return the outputs of a notebook's cells, in the order in which they ran."""
    try:
        cells = sorted(json.loads(source)["cells"], key=lambda cell: cell.get("execution_count") or 0)
        return "\n".join(_output_text(output) for cell in cells for output in cell.get("outputs") or ())
    except json.JSONDecodeError as error:
        raise UnreadableLog(f"is a damaged notebook: its JSON breaks at line {error.lineno}") from error
    except (AttributeError, KeyError, TypeError, RecursionError) as error:
        raise UnreadableLog("is not a notebook of format 4: open it in Jupyter and save it again") from error


def _output_text(output: dict[str, Any]) -> str:
    if output.get("output_type") == "error":
        traceback = "\n".join(output.get("traceback") or ())
        name, value = output.get("ename") or "Error", output.get("evalue") or ""
        return traceback if traceback and value in traceback else f"{traceback}\n{name}: {value}"
    data = output.get("data", {})
    plain = "".join(output.get("text") or data.get("text/plain") or "")
    # Beside HTML, the plain form may be a mere stand-in, such as "<IPython.core.display.HTML object>".
    if "text/html" in data and re.fullmatch(r"\s*(<[^\n]*>)?\s*", plain):
        return _html_text("".join(data["text/html"]))
    return plain


def _html_text(source: str) -> str:
    parser = _TextOfHtml()
    parser.feed(source)
    parser.close()
    return "".join(parser.pieces)


class _TextOfHtml(HTMLParser):
    """Collects the text that a browser would show, with a line for each block."""

    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []

    def handle_starttag(self, tag: str, attrs: object) -> None:
        if tag in ("br", "p", "div", "pre", "tr", "li"):
            self.pieces.append("\n")

    def handle_data(self, data: str) -> None:
        if not self.cdata_elem:  # a script or a style
            self.pieces.append(data.replace("\xa0", " "))
