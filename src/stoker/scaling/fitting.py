"""`stoker fit`: a scaling law from a table of runs, and how far to trust it."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from stoker.corpus import Source, local_path
from stoker.errors import StokerError
from stoker.messages import count, log, plural
from stoker.scaling import regression
from stoker.scaling.laws import Law
from stoker.scaling.regression import CONSTANTS, IsoFlopMinimum, Points, interval
from stoker.scaling.sheet import Sheet, whole_text

RUNS = "runs.csv"  # in a sweep's folder
RESAMPLES = 200
MOST_RUNS = 20_000
_FEWEST = 6  # one more than the law has constants
_SHOWS_A_FLOOR = 100  # the span of compute over which the loss is seen to level off
_NAMES = {
    "params": ["parameters", "params", "model size", "n params", "num params", "num parameters", "size", "N"],
    "tokens": ["tokens", "training tokens", "train tokens", "n tokens", "num tokens", "dataset size", "data", "D"],
    "flops": ["flops", "flop", "training flop", "training flops", "training compute", "compute", "C"],
    "loss": ["loss", "val loss", "validation loss", "eval loss", "test loss", "final loss", "L"],
}


class Estimate(NamedTuple):
    law: Law
    resampled: list[Law]
    scatter: float


@dataclass(frozen=True)
class Fit:
    law: Law
    points: Points
    resampled: list[Law]
    scatter: float  # the root mean square of the runs' relative errors
    minima: list[IsoFlopMinimum]
    isoflop_exponent: float | None
    isoflop_interval: tuple[float, float] | None
    warnings: list[str]
    lowered: Estimate | None = None  # with half the floor, if the runs are too close together to show one

    @property
    def predictor(self) -> Estimate:
        return self.lowered or Estimate(self.law, self.resampled, self.scatter)

    @property
    def intervals(self) -> dict[str, tuple[float, float]]:
        return dict(zip(CONSTANTS, map(interval, zip(*self.resampled, strict=True)), strict=False))

    def as_json(self) -> dict[str, Any]:
        curves = {"valleys": [each._asdict() for each in self.minima], "exponent": self.isoflop_exponent}
        return {name: getattr(self.law, name) for name in CONSTANTS} | {
            "lowered": self.lowered and self.lowered.law._asdict() | {"scatter": self.lowered.scatter},
            "intervals": self.intervals,
            "runs": len(self.points.loss),
            "scatter": self.scatter,
            "isoflop": curves | {"interval": self.isoflop_interval},
            "warnings": self.warnings,
            "points": {name: column.tolist() for name, column in self.points._asdict().items()},
        }

    def as_text(self) -> str:
        law, intervals = self.law, self.intervals
        lines = [str(law)]
        lines += [f"from {len(self.points.loss)} runs, which lie {self.scatter:.2%} off it (root mean square).", ""]
        for name, (low, high) in intervals.items():
            lines.append(f"{name:<7}{getattr(law, name):<10.4g}95% interval {low:.4g} to {high:.4g}")
        lines += [""] if intervals else []
        if other := self.lowered:
            lines += ["So narrow a span of compute overstates E. Predictions take half of it, and a power:"]
            lines += [f"{(law := other.law)}, which is {other.scatter:.2%} off the runs.", ""]
        lines.append(f"By the law, the best size grows as FLOPs^{law.beta / (law.alpha + law.beta):.2f}.")
        if self.isoflop_exponent is not None:
            within = " (95% interval {:.2f} to {:.2f})".format(*self.isoflop_interval) if self.isoflop_interval else ""
            lines.append(f"By the IsoFLOP curves, it grows as FLOPs^{self.isoflop_exponent:.2f}{within}.")
        if self.minima:
            lines += ["", f"{'FLOPs':<10}{'best size':<11}{'by the law':<12}loss"]
        for flops, size, loss in self.minima:
            lines.append(f"{flops:<10.2g}{count(size):<11}{count(law.best_size(flops)):<12}{loss:.3f}")
        return "\n".join(lines)


def fit(
    runs: Source,
    *,
    params_column: str | None = None,
    tokens_column: str | None = None,
    flops_column: str | None = None,
    loss_column: str | None = None,
    drop_worst: int = 0,
    ignored: Sequence[str] = (),
    bootstrap: int = RESAMPLES,
    seed: int = 0,
) -> Fit:
    """`runs` is a table with a row for each run, or a sweep's folder. `drop_worst` leaves out the highest losses."""
    if 0 < bootstrap < 20:
        raise StokerError("--bootstrap needs at least 20 resamples for an interval, or 0 for none.")
    if (folder := local_path(runs)).is_dir() and not (runs := folder / RUNS).is_file():
        raise StokerError(f"{folder} has no {RUNS}. Give a table, or a folder in which `sweep` has finished runs.")
    sheet = Sheet(runs, ignored, [*chain(*_NAMES.values())])
    points = _read(sheet, params_column, tokens_column, flops_column, loss_column)
    sheet.report()
    if (left := len(points.loss) - drop_worst) < _FEWEST <= len(points.loss):
        raise StokerError(f"--drop-worst {drop_worst} leaves fewer than {_FEWEST} of the {len(points.loss)} runs.")
    points = points.take(np.sort(np.argsort(points.loss, kind="stable")[: max(0, left)]))
    return fit_points(points, sheet.label, bootstrap, seed)


def saved_fit(path: Source) -> Fit:
    """From what `fit --json` printed. It is fitted again, for the resamples."""
    label, text = whole_text(path)
    try:
        stored = json.loads(text)["points"]
        table = np.array([stored[name] for name in Points._fields], dtype=np.float64)
    except (ValueError, KeyError, TypeError, RecursionError):
        table = np.empty(0)
    if table.ndim != 2 or table.shape[1] > MOST_RUNS or not ((table > 0) & (table < 1e99)).all():
        raise StokerError(f"{label} is not what `stoker fit --json` prints. Save that again.")
    return fit_points(Points(*table), label)


def _read(sheet: Sheet, params: str | None, tokens: str | None, flops: str | None, loss: str | None) -> Points:
    def column(kind: str, asked: str | None) -> Any:
        name = sheet.choose(f"--{kind}-column", asked, _NAMES[kind])
        values = sheet.numbers(name, small=kind == "loss")
        for row, value in zip(sheet.rows, values, strict=True):
            if value <= 0 or value > 1e40:
                raise StokerError(f"{sheet.label}, line {row.line}: '{name}' is {value:g}. It must be in (0, 1e40].")
        return values

    if tokens and flops:
        raise StokerError("Give only one of --tokens-column and --flops-column.")
    if len(sheet.rows) > MOST_RUNS:
        raise StokerError(f"{sheet.label} has {len(sheet.rows):,} rows, and the limit is {MOST_RUNS:,} runs.")
    sizes, losses = column("params", params), column("loss", loss)
    has_flops = not tokens and sheet.find(_NAMES["flops"])
    if flops or (has_flops and not sheet.find(_NAMES["tokens"])):
        lengths = (work := column("flops", flops)) / (6 * sizes)
    else:
        lengths = column("tokens", tokens)
        work = np.where(np.isnan(given := column("flops", None) if has_flops else math.nan), 6 * sizes * lengths, given)
    whole = np.isfinite(sizes + lengths + losses)
    if lacking := [row.line for row, known in zip(sheet.rows, whole, strict=True) if not known]:
        log.warning("Left out %s with a value missing, from line %d on.", plural(len(lacking), "row"), lacking[0])
    return Points(sizes, lengths, losses, work).take(whole)


def fit_points(points: Points, label: str, bootstrap: int = RESAMPLES, seed: int = 0) -> Fit:
    if reason := _why_no_fit(points):
        raise StokerError(f"{label} cannot give a scaling law: {reason}.")
    law = regression.fit_law(points)
    scatter = regression.scatter(points, law)
    if scatter > 0.7 * np.log(points.loss).std():
        raise StokerError(
            f"{label} cannot give a scaling law: its loss does not fall with size and tokens, or a few runs lie far "
            "from the others. Check the columns, or leave out runs that diverged with --drop-worst."
        )
    resampled, groups = regression.resampled_laws(points, law, bootstrap, seed), regression.isoflop_groups(points)
    minima = regression.isoflop_minima(groups)
    exponent, others = regression.size_exponent(minima), regression.resampled_exponents(groups, bootstrap, seed)
    within = interval(others) if exponent is not None and len(others) > max(1, bootstrap / 2) else None
    warnings = _warnings(points, law, resampled, scatter)
    for warning in warnings:
        log.warning("%s", warning)
    lowered = _lowered(points, law, bootstrap, seed)
    return Fit(law, points, resampled, scatter, minima, exponent, within, warnings, lowered)


def _lowered(points: Points, law: Law, bootstrap: int, seed: int) -> Estimate | None:
    """In Chinchilla's form, the same exponents say how sharply an IsoFLOP curve bends and how soon the loss levels off.

    Over a narrow span of compute the curves decide them, and small models' sharp ones give too high a floor. With no
    floor, predictions are too low. So take the middle, and let a power say how the loss levels off.
    """
    if points.flops.max() > _SHOWS_A_FLOOR * points.flops.min():
        return None
    other = regression.fit_above(points, min(law.E, points.loss.min()) / 2)
    if (scatter := regression.scatter(points, other)) > 2 * regression.scatter(points, law):
        return None
    return Estimate(other, regression.resampled_above(points, other, bootstrap, seed), scatter)


def _levels(values: Any) -> int:
    """How many values there are that lie more than 5% apart."""
    found, last = 0, 0.0
    for value in np.unique(values):
        found, last = (found + 1, value) if value > 1.05 * last else (found, last)
    return found


def _off_line(points: Points) -> float:
    """How far the tokens vary at one size, as the deviation of their logarithm."""
    sizes, tokens = np.log(points.parameters), np.log(points.tokens)
    return float((tokens - np.polyval(np.polyfit(sizes, tokens, 1), sizes)).std())


def _why_no_fit(points: Points) -> str | None:
    different = len(np.unique(np.log([points.parameters, points.tokens]).round(2), axis=1).T) if len(points.loss) else 0
    if different < _FEWEST:
        return f"it has {plural(different, 'different run')}, and five constants need at least {_FEWEST}. Add runs"
    for noun, values in (("model size", points.parameters), ("token count", points.tokens)):
        if (levels := _levels(values)) < 3:
            return f"it has {plural(levels, noun)}, and an exponent needs at least 3. Add runs with others"
    if np.ptp(points.loss) < 1e-3 * points.loss.min():
        return "all its runs have the same loss. Check --loss-column"
    if _off_line(points) < 0.05:
        return "its tokens follow from its sizes, so their effects cannot be told apart. Train some sizes for longer"
    return None


def _warnings(points: Points, law: Law, resampled: list[Law], scatter: float) -> list[str]:
    warnings = []
    if len(points.loss) < 2 * len(CONSTANTS):
        warnings.append(f"{len(points.loss)} runs are few for five constants, so the fit is rough. Add runs.")
    if _off_line(points) < 0.25:
        warnings.append("The tokens nearly follow from the sizes, so alpha and beta may be wrong. Vary them apart.")
    if scatter > 0.03:
        warnings.append(f"The runs lie {scatter:.0%} off the law, which is a poor fit. Try --drop-worst.")
    if not regression.has_floor(law, points.loss):
        warnings.append("These runs show no floor to the loss, so E is unknown, and far predictions will be too low.")
    terms = {"alpha": ("size", points.parameters, law.A), "beta": ("tokens", points.tokens, law.B)}
    for name, (noun, values, scale) in terms.items():
        exponent, (least, most) = getattr(law, name), regression.EXPONENTS
        low, high = interval([getattr(each, name) for each in resampled] or [exponent])
        if np.ptp(scale * values**-exponent) < max(2 * scatter, 1e-3) * points.loss.mean():
            warnings.append(f"The loss hardly falls with the {noun} in these runs, so {name} means little.")
        elif values.max() < 4 * values.min():
            warnings.append(f"The runs span less than a factor of 4 in {noun}, so {name} is uncertain.")
        elif high - low > exponent or not 2 * least < exponent < most / 2:
            warnings.append(f"These runs do not settle {name}. Add runs over a wider range of {noun}.")
    return warnings
