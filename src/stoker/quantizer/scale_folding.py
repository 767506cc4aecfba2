"""Moving a scale from a matrix's inputs into its columns, so that the model computes the same with no new operation.

    (x / s) (W s)ᵀ = x Wᵀ

The division goes into whatever made x: a norm's gain and bias, the rows of V, or the rows before the activation.
"""

from torch import Tensor

from stoker.model import ModelSpec

Block = dict[str, Tensor]  # one block's weights in fp32, by their names within it
_FAINTEST = 1e-4
_NORMS = {"mixer.qkv": "mixer_norm", "feed_forward.up": "feed_forward_norm"}


def foldable(matrix: str, spec: ModelSpec) -> bool:
    """No scale passes through GELU."""
    return matrix != "feed_forward.down" or spec.activation != "gelu"


def relative(sizes: Tensor) -> Tensor:
    """Beside the largest, but with a floor: a column that the text never used must not be scaled without bound."""
    return (sizes / sizes.max()).nan_to_num(1).clamp(min=_FAINTEST)


def sharers(values: Tensor, matrix: str, spec: ModelSpec) -> Tensor:
    """A value for each column, as (.., the columns that must share a scale, ..): query heads that read the same V."""
    return values.view(spec.kv_heads, -1, spec.head_size) if matrix == "mixer.out" else values.view(1, 1, -1)


def fold(block: Block, matrix: str, scales: Tensor, spec: ModelSpec) -> None:
    """Multiply the matrix's columns by `scales`, which are positive and equal among `sharers`, and undo that before."""
    block[f"{matrix}.weight"] *= scales
    if matrix in _NORMS:
        makers = [f"{_NORMS[matrix]}.weight", f"{_NORMS[matrix]}.bias"]
    elif matrix == "mixer.out":
        makers = ["mixer.qkv.weight", "mixer.qkv.bias", "mixer.prefix"]
        scales = sharers(scales, matrix, spec)[:, 0].flatten()
    else:
        makers = ["feed_forward.up.weight", "feed_forward.up.bias"]
        scales = scales.sqrt() if spec.activation == "relu2" else scales
    for weight in (block[name] for name in makers if name in block):
        last_rows = weight[-len(scales) :]  # V comes after Q and K, and SwiGLU's linear half after its gate
        last_rows /= scales if weight.dim() == 1 else scales[:, None]
