"""Fitting the scaling law, and IsoFLOP curves, to some runs."""

import math
from abc import ABC, abstractmethod
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize, nnls

from stoker.scaling.laws import Law
from stoker.scaling.sheet import Array

DELTA = 1e-3  # Huber's, on the logarithm of the loss
EXPONENTS, _POWERS = (0.01, 3.0), (0.03, 1.0)
CONSTANTS = ("E", "A", "B", "alpha", "beta")
_STARTS = np.geomspace(0.05, 2, 12)
_SAME_BUDGET = math.log(1.25)  # the widest spread of FLOPs on one IsoFLOP curve


class Points(NamedTuple):
    parameters: Array
    tokens: Array
    loss: Array
    flops: Array

    def take(self, which: Any) -> "Points":
        return Points(*(column[which] for column in self))


class _Problem(ABC):
    """Huber's loss on the logarithms, as in the third approach of Hoffmann et al. 2022.

    Of the five unknowns, the last four are the logarithms of the two terms at the middle of the points, and their
    exponents.
    """

    def __init__(self, points: Points) -> None:
        logs = np.log([points.parameters, points.tokens])
        self._middle, self._loss = logs.mean(1), points.loss
        self._logs = logs - self._middle[:, None]
        self._term_bounds = (math.log(self._loss.min()) - 14, math.log(self._loss.max()) + 3)

    @abstractmethod
    def _predict(self, unknowns: Array) -> tuple[Array, Array]:
        """The logarithm of each run's loss, and its gradient, (5, runs)."""

    def _cost(self, unknowns: Array) -> tuple[float, Array]:
        predicted, gradient = self._predict(unknowns)
        error = (predicted - np.log(self._loss)) / DELTA
        slope = error.clip(-1, 1)
        return float(slope @ (error - slope / 2)), gradient @ slope / DELTA

    def _lowest(self, starts: list[Array], first: tuple[float, float]) -> Array:
        """`first` bounds the first unknown."""
        bounds = [first, *[self._term_bounds] * 2, *[EXPONENTS] * 2]
        options = {"ftol": 1e-13, "gtol": 1e-6, "maxcor": 20}
        results = (minimize(self._cost, x, jac=True, method="L-BFGS-B", bounds=bounds, options=options) for x in starts)
        return np.asarray(min(results, key=lambda result: result.fun).x)

    @abstractmethod
    def solve(self, near: Law | None = None) -> Law:
        """A law that is known to be `near` saves most of the search."""


class _Floored(_Problem):
    """The first unknown is the logarithm of E."""

    def _predict(self, unknowns: Array) -> tuple[Array, Array]:
        terms = np.exp(unknowns[1:3, None] - unknowns[3:, None] * self._logs)
        floor = np.full_like(self._loss, math.exp(unknowns[0]))
        predicted = floor + terms.sum(0)
        return np.log(predicted), np.vstack([floor, terms, -terms * self._logs]) / predicted

    def _starts(self, count: int) -> list[Array]:
        """For given exponents the law is linear, so a grid of them finds each basin."""
        found = []
        for exponents in product(_STARTS, repeat=2):
            shapes = np.vstack([np.ones_like(self._loss), np.exp(-np.array(exponents)[:, None] * self._logs)])
            terms, _ = nnls((shapes / self._loss).T, np.ones_like(self._loss))
            found.append(np.concatenate([np.log(terms.clip(min=1e-3 * self._loss.min())), exponents]))
        return sorted(found, key=lambda start: self._cost(start)[0])[:count]

    def solve(self, near: Law | None = None) -> Law:
        if near is None:
            starts = self._starts(10)
        else:
            exponents = np.array([near.alpha, near.beta])
            starts = [np.r_[math.log(near.E), np.log([near.A, near.B]) - exponents * self._middle, exponents]]
            starts += [] if has_floor(near, self._loss) else self._starts(1)  # an E near 0 has no gradient to leave by
        best = self._lowest(starts, self._term_bounds)
        return Law(math.exp(best[0]), *np.exp(best[1:3] + best[3:] * self._middle).tolist(), *best[3:].tolist())


class _Floorless(_Problem):
    """The first unknown is the power. Each term is taken with it, as the loss that it would give alone."""

    def _predict(self, unknowns: Array) -> tuple[Array, Array]:
        power, alone = unknowns[0], unknowns[1:3]
        logs = alone[:, None] / power - unknowns[3:, None] * self._logs
        total = np.logaddexp(*logs)
        shares = np.exp(logs - total)
        return power * total, np.vstack([total - alone @ shares / power, shares, -power * shares * self._logs])

    def solve(self, near: Law | None = None) -> Law:
        if near is None:
            middle = np.log(self._loss).mean()
            starts = [np.r_[power, [middle - power * math.log(2)] * 2, 0.5, 0.5] for power in (0.1, 0.25, 0.6)]
        else:
            exponents = np.array([near.alpha, near.beta])
            starts = [np.r_[near.power, near.power * (np.log([near.A, near.B]) - exponents * self._middle), exponents]]
        best = self._lowest(starts, _POWERS)
        scales = np.exp((best[1:3] / best[0] + best[3:] * self._middle).clip(-300, 300))
        return Law._make([0.0, *scales.tolist(), *best[3:].tolist(), float(best[0])])


def fit_law(points: Points) -> Law:
    return _Floored(points).solve()


def fit_above(points: Points, floor: float, near: Law | None = None) -> Law:
    """With this floor, and Kaplan's power as the fifth constant in its place."""
    return _Floorless(points._replace(loss=points.loss - floor)).solve(near)._replace(E=floor)


def _resamples(points: Points, count: int, seed: int) -> list[Points]:
    random, size = np.random.default_rng(seed), len(points.loss)
    return [points.take(random.integers(size, size=size)) for _ in range(count)]


def resampled_laws(points: Points, law: Law, count: int, seed: int) -> list[Law]:
    return [_Floored(each).solve(law) for each in _resamples(points, count, seed)]


def resampled_above(points: Points, law: Law, count: int, seed: int) -> list[Law]:
    """`law` is from `fit_above`. The floors run from 0 to twice its own."""
    floors = np.linspace(0, 2 * law.E, count, endpoint=False).tolist()
    return [fit_above(each, floor, law) for each, floor in zip(_resamples(points, count, seed), floors, strict=True)]


def has_floor(law: Law, losses: Array) -> bool:
    return bool(0.05 * losses.min() < law.E)


def scatter(points: Points, law: Law) -> float:
    """The root mean square of the runs' relative errors."""
    errors = np.log(law.loss(points.parameters, points.tokens) / points.loss)
    return math.sqrt((errors**2).sum() / (len(errors) - len(CONSTANTS)))


def vertex(x: Array, y: Array) -> tuple[float, float] | None:
    """The lowest point of a parabola through (log x, y), if it lies among the points."""
    logs = np.log(x)
    if len(np.unique(logs.round(2))) < 3:
        return None
    curve = np.polynomial.Polynomial.fit(logs, y, 2).convert()
    if len(curve.coef) < 3 or curve.coef[2] <= 0:
        return None
    lowest = -curve.coef[1] / (2 * curve.coef[2])
    return (math.exp(lowest), float(curve(lowest))) if logs.min() <= lowest <= logs.max() else None


class IsoFlopMinimum(NamedTuple):
    """The bottom of one IsoFLOP curve (the second approach of Hoffmann et al. 2022)."""

    flops: float
    parameters: float
    loss: float


def isoflop_groups(points: Points) -> list[Points]:
    """Groups of three or more runs with about the same FLOPs, from the least. The fullest groups are taken first."""
    left, groups = points.take(np.argsort(points.flops)), list[Points]()
    while len(logs := np.log(left.flops)):
        ends = np.searchsorted(logs, logs + _SAME_BUDGET, side="right")
        first = int((ends - np.arange(len(logs))).argmax())
        if ends[first] - first < max(3, len(groups[0].loss) / 2 if groups else 0):
            break
        groups.append(left.take(slice(first, ends[first])))
        left = left.take(np.r_[:first, ends[first] : len(logs)])
    return sorted(groups, key=lambda group: group.flops[0])


def isoflop_minima(groups: list[Points]) -> list[IsoFlopMinimum]:
    found = ((group, vertex(group.parameters, group.loss)) for group in groups)
    return [IsoFlopMinimum(float(np.exp(np.log(group.flops).mean())), *lowest) for group, lowest in found if lowest]


def size_exponent(minima: list[IsoFlopMinimum]) -> float | None:
    """The a of: best size ∝ FLOPs^a."""
    if len(minima) < 3:
        return None
    flops, sizes, _ = np.log(minima).T
    return float(np.polyfit(flops, sizes, 1)[0])


def resampled_exponents(groups: list[Points], count: int, seed: int) -> list[float]:
    random = np.random.default_rng(seed)
    draws = ([g.take(random.integers(len(g.loss), size=len(g.loss))) for g in groups] for _ in range(count))
    return [exponent for draw in draws if (exponent := size_exponent(isoflop_minima(draw))) is not None]


def interval(samples: Any) -> tuple[float, float]:
    """The middle 95%."""
    low, high = np.percentile(samples, [2.5, 97.5])
    return float(low), float(high)
