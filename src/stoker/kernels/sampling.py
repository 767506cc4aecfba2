"""Drawing tokens from logits, as a pure function of a seed and a position.

The token is the argmax of the logits over the temperature plus Gumbel noise (Maddison et al. 2014), and the noise
is a hash of the seed, the position and the token. So a sequence draws the same tokens in any batch, and two models
that draw with one seed agree about as often as their distributions allow (Daliri et al. 2024).
"""

import torch
from torch import Tensor

from stoker.kernels.backend import runs_triton, upcast
from stoker.kernels.dropout import ALMOST_ONE, GOLDEN, mix


def draw(logits: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """One token from softmax(logits / temperature) for each row, as int32. A temperature of 0 takes the likeliest.

    logits: (rows, vocabulary), where -inf rules a token out. temperatures: (rows,) fp32. seeds: (2, rows) int32.
    positions: (rows,) int32. A row with NaN or +inf, or with no token left, gives -1.
    """
    rows = logits.shape[:1]
    if logits.dim() != 2 or (temperatures.shape, seeds.shape, positions.shape) != (rows, (2, *rows), rows):
        raise ValueError("draw needs logits of the shape (rows, vocabulary), and for each row its other arguments")
    if (temperatures.dtype, seeds.dtype, positions.dtype) != (torch.float32, torch.int32, torch.int32):
        raise ValueError("temperatures must be fp32, and seeds and positions int32")
    if runs_triton(logits) and len(logits):
        from stoker.kernels.gpu import sampling as gpu

        return gpu.draw(logits, temperatures, seeds, positions)
    return draw_reference(logits, temperatures, seeds, positions)


def draw_reference(logits: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    scores = upcast(logits)
    if temperatures.any():
        seed_low, seed_high = mix(seeds + mix(positions))[..., None]
        column = torch.arange(logits.shape[1], device=logits.device, dtype=torch.int32)
        bits = mix(mix(seed_low + column * GOLDEN) ^ seed_high) & 0x7FFFFFFF
        # The rare large noise comes from the small uniforms, which fp32 tells apart.
        uniform = ((bits.to(scores.dtype) + 0.5) * 2**-31).clamp(max=ALMOST_ONE)
        scores = scores - temperatures[:, None] * (-(-uniform).log1p()).log()
    best, tokens = scores.max(dim=1)
    return tokens.int().masked_fill(~best.isfinite(), -1)
