"""Moving a scale from a matrix's inputs into its columns, so that the model computes the same with no new operation.

    (x / s) (W s)ᵀ = x Wᵀ

The division goes into whatever made x, which each kind of layer declares: a norm's gain and bias, the rows of V, or the
rows before the activation.
"""

from torch import Tensor

from stoker.model import LayerSpec
from stoker.model.sublayer import ScaleFold

BlockWeights = dict[str, Tensor]  # one block's, in fp32, by their names within it
_FAINTEST = 1e-4


def folds_of(layer: LayerSpec) -> dict[str, ScaleFold]:
    """The matrices that can take a scale, from the first to the last, with all names as they are within the block."""
    folds = {}
    for owner, sublayer in zip(("mixer", "feed_forward"), layer.sublayers, strict=False):
        if not sublayer.verified:  # a subclass may compute something that its parent's folds would change
            continue
        for matrix, fold in sublayer.scale_folds().items():
            sources, tables, readers = (
                tuple(f"{owner}.{name}" for name in names) for names in (fold.sources, fold.tables, fold.readers)
            )
            sources = sources or (f"{owner}_norm.weight", f"{owner}_norm.bias")
            folds[f"{owner}.{matrix}"] = fold._replace(sources=sources, tables=tables, readers=readers)
    return folds


def relative(sizes: Tensor) -> Tensor:
    """Beside the largest, but with a floor: a column that the text never used must not be scaled without bound."""
    return (sizes / sizes.max()).nan_to_num(1).clamp(min=_FAINTEST)


def _by_source_row(values: Tensor, fold: ScaleFold) -> Tensor:
    """A value for each column, with those that come from one row along dimension 1: query heads that read one V."""
    heads, size = fold.shared_heads or (1, len(values))
    return values.view(heads, -1, size)


def shared_maximum(values: Tensor, fold: ScaleFold) -> Tensor:
    """For each column, the largest value among those that must have the same scale as it."""
    grouped = _by_source_row(values, fold)
    return grouped.amax(1, keepdim=True).expand_as(grouped).flatten()


def apply_fold(block: BlockWeights, matrix: str, scales: Tensor, fold: ScaleFold) -> None:
    """Multiply the matrix's columns by positive `scales`, shared where they must be, and undo that in its sources."""
    for name in block.keys() & {f"{matrix}.weight", *fold.readers}:
        block[name] *= scales
    divisors = _by_source_row(scales, fold)[:, 0].flatten() ** fold.power
    for source in (block[name] for name in fold.sources if name in block):
        last_rows = source[-len(divisors) :]
        last_rows /= divisors if source.dim() == 1 else divisors[:, None]
    for name in block.keys() & fold.tables:
        block[name] /= divisors
