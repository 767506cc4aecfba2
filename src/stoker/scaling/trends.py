"""`stoker trends`: growth in orders of magnitude a year, by era (Sevilla et al. 2022), from Epoch AI's tables."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from stoker.corpus import Source
from stoker.errors import StokerError
from stoker.messages import log, plural
from stoker.scaling.regression import interval
from stoker.scaling.sheet import Array, Sheet

DEEP_LEARNING = 2010  # the year in which its era begins
_FEWEST, _RESAMPLES = 5, 1000
_DATES = ["publication date", "release date", "date", "year", "released", "published"]
_RATE = ["max performance", "FLOP/s", "performance"]
# Each quantity's usual columns, and those of its divisor.
_QUANTITIES: dict[str, tuple[list[str], list[str]]] = {
    "compute": (["training compute", "compute", "flop", "training flop", "training flops"], []),
    "parameters": (["parameters", "params", "model size"], []),
    "data": (["training dataset size", "dataset size", "tokens", "training tokens", "data"], []),
    "cost": (["training compute cost", "training cost", "cost"], []),
    "FLOP/s": (_RATE, []),
    "FLOP/s per dollar": (_RATE, ["release price", "price"]),
    "FLOP/s per watt": (_RATE, ["TDP", "power", "watts"]),
    "memory": (["memory"], []),
    "bandwidth": (["memory bandwidth", "bandwidth"], []),
}


class Trend(NamedTuple):
    era: str
    first: float  # the years of the first and the last point
    last: float
    points: int
    slope: float  # orders of magnitude a year
    interval: tuple[float, float]
    intercept: float

    @property
    def doubling_months(self) -> float | None:
        return 12 * math.log10(2) / self.slope if self.interval[0] > 0 else None


class Series(NamedTuple):
    column: str  # or one over another
    years: Array
    values: Array
    trends: list[Trend]


@dataclass(frozen=True)
class Trends:
    series: dict[str, Series]
    warnings: list[str]

    def as_json(self) -> dict[str, Any]:
        rows = [
            {"quantity": name, "column": series.column, "era": each.era, "points": each.points}
            | {"orders_of_magnitude_per_year": each.slope}
            | {"interval": each.interval, "factor_per_year": 10**each.slope, "doubling_months": each.doubling_months}
            for name, series in self.series.items()
            for each in series.trends
        ]
        return {"trends": rows, "warnings": self.warnings}

    def as_text(self) -> str:
        width = max(map(len, self.series)) + 2
        lines = [f"{'':<{width}}{'era':<14}{'points':>6}  {'orders of magnitude a year':<28}{'a year':<8}doubles in"]
        for name, series in self.series.items():
            for each in series.trends:
                slope = "{:.2f} ({:.2f} to {:.2f})".format(each.slope, *each.interval)
                doubling = f"{each.doubling_months:.1f} months" if each.doubling_months else "no clear growth"
                factor = f"×{10**each.slope:.3g}"
                lines.append(f"{name:<{width}}{each.era:<14}{each.points:>6}  {slope:<28}{factor:<8}{doubling}")
        lines += ["", "In brackets: the 95% interval, from resampling the rows."]
        lines += [f"{name:<{width}}is {each.column}" for name, each in self.series.items() if each.column != name]
        return "\n".join(lines)


def trends(
    table: Source,
    *,
    date_column: str | None = None,
    columns: Sequence[str] = (),
    splits: Sequence[float] = (),
    where: Sequence[str] = (),
    ignored: Sequence[str] = (),
) -> Trends:
    """A new era begins at each year in `splits`. `where` keeps the rows whose COLUMN=TEXT holds that text."""
    sheet = Sheet(table, ignored, _DATES)
    for condition in where:
        name, equals, text = (part.strip() for part in condition.partition("="))
        if not (name and equals):
            raise StokerError(f"--where needs COLUMN=TEXT, as in Domain=Language, but got '{condition}'.")
        cells = sheet.cells(sheet.choose("--where", name))
        sheet.rows = [row for row, cell in zip(sheet.rows, cells, strict=True) if text.lower() in cell.lower()]
    years = sheet.years(sheet.choose("--date-column", date_column, _DATES))
    edges = [-math.inf, *sorted(set(splits or [DEEP_LEARNING])), math.inf]
    found, lacking = {}, defaultdict(list)
    for name, (column, values) in _quantities(sheet, columns).items():
        known = np.isfinite(years + values) & (values > 0)
        series = Series(column, years[known], values[known], [])
        for start, end in pairwise(edges):
            inside, era = (series.years >= start) & (series.years < end), _era(start, end)
            x, y = series.years[inside], np.log10(series.values[inside])
            if len(x) >= _FEWEST and np.ptp(x) >= 1 and len(np.unique(x)) >= 3:
                series.trends.append(_trend(era, x, y))
            elif len(x):
                lacking[era].append(name)
        if series.trends:
            found[name] = series
    if not found:
        matching = " that match" if where else ""
        raise StokerError(
            f"{sheet.label} cannot give a trend: that needs {_FEWEST} rows in one era with a date and a value above 0, "
            f"on at least 3 dates over a year or more. "
            f"It has {plural(len(sheet.rows), 'row')}{matching}."
        )
    sheet.report()
    warnings = [f"Too few rows or dates {era} for a trend in {', '.join(names)}." for era, names in lacking.items()]
    for warning in warnings:
        log.warning("%s", warning)
    return Trends(found, warnings)


def _quantities(sheet: Sheet, columns: Sequence[str]) -> dict[str, tuple[str, Array]]:
    """Where each comes from, and its values."""
    found = {name: (name, sheet.numbers(name)) for name in (sheet.choose("--column", each) for each in columns)}
    for quantity, (usual, divisors) in {} if columns else _QUANTITIES.items():
        if (name := sheet.find(usual)) and not divisors:
            found[quantity] = name, sheet.numbers(name)
        elif name and (divisor := sheet.find(divisors)):
            below = sheet.numbers(divisor)
            found[quantity] = f"{name} / {divisor}", sheet.numbers(name) / np.where(below > 0, below, np.nan)
    if not found:
        sheet.choose("--column", None)  # refuses, with the names that there are
    return found


def _era(start: float, end: float) -> str:
    if math.isinf(start):
        return f"before {end:g}"
    return f"from {start:g}" if math.isinf(end) else f"{start:g} to {end:g}"


def _trend(era: str, years: Array, logs: Array) -> Trend:
    slope, intercept = np.polyfit(years, logs, 1).tolist()
    random, slopes = np.random.default_rng(0), []
    for _ in range(_RESAMPLES):
        drawn = random.integers(len(years), size=len(years))
        if np.ptp(x := years[drawn]):
            x -= x.mean()
            slopes.append(x @ logs[drawn] / (x @ x))
    return Trend(era, float(years.min()), float(years.max()), len(years), slope, interval(slopes), intercept)
