"""Two ways to round inputs to 8 bits although a few of their columns are far larger than the rest."""

from torch import Tensor

from stoker.quant import Packing, mark_outliers
from stoker.quantizer.scale_folding import relative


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
