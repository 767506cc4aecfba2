"""Fitting the scaling law, and IsoFLOP curves, to some runs."""

import math
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize, nnls

from stoker.planner.law import Law
from stoker.planner.sheet import Array

DELTA = 1e-3  # Huber's, on the logarithm of the loss
EXPONENTS = (0.01, 3.0)
_STARTS = np.geomspace(0.05, 2, 12)
_SAME_BUDGET = math.log(1.25)  # the widest spread of FLOPs on one IsoFLOP curve


class Points(NamedTuple):
    parameters: Array
    tokens: Array
    loss: Array
    flops: Array

    def take(self, which: Any) -> "Points":
        return Points(*(column[which] for column in self))


class _Problem:
    """The unknowns are the logarithms of the law's three terms at the middle of the points, and the two exponents."""

    def __init__(self, points: Points) -> None:
        logs = np.log([points.parameters, points.tokens])
        self._middle, self._loss = logs.mean(1), points.loss
        self._logs = logs - self._middle[:, None]

    def _cost(self, unknowns: Array) -> tuple[float, Array]:
        terms = np.exp(unknowns[1:3, None] - unknowns[3:, None] * self._logs)
        floor = math.exp(unknowns[0])
        predicted = floor + terms.sum(0)
        error = np.log(predicted / self._loss) / DELTA
        slope = error.clip(-1, 1)
        pull = slope / (DELTA * predicted)
        gradient = np.concatenate([[floor * pull.sum()], terms @ pull, -(terms * self._logs) @ pull])
        return float(slope @ (error - slope / 2)), gradient

    def starts(self, count: int) -> list[Array]:
        """For given exponents the law is linear, so a grid of them finds each basin."""
        found = []
        for exponents in product(_STARTS, repeat=2):
            shapes = np.vstack([np.ones_like(self._loss), np.exp(-np.array(exponents)[:, None] * self._logs)])
            terms, _ = nnls((shapes / self._loss).T, np.ones_like(self._loss))
            found.append(np.concatenate([np.log(terms.clip(min=1e-3 * self._loss.min())), exponents]))
        return sorted(found, key=lambda start: self._cost(start)[0])[:count]

    def start_at(self, law: Law) -> Array:
        exponents = np.array([law.alpha, law.beta])
        return np.concatenate([[math.log(law.E)], np.log([law.A, law.B]) - exponents * self._middle, exponents])

    def solve(self, starts: list[Array]) -> Law:
        bounds = [(math.log(self._loss.min()) - 14, math.log(self._loss.max()) + 3)] * 3 + [EXPONENTS] * 2
        options = {"ftol": 1e-13, "gtol": 1e-6, "maxcor": 20}
        results = (minimize(self._cost, x, jac=True, method="L-BFGS-B", bounds=bounds, options=options) for x in starts)
        best = min(results, key=lambda result: result.fun).x
        return Law(math.exp(best[0]), *np.exp(best[1:3] + best[3:] * self._middle).tolist(), *best[3:].tolist())


def fit_law(points: Points) -> Law:
    """Huber's loss on the logarithms, as in the third approach of Hoffmann et al. 2022."""
    problem = _Problem(points)
    return problem.solve(problem.starts(10))


def resampled_laws(points: Points, law: Law, count: int, seed: int) -> list[Law]:
    """Each starts from `law`. A floor near 0 has no gradient to leave by, so then each also tries a fresh start."""
    random, size = np.random.default_rng(seed), len(points.loss)
    problems = (_Problem(points.take(random.integers(size, size=size))) for _ in range(count))
    fresh = not has_floor(law, points)
    return [problem.solve([problem.start_at(law), *(problem.starts(1) if fresh else [])]) for problem in problems]


def has_floor(law: Law, points: Points) -> bool:
    return bool(0.05 * points.loss.min() < law.E)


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


class Valley(NamedTuple):
    """The bottom of one IsoFLOP curve (the second approach of Hoffmann et al. 2022)."""

    flops: float
    parameters: float
    loss: float


def budgets(points: Points) -> list[Points]:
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


def valleys(groups: list[Points]) -> list[Valley]:
    found = ((group, vertex(group.parameters, group.loss)) for group in groups)
    return [Valley(float(np.exp(np.log(group.flops).mean())), *lowest) for group, lowest in found if lowest]


def size_exponent(bottoms: list[Valley]) -> float | None:
    """The a of: best size ∝ FLOPs^a."""
    if len(bottoms) < 3:
        return None
    flops, sizes, _ = np.log(bottoms).T
    return float(np.polyfit(flops, sizes, 1)[0])


def resampled_exponents(groups: list[Points], count: int, seed: int) -> list[float]:
    random = np.random.default_rng(seed)
    draws = ([g.take(random.integers(len(g.loss), size=len(g.loss))) for g in groups] for _ in range(count))
    return [exponent for draw in draws if (exponent := size_exponent(valleys(draw))) is not None]


def interval(samples: Any) -> tuple[float, float]:
    """The middle 95%."""
    low, high = np.percentile(samples, [2.5, 97.5])
    return float(low), float(high)
