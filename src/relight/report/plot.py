"""Charts of a run's steps, as SVG that needs no script, font or style sheet."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape

from relight.record.events.reader import RunState, read_run_state
from relight.record.folder import RunFolder
from relight.record.metrics import StepRow, merged, read_steps, recorded_ranks
from relight.util.errors import RecordError

_WIDTH, _HEIGHT = 720, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 20, 34, 26
_MAX_POINTS = 700
_MAX_MARKS = 200
_WIDEST_LINEAR_RANGE = 30
_LIMIT_IN_SIGHT = 2.5  # A limit further above the use than this would flatten the curves.
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_BLUE, _SKY, _ORANGE, _GREEN, _RED, _PINK = "#0072b2", "#56b4e9", "#e69f00", "#009e73", "#d55e00", "#cc79a7"
_MARKS = {
    "stopped": _RED,
    "restarted": _PINK,
    "resumed": _SKY,
    "rolled-back": "#8b5cf6",
    "skipped": _ORANGE,
    "split": _GREEN,
    "warned": "#888888",
}


@dataclass(frozen=True)
class _Mark:
    step: int
    action: str
    title: str


@dataclass(frozen=True)
class _Curve:
    name: str
    colour: str
    value: Callable[[StepRow], float]
    dashed: bool = False


@dataclass(frozen=True)
class _Chart:
    title: str
    curves: Sequence[_Curve]
    unit: float = 1
    from_zero: bool = True
    logarithmic: bool = False


def memory_svg(folder: RunFolder) -> str | None:
    """Plot the lowest rank's device and host memory over its steps. Returns None before the first step."""
    return _svg(folder, _memory_charts)


def steps_svgs(folder: RunFolder) -> list[str]:
    """Plot loss, learning rate, gradient norm, step time and memory, as far as they were recorded."""
    return [svg for charts in (_training_charts, _time_charts, _memory_charts) if (svg := _svg(folder, charts))]


def _training_charts(rows: list[StepRow]) -> list[_Chart]:
    return [
        _fitting_scale("Loss", lambda row: row.loss, rows, from_zero=False),
        _Chart("Learning rate", [_Curve("Learning rate", _BLUE, lambda row: row.learning_rate)]),
        _fitting_scale("Gradient norm", lambda row: row.gradient_norm, rows, from_zero=True),
    ]


def _time_charts(rows: list[StepRow]) -> list[_Chart]:
    return [_fitting_scale("Step time, ms", lambda row: 1000 * row.step_s, rows, from_zero=True)]


def _fitting_scale(title: str, value: Callable[[StepRow], float], rows: list[StepRow], *, from_zero: bool) -> _Chart:
    """Return a chart on a linear scale, or on a log scale where one spike would flatten the rest."""
    curves = [_Curve(title, _BLUE, value)]
    values = _values(curves, rows)
    if not values or not 0 < _WIDEST_LINEAR_RANGE * min(values) < max(values):
        return _Chart(title, curves, from_zero=from_zero)
    logarithm = _Curve(title, _BLUE, lambda row: math.log10(value(row)) if value(row) > 0 else math.nan)
    return _Chart(f"{title}, log scale", [logarithm], from_zero=False, logarithmic=True)


def _memory_charts(rows: list[StepRow]) -> list[_Chart]:
    device = [
        _Curve("peak", _ORANGE, lambda row: row.device_peak),
        _Curve("reserved", _SKY, lambda row: row.device_reserved),
        _Curve("allocated", _BLUE, lambda row: row.device_allocated),
    ]
    host = [_Curve("process", _BLUE, lambda row: row.host_process)]
    if any(row.host_workers > 0 for row in rows):
        host.append(_Curve("with workers", _GREEN, lambda row: row.host))
    return [
        _memory_chart("Device memory", device, lambda row: row.device_limit, rows),
        _memory_chart("Host memory", host, lambda row: row.host_limit, rows),
    ]


def _memory_chart(title: str, curves: list[_Curve], limit: Callable[[StepRow], float], rows: list[StepRow]) -> _Chart:
    highest = max(_values(curves, rows), default=0)
    unit, name = (2**30, "GiB") if highest >= 2**30 else (2**20, "MiB")
    if limit(rows[-1]) <= _LIMIT_IN_SIGHT * highest:
        curves = [*curves, _Curve("limit", _RED, limit, dashed=True)]
    return _Chart(f"{title}, {name}", curves, unit)


def _svg(folder: RunFolder, charts_of: Callable[[list[StepRow]], list[_Chart]]) -> str | None:
    try:
        rows = merged(read_steps(folder, min(recorded_ranks(folder), default=0)), _MAX_POINTS)
        marks = _marks_of(read_run_state(folder))
    except RecordError:
        return None
    charts = [chart for chart in charts_of(rows) if _values(chart.curves, rows)] if rows else []
    if not charts:
        return None
    height, label = _HEIGHT * len(charts), escape("; ".join(chart.title for chart in charts))
    panels = "".join(
        f'<g transform="translate(0 {position * _HEIGHT})">{_panel(chart, rows, marks)}</g>'
        for position, chart in enumerate(charts)
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}" role="img" '
        f'aria-label="{label}, by step" font-family="sans-serif" font-size="12" fill="currentColor" '
        f'style="max-width:100%">{panels}</svg>'
    )


def _values(curves: Sequence[_Curve], rows: list[StepRow]) -> list[float]:
    return [value for curve in curves for value in map(curve.value, rows) if abs(value) < 1e100]


def _marks_of(run_state: RunState) -> list[_Mark]:
    """Return the latest marks of each kind, so that many skips do not push out a resume."""
    marks = [_Mark(step, "resumed", f"resumed from step {step}") for step, _ in run_state.resumes]
    for each in run_state.incidents:
        if isinstance(each.step, int):
            marks.append(_Mark(each.step, each.action, f"{each.cause} at step {each.step}: {each.action}"))
    by_action = ([mark for mark in marks if mark.action == action] for action in reversed(_MARKS))
    return [mark for of_action in by_action for mark in of_action[-_MAX_MARKS:]]


def _panel(chart: _Chart, rows: list[StepRow], marks: list[_Mark]) -> str:
    values = [value / chart.unit for value in _values(chart.curves, rows)]
    levels = _ticks(0 if chart.from_zero else min(values), max(values), least_gap=chart.logarithmic)
    last_step = max([rows[-1].step, *(mark.step for mark in marks)])

    def x(step: float) -> float:
        return round(_LEFT + step / last_step * (_WIDTH - _LEFT - _RIGHT), 1)

    def y(value: float) -> float:
        return round(_HEIGHT - _BOTTOM - (value - levels[0]) / (levels[-1] - levels[0]) * (_HEIGHT - _TOP - _BOTTOM), 1)

    parts = [f'<text x="{_LEFT}" y="20" font-weight="bold">{escape(chart.title)}</text>']
    for level in levels:
        parts.append(f'<path d="M{_LEFT} {y(level)}H{_WIDTH - _RIGHT}" stroke="currentColor" opacity=".15"/>')
        label = f"{10.0**level if chart.logarithmic else level:.6g}"
        parts.append(f'<text x="{_LEFT - 6}" y="{y(level) + 4}" text-anchor="end">{label}</text>')
    for step in _ticks(0, last_step, least_gap=1):
        if step <= last_step:
            label = f"{int(step):,}" if step else "step 0"
            parts.append(f'<text x="{x(step)}" y="{_HEIGHT - 9}" text-anchor="middle">{label}</text>')
    for mark in marks:
        parts.append(
            f'<path d="M{x(mark.step)} {_TOP}V{_HEIGHT - _BOTTOM}" stroke="{_MARKS[mark.action]}" '
            f'stroke-width="1.5" stroke-dasharray="2 3" data-action="{mark.action}">'
            f"<title>{escape(mark.title)}</title></path>"
        )
    for curve in chart.curves:
        points = [f"{x(row.step)} {y(curve.value(row) / chart.unit)}" for row in rows if _values([curve], [row])]
        dashes = ' stroke-dasharray="6 4"' if curve.dashed else ""
        style = f'fill="none" stroke="{curve.colour}" stroke-width="1.8" stroke-linejoin="round" stroke-linecap="round"'
        if points:
            parts.append(f'<path d="M{"L".join(points)}h0" {style}{dashes}/>')
    keys = [(f"— {curve.name}", curve.colour) for curve in chart.curves if len(chart.curves) > 1]
    keys += [(f"¦ {action}", _MARKS[action]) for action in dict.fromkeys(mark.action for mark in marks)]
    return "".join(parts) + _legend(keys)


def _legend(keys: list[tuple[str, str]]) -> str:
    spans = (f'<tspan dx="10" fill="{colour}" font-weight="bold">{key[0]}</tspan>{key[1:]}' for key, colour in keys)
    return f'<text x="{_WIDTH - _RIGHT}" y="20" text-anchor="end">{"".join(spans)}</text>'


def _ticks(low: float, high: float, *, least_gap: float) -> list[float]:
    """Return round numbers that enclose the range."""
    span = max(high - low, abs(high) * 1e-2) or 1
    power = 10 ** math.floor(math.log10(max(span, 1e-100) / 5))
    gap = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power * 5 >= span)
    gap = max(gap, least_gap)
    first = math.floor(low / gap)
    return [number * gap for number in range(first, max(math.ceil(high / gap), first + 1) + 1)]
