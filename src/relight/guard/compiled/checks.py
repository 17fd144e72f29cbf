"""The checks of a compiled graph: how its code describes them, and what their results mean."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from relight.attribution import ranges
from relight.attribution.ranges import Number, ValidRange
from relight.attribution.violation import OpContext, Violation
from relight.guard.compiled.sites import GraphSites

FINE = -(2**63)  # the result of a check that no value has failed
_KINDS = {"index": ranges.INDEX, "label": ranges.LABEL, "assertion": ranges.ASSERTION}
_MAX_POSITIONS = 1 << 24


class Description(NamedTuple):
    """What is known of one check when the graph is compiled. It is cached with the code, so it names no line."""

    kind: str
    op: str
    node: str  # in dynamo's graph
    negative: int = 0  # whether indices may count from the end
    counts: int = 0  # whether the indices are an `arange`
    dimension: int | None = None
    ignored: int | None = None

    def __str__(self) -> str:
        return ",".join("" if field is None else str(field) for field in self)

    def range_for(self, size: int) -> ValidRange:
        if self.kind == "assertion":
            return ValidRange(ranges.ASSERTION, 1, 1)
        return ValidRange(_KINDS[self.kind], -size * self.negative, size - 1, size, self.ignored, self.dimension)


@functools.cache
def parse(descriptions: str) -> list[Description]:
    rows = (word.split(",") for word in descriptions.split())
    return [Description(*row[:3], *(int(field) if field else None for field in row[3:])) for row in rows]  # type: ignore[arg-type]


@dataclass(slots=True)
class GraphChecks:
    """The results of one run of a graph: for each check `FINE`, or the greatest value that has failed it."""

    context: OpContext
    results: Tensor
    sites: GraphSites
    descriptions: str
    sizes: Sequence[int]

    @property
    def tensors(self) -> tuple[Tensor]:
        return (self.results,)

    def failures(self) -> Tensor:
        return self.results != FINE

    def violation(self, numbers: Iterator[Number]) -> Violation | None:
        values = [next(numbers) for _ in self.sizes]
        for description, size, value in zip(parse(self.descriptions), self.sizes, values, strict=True):
            if value != FINE:
                site = self.sites.within(self.context.site, description.node)
                is_count = description.counts and 0 < value < _MAX_POSITIONS
                given = torch.arange(int(value) + 1, device="cpu") if is_count else None
                context = self.context._replace(op=description.op, site=site)
                return Violation(context, description.range_for(size), value, given)
        return None
