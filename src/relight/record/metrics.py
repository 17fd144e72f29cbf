"""Each rank's record of its steps: time, loss and memory. docs/formats.md describes the file."""

import contextlib
import itertools
import json
import math
import os
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from relight.record.folder import RunFolder
from relight.util.descriptors import Descriptor
from relight.util.errors import RecordError, reason
from relight.util.files import open_to_read, replace_file

FORMAT = 1
_FIRST_COLUMNS = 14
_MAX_ROWS = 7168
_RECENT_ROWS = 1024  # These are never merged.
_MERGED_ROWS = 2048
_MAX_FILE_BYTES = 16 << 20
_ROWS_FOR_RATE = 50
_ROWS_FOR_TREND = 512
_MIN_ROWS_FOR_TREND = 8


class StepRow(NamedTuple):
    """The figures of a step, or of several that were merged. Memory is in bytes, and what is unknown is NaN."""

    step: float  # steps passed
    steps: float = 1  # how many of them the row stands for
    time: float = math.nan
    step_s: float = math.nan
    loss: float = math.nan
    device_allocated: float = math.nan
    device_reserved: float = math.nan
    device_peak: float = math.nan
    device_limit: float = math.nan  # what this process can reach: the card, less what others hold
    host_process: float = math.nan
    host_workers: float = math.nan
    host_limit: float = math.nan  # the cgroup's, or else the machine's memory
    cgroup_used: float = math.nan
    cgroup_cache: float = math.nan
    learning_rate: float = math.nan  # of the leading optimizer's first group
    samples: float = math.nan  # a hash of the latest batch's indices
    gradient_norm: float = math.nan  # over the gradients that the leading optimizer was given, after any clipping

    @property
    def host(self) -> float:
        return self.host_process + (known(self.host_workers) or 0)


_ROW = struct.Struct(f"<{len(StepRow._fields)}d")
_HEADER = json.dumps({"format": FORMAT, "columns": StepRow._fields}).encode() + b"\n"


@dataclass(frozen=True, kw_only=True)
class RankMetrics:
    """A rank's latest figures, for status displays. What is unknown is None."""

    rank: int
    step: int
    time: float | None  # of that step
    steps_per_s: float | None
    loss: float | None
    host_bytes: int | None  # with its workers
    host_limit_bytes: int | None
    host_bytes_per_step: float | None
    device_bytes: int | None
    device_peak_bytes: int | None
    device_limit_bytes: int | None
    device_bytes_per_step: float | None


class StepWriter:
    """Appends rows, and merges old ones so that the file stays under 1 MB. Raises OSError or RecordError."""

    def __init__(self, folder: RunFolder, rank: int) -> None:
        self.folder, self._rank = folder, rank
        self._file: Descriptor | None = None
        self._rows, self._next_step = 0, 0.0

    def add(self, row: StepRow) -> None:
        self._next_step = row.step
        if self._file is None or self._rows >= _MAX_ROWS:
            self.close()
            self._file = Descriptor(self._rewrite(), self._rewrite, follow_name=True)
        descriptor = self._file.fileno()
        self._rows += 1
        if os.write(descriptor, _ROW.pack(*row)) < _ROW.size:
            self.close()  # The next rewrite drops the torn row.

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None

    def _rewrite(self) -> int:
        """Replace the file by its merged rows before the next step, and return a descriptor for appending."""
        rows = [row for row in read_steps(self.folder, self._rank) if row.step < self._next_step]
        if len(rows) > _MERGED_ROWS + _RECENT_ROWS:
            rows = merged(rows[:-_RECENT_ROWS], _MERGED_ROWS) + rows[-_RECENT_ROWS:]
        replace_file(
            path := self.folder.step_record(self._rank), _HEADER + b"".join(itertools.starmap(_ROW.pack, rows))
        )
        self._rows = len(rows)
        return os.open(path, os.O_WRONLY | os.O_APPEND)


def rank_of_record(path: str | Path) -> int | None:
    """Return the rank in the name of a step record, or None for any other file."""
    match = re.fullmatch(r"steps-([0-9]{1,9})\.bin", os.path.basename(path))
    return int(match[1]) if match else None


def recorded_ranks(folder: RunFolder) -> list[int]:
    return sorted(rank for path in folder.path.glob("steps-*.bin") if (rank := rank_of_record(path)) is not None)


def latest_figures(folder: RunFolder) -> list[RankMetrics]:
    """Return the figures of each rank that has taken a step and whose record can be read."""
    found = []
    for rank in recorded_ranks(folder):
        with contextlib.suppress(RecordError):
            if rows := read_steps(folder, rank):
                found.append(_latest(rank, rows))
    return found


def merged(rows: Sequence[StepRow], most: int) -> list[StepRow]:
    """Merge the rows down to at most `most`. Each spans a power of two, so that merging again never splits one."""
    span = 1
    while rows and rows[-1].step > span * most:
        span *= 2
    return [_merge(list(group)) for _, group in itertools.groupby(rows, lambda row: (row.step - 1) // span)]


def known(value: float) -> float | None:
    return value if math.isfinite(value) else None


def read_steps(folder: RunFolder, rank: int = 0) -> list[StepRow]:
    """Return a rank's rows in order. Of a step that was taken again after a restart, only the last row is kept.

    Raises RecordError if the file cannot be read or has a later format.
    """
    try:
        with open_to_read(path := folder.step_record(rank), _MAX_FILE_BYTES) as file:
            header, _, content = file.read().partition(b"\n")
    except FileNotFoundError:
        return []
    except OSError as error:
        raise RecordError(f"cannot read {path}: {reason(error)}") from error
    try:
        fields = json.loads(header)
        version, columns = int(fields["format"]), list(fields["columns"])
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return []  # A machine that goes down can leave the file empty.
    if version > FORMAT:
        raise RecordError(f"{path} has format {version}, and this relight reads up to {FORMAT}: upgrade relight")
    shared = min(len(columns), len(StepRow._fields))  # Columns have been added, and more may be.
    if shared < _FIRST_COLUMNS or tuple(columns[:shared]) != StepRow._fields[:shared]:
        return []
    layout = struct.Struct(f"<{shared}d{8 * (len(columns) - shared)}x")
    rows: list[StepRow] = []
    for row in itertools.starmap(StepRow, layout.iter_unpack(content[: len(content) // layout.size * layout.size])):
        if 1 <= row.steps <= row.step < 2**53:
            while rows and rows[-1].step >= row.step:
                rows.pop()
            rows.append(row)
    return rows


def _merge(rows: list[StepRow]) -> StepRow:
    """Merge rows into one, with the means of step time, loss and gradient norm, and the highest memory."""
    if len(rows) == 1:
        return rows[0]
    step, steps, time, step_s, loss, *memory, rate, _, norm = zip(*rows, strict=True)
    highest = (max(filter(math.isfinite, column), default=math.nan) for column in memory)
    means = _mean(step_s, steps), _mean(loss, steps)
    return StepRow._make([step[-1], sum(steps), time[-1], *means, *highest, rate[-1], math.nan, _mean(norm, steps)])


def _mean(values: Sequence[float], weights: Sequence[float]) -> float:
    pairs = [(value, weight) for value, weight in zip(values, weights, strict=True) if math.isfinite(value)]
    return sum(value * weight for value, weight in pairs) / sum(weight for _, weight in pairs) if pairs else math.nan


def _latest(rank: int, rows: list[StepRow]) -> RankMetrics:
    last, recent, longer = rows[-1], rows[-_ROWS_FOR_RATE:], rows[-_ROWS_FOR_TREND:]
    step_s = _mean([row.step_s for row in recent], [row.steps for row in recent])
    return RankMetrics(
        rank=rank,
        step=int(last.step),
        time=known(last.time),
        steps_per_s=1 / step_s if step_s > 0 else None,
        loss=known(last.loss),
        host_bytes=_bytes(last.host),
        host_limit_bytes=_bytes(last.host_limit),
        host_bytes_per_step=_trend([(row.host, row.step) for row in longer]),
        device_bytes=_bytes(last.device_allocated),
        device_peak_bytes=_bytes(last.device_peak),
        device_limit_bytes=_bytes(last.device_limit),
        device_bytes_per_step=_trend([(row.device_allocated, row.step) for row in longer]),
    )


def _bytes(value: float) -> int | None:
    return int(value) if math.isfinite(value) else None


def _trend(points: list[tuple[float, float]]) -> float | None:
    """Return the growth in bytes a step, from points of (bytes, step).

    It is taken between the lowest points of the last two thirds, which leaves out warm-up and single swings.
    """
    points = [point for point in points if math.isfinite(point[0])]
    if len(points) < _MIN_ROWS_FOR_TREND:
        return None
    third = len(points) // 3
    earlier, later = points[-2 * third : -third], points[-third:]
    return (min(later)[0] - min(earlier)[0]) / (later[0][1] - earlier[0][1])
