"""Standard errors (Miller 2024, "Adding Error Bars to Evals"). One observation has none."""

import numpy as np
from numpy.typing import ArrayLike


def mean_error(values: ArrayLike) -> float | None:
    """The standard error of the mean."""
    values = np.asarray(values, np.float64)
    return ratio_error(values, np.ones_like(values))


def ratio_error(numerators: np.ndarray, denominators: np.ndarray) -> float | None:
    """The standard error of `numerators.sum() / denominators.sum()` over independent pairs, by the delta method."""
    if len(numerators) < 2 or not denominators.any():
        return None
    residuals = numerators - denominators * (numerators.sum() / denominators.sum())
    return float(residuals.std(ddof=1) * np.sqrt(len(numerators)) / denominators.sum())
