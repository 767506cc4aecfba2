"""Choosing each row's scale for FP8.

Its levels are evenly spaced in ratio, so a larger scale is no coarser: it only shifts where they fall. Of the scales
in one octave, the best puts the row's large weights close to levels.
"""

from torch import Tensor

from stoker.quant import Grid, Packing
from stoker.quantizer.awq import best_grid

_SHIFTS = [2 ** (step / 16) for step in range(16)]


def shifted_grid(weight: Tensor, moments: Tensor | None, packing: Packing) -> Grid:
    """With `moments`, a column counts by its inputs' size. Not by its square, since GPTQ mends those columns best."""
    counts = weight.new_ones(weight.shape[1]) if moments is None else moments.diagonal().sqrt()
    peaks = weight.abs().amax(1, keepdim=True)
    grids = [packing.fit(peaks * shift) for shift in _SHIFTS]
    errors = [packing.nearest(weight, *grid).sub_(weight).square_() @ counts[:, None] for grid in grids]
    return best_grid(grids, errors)
