"""Lays out a line chart: axes, ticks, and paths thinned to what a screen can show.

Positions are percentages of the plot. So the template can stretch the lines to any width and leave the text as it is.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from stoker.messages import count
from stoker.report.logs import Array

GRID = 1000  # the paths' coordinates run from 0 to this
_MAX_DOTS = 60
_LARGEST = 1e30  # anything larger is as good as infinite, and is drawn here


@dataclass(frozen=True)
class Line:
    """A series in the units of its data."""

    x: Array
    y: Array
    style: str  # CSS classes
    label: str = ""
    dots: bool = False
    colour: str = ""  # for a line whose style gives none


@dataclass(frozen=True)
class Mark:
    """A vertical line at an event."""

    x: float
    style: str
    label: str


@dataclass(frozen=True)
class Trace:
    """A line as it is drawn: an SVG path, and dots."""

    line: Line
    path: str
    dots: list[tuple[float, float, str]]  # x, y, and what hovering shows


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    x_label: str
    traces: list[Trace] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    x_ticks: list[tuple[float, str]] = field(default_factory=list)
    y_ticks: list[tuple[float, str]] = field(default_factory=list)


class Axis:
    def __init__(self, low: float, high: float, log: bool = False, margin: float = 0.0) -> None:
        self.log = log
        if log:
            low, high = math.log10(low), math.log10(high)
        is_flat = high - low <= 1e-3 * abs(high)
        padding = (0.05 * abs(high) or 1.0) if is_flat else margin * (high - low)
        self.low = low - padding
        self.high = high + padding
        if not log and low >= 0:
            self.low = max(0.0, self.low)

    def percent(self, values: Array) -> Array:
        return 100 * ((np.log10(values) if self.log else values) - self.low) / (self.high - self.low)

    def ticks(self, whole: bool = False) -> list[tuple[float, str]]:
        values = self._decades() if self.log else self._multiples(whole)
        return list(zip(self.percent(np.array(values)).round(2).tolist(), _labels(values), strict=True))

    def _multiples(self, whole: bool) -> list[float]:
        span = self.high - self.low
        unit = 10.0 ** math.floor(math.log10(span / 6))
        gap = next(unit * factor for factor in (1, 2, 5, 10, 20) if span / (unit * factor) <= 6)
        if whole:
            gap = max(gap, 1)
        return [gap * index for index in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]

    def _decades(self) -> list[float]:
        span = self.high - self.low
        powers = range(math.floor(self.low), math.ceil(self.high) + 1, math.ceil(span / 6))
        if span < 2.2:
            factors = [1, 2, 5]
        elif span < 3.2:
            factors = [1, 3]
        else:
            factors = [1]
        values = [factor * 10.0**power for power in powers for factor in factors]
        return [value for value in values if self.low <= math.log10(value) <= self.high]


def _labels(values: Sequence[float]) -> list[str]:
    """Write the ticks with the fewest digits that are exact."""

    def label(value: float) -> str:
        if 1e3 <= value < 1e15 and max(values) >= 1e4:
            unit = count(value)[-1]
            return f"{value / 1000 ** ('kMBT'.index(unit) + 1):.6g}{unit}"
        if value and not 1e-3 <= abs(value) < 1e15:
            digits, power = f"{value:.5e}".split("e")
            return f"{float(digits):g}e{int(power)}"
        return f"{value:.7g}"

    return [label(value) for value in values]


def thin(y: Array, buckets: int) -> np.ndarray:
    """Return the indices of each bucket's lowest and highest value, so that no spike is lost, and of the two ends.

    A bucket with nothing finite gives one of its NaNs, which keeps the gap in the line.
    """
    if len(y) <= 2 * buckets:
        return np.arange(len(y))
    size = math.ceil(len(y) / buckets)
    rows = np.append(y, np.full(-len(y) % size, np.nan)).reshape(-1, size)
    starts = np.arange(len(rows)) * size
    lowest = np.where(np.isnan(rows), np.inf, rows).argmin(1)
    highest = np.where(np.isnan(rows), -np.inf, rows).argmax(1)
    return np.unique(np.concatenate([starts + lowest, starts + highest, [0, len(y) - 1]]))


def smooth(x: Array, y: Array, points: int = 80) -> tuple[Array, Array]:
    """Return medians of runs of neighbours. The first runs are short, because a loss falls fast at first."""
    x, y = x[np.isfinite(y)], y[np.isfinite(y)]
    starts = [0]
    while starts[-1] < len(y):
        starts.append(starts[-1] + 1 + min(starts[-1] // 4, len(y) // points))
    xs, ys = (np.array([np.median(run) for run in np.split(each, starts[1:-1]) if len(run)]) for each in (x, y))
    return xs, ys


def _path(x: Array, y: Array) -> str:
    """Each stretch begins with a segment of no length, so that a lone point shows as a dot."""
    parts = []
    drawing = False
    for across, down in zip((x * GRID / 100).round(1).tolist(), (y * GRID / 100).round().tolist(), strict=True):
        if math.isfinite(down):
            parts.append(f" {across:g},{down:g}" if drawing else f"M{across:g},{down:g}L{across:g},{down:g}")
        drawing = math.isfinite(down)
    return "".join(parts)


def chart(
    title: str,
    lines: Sequence[Line],
    x_label: str,
    *,
    note: str = "",
    marks: Sequence[Mark] = (),
    x_range: tuple[float, float] | None = None,
    from_zero: bool = False,
    buckets: int = 500,
) -> Chart:
    """Unless it starts from zero, the scale is logarithmic where the values span more than a factor of 8."""
    points = [_points(line, buckets) for line in lines]
    all_x = np.concatenate([[], *(x for x, _ in points)])
    all_y = np.concatenate([[], *(y[np.isfinite(y)] for _, y in points)])
    if not len(all_y):
        return Chart(title, note, x_label)

    positive = all_y[all_y > 0]
    log = bool(not from_zero and all_y.min() >= 0 and len(positive) and positive.max() > 8 * positive.min())
    lowest = positive.min() if log else all_y.min()
    y_axis = Axis(min(lowest, 0) if from_zero else lowest, all_y.max(), log, margin=0.06)
    first, last = x_range or (0.0, 0.0)
    x_axis = Axis(first, max(last, all_x.max(), *(mark.x for mark in marks)))

    traces = []
    for line, (x, y) in zip(lines, points, strict=True):
        left = x_axis.percent(x)
        # A size of exactly zero, as a new layer's can be, is a gap on a logarithmic scale.
        top = 100 - y_axis.percent(np.where(y > 0, y, np.nan) if log else y)
        visible = np.flatnonzero(np.isfinite(top))
        dots = []
        if line.dots and len(x) <= _MAX_DOTS:
            dots = [(round(left[i], 2), round(top[i], 2), f"{line.label}: {y[i]:.5g} at {x[i]:,.0f}") for i in visible]
        if len(visible):
            traces.append(Trace(line, _path(left, top), dots))
    places = x_axis.percent(np.array([mark.x for mark in marks])).round(1).tolist()
    distinct = {(x, mark.style): Mark(x, mark.style, mark.label) for x, mark in zip(places, marks, strict=True)}
    y_ticks = [(round(100 - place, 2), label) for place, label in y_axis.ticks()]
    if log:
        note = f"{note} · log scale" if note else "log scale"
    return Chart(title, note, x_label, traces, list(distinct.values()), x_axis.ticks(whole=True), y_ticks)


def _points(line: Line, buckets: int) -> tuple[Array, Array]:
    """Return the points to draw, with NaN for a value that is not finite."""
    placed = np.isfinite(line.x)
    y = np.where(np.isfinite(line.y), line.y.clip(-_LARGEST, _LARGEST), np.nan)[placed]
    kept = thin(y, buckets)
    return line.x[placed][kept], y[kept]
