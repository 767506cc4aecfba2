"""The methods that round inputs to 8 bits too, although a few of their columns are far larger than the rest."""

from torch import Tensor

from stoker.quant import Grid, Packing, mark_outliers
from stoker.quantizer.awq import best_grid
from stoker.quantizer.scale_folding import relative

_FP8_SHIFTS = [2 ** (step / 16) for step in range(16)]


def smoothing_scales(input_peaks: Tensor, weight_peaks: Tensor, strength: float) -> Tensor:
    """SmoothQuant (Xiao et al. 2023). A strength of 1 levels the inputs' columns, and 0 the weights'."""
    inputs, weights = relative(input_peaks), relative(weight_peaks)
    scales = inputs**strength / weights ** (1 - strength)
    return scales / scales.median()


def outlier_marks(input_peaks: Tensor, packing: Packing) -> Tensor:
    """LLM.int8() (Dettmers et al. 2022) keeps the columns with the largest inputs in 16 bits.

    The paper finds them anew in each batch, and has only their rounded weights. Here they are chosen once.
    """
    columns = len(input_peaks)
    return mark_outliers(input_peaks.topk(packing.layout(columns).outliers).indices, columns)


def fp8_grid(weight: Tensor, moments: Tensor | None, packing: Packing) -> Grid:
    """Each row's scale for FP8.

    Its levels are evenly spaced in ratio, so a larger scale is no coarser: it only shifts where they fall. Of the
    scales in one octave, the best puts the row's large weights close to levels. With `moments`, a column counts by its
    inputs' size, and not by its square, since GPTQ mends those columns best.
    """
    importance = weight.new_ones(weight.shape[1]) if moments is None else moments.diagonal().sqrt()
    peaks = weight.abs().amax(1, keepdim=True)
    grids = [packing.fit(peaks * shift) for shift in _FP8_SHIFTS]
    errors = [packing.nearest(weight, *grid).sub_(weight).square_() @ importance[:, None] for grid in grids]
    return best_grid(grids, errors)
