"""Reading the tables, and the dotted numbers that fill them."""

import csv
import re
from functools import cache
from pathlib import Path

Numbers = tuple[int, ...]  # a release, a driver, a CUDA version or a compute capability

DATA = Path(__file__).with_name("data")


@cache
def rows(table: str) -> tuple[dict[str, str], ...]:
    with open(DATA / f"{table}.csv", encoding="utf-8", newline="") as file:
        return tuple(csv.DictReader(file))


def numbers(text: str) -> Numbers:
    """Return the leading numbers of a version: (2, 1, 0) for "2.1.0a0+git". Empty if there are none."""
    found = re.match(r"\d{1,9}(\.\d{1,9})*", text)
    return tuple(map(int, found[0].split("."))) if found else ()


def dotted(version: Numbers) -> str:
    return ".".join(map(str, version))


def digits_as_version(digits: str) -> Numbers:
    """Return (12, 0) for the digits of sm_120, and (9, 2) for those of cu92: the last digit is the minor."""
    return divmod(int(digits), 10)


def cuda_of_tag(version: str) -> Numbers:
    """Return the CUDA version that "2.6.0+cu124" or "cu124" names. Empty if it names none."""
    found = re.search(r"(?:^|\+)cu(\d{2,3})(?!\d)", version)
    return digits_as_version(found[1]) if found else ()


def tag_of_cuda(cuda: Numbers) -> str:
    return "cu" + "".join(map(str, cuda))
