"""The outline of a sample: its containers and shapes, in which the samples of a batch have to agree."""

import numbers
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor

from relight.util.format import counted, listed, with_article

Outline = dict[str, str]  # a description of each part, by its subscript, such as '[0]["mask"]'

_MAX_DEPTH = 3
_MAX_MEMBERS = 32


class Difference(NamedTuple):
    """A part in which the samples of a batch differ."""

    part: str
    descriptions: dict[int, str]  # by row, for the samples that have this part

    @property
    def usual(self) -> str | None:
        """The description that most of the samples share, if there is one."""
        description, count = Counter(self.descriptions.values()).most_common(1)[0]
        return description if 2 * count > len(self.descriptions) else None

    @property
    def odd_rows(self) -> list[int]:
        usual = self.usual
        return [row for row, description in self.descriptions.items() if usual and description != usual]


def outline_of(sample: object) -> Outline:
    return dict(_parts(sample, "", 0))


def differences(outlines: Sequence[Outline]) -> list[Difference]:
    """Return the parts in which the samples differ, a container before its members."""
    parts = dict.fromkeys(part for outline in outlines for part in outline)
    found = [Difference(part, {row: of[part] for row, of in enumerate(outlines) if part in of}) for part in parts]
    return [difference for difference in found if len(set(difference.descriptions.values())) > 1]


def _parts(value: Any, subscript: str, depth: int) -> Iterator[tuple[str, str]]:
    yield subscript, _described(value)
    members = (
        value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, (list, tuple)) else ()
    )
    for key, member in islice(members, _MAX_MEMBERS if depth < _MAX_DEPTH else 0):
        yield from _parts(member, f"{subscript}[{key!r}]", depth + 1)


def _described(value: Any) -> str:
    if value is None:
        return "None"
    if isinstance(value, numbers.Number):
        return "a number"
    if isinstance(value, Mapping):
        return f"a dict with the keys {listed(sorted(map(repr, value)))}" if value else "an empty dict"
    if isinstance(value, (list, tuple)):
        return f"a sequence of {counted(len(value), 'item')}"
    if isinstance(getattr(value, "shape", None), tuple):
        return f"{'a tensor' if isinstance(value, Tensor) else 'an array'} of shape {tuple(value.shape)}"
    return with_article(type(value).__name__)
