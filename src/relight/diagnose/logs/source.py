"""Reading a log or a notebook from a stream, a block at a time."""

import itertools
import json
import re
from collections.abc import Iterator
from html.parser import HTMLParser
from typing import IO, Any

from relight.diagnose.text import decode, is_binary

BLOCK_SIZE = 16 << 10
_ARCHIVES = {
    b"\x1f\x8b": "is compressed with gzip: try `zcat FILE | relight explain -`",
    b"\xfd7zXZ": "is compressed with xz: try `xzcat FILE | relight explain -`",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd: try `zstdcat FILE | relight explain -`",
    b"PK\x03\x04": "is binary (a zip archive or a checkpoint), not a text log",
}


class UnreadableLog(Exception):
    """The input is not a log. The message goes after the input's name."""


def read_text(stream: IO[bytes]) -> tuple[Iterator[str], bool]:
    """Return the text in blocks, and whether it is the outputs of a notebook. Raises `UnreadableLog`."""
    head = stream.read(BLOCK_SIZE)
    for magic, complaint in _ARCHIVES.items():
        if head.startswith(magic):
            raise UnreadableLog(complaint)
    blocks = decode(head, iter(lambda: stream.read(BLOCK_SIZE), b""))
    first = next(blocks, "")
    if is_binary(first):
        raise UnreadableLog("is binary, not a text log")
    text = itertools.chain([first], blocks)
    if re.match(r'\s*\{\s*"(cells|nbformat\w*|metadata)"\s*:', first) and re.search(r'"(cells|nbformat)"\s*:', first):
        return in_blocks(_notebook_outputs("".join(text))), True
    return text, False


def in_blocks(text: str) -> Iterator[str]:
    return (text[start : start + BLOCK_SIZE] for start in range(0, len(text), BLOCK_SIZE))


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
