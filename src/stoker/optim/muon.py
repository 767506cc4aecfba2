"""Muon's orthogonalisation, and the evening out of its result."""

import torch
from torch import Tensor

from stoker.kernels import matmul

_NEWTON_SCHULZ = [(3.4445, -4.7750, 2.0315)] * 5
# Each is the best quintic for the range that the one before leaves (Amsel et al. 2025). They allow for rounding.
_POLAR_EXPRESS = [
    (8.15655, -22.48329, 15.87877),
    (4.04293, -2.80892, 0.50002),
    (3.89167, -2.77248, 0.50606),
    (3.28575, -2.36813, 0.46449),
    (2.34654, -1.70978, 0.42324),
]
_NEURON_BETA = 0.9


def orthogonalize(x: Tensor, polar_express: bool = False) -> Tensor:
    """Bring the singular values of each matrix in x: (count, rows, columns) near 1.

    This is the quintic Newton-Schulz iteration of Jordan et al. 2024, X ← (a + b G + c G²) X, with G
    the Gram matrix of the shorter side. It is stable in bf16.
    """
    tall, margin = x.shape[1] > x.shape[2], 1.02 if polar_express else 1.0
    x = x / (margin * torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True)).clamp(min=1e-7)
    for a, b, c in _POLAR_EXPRESS if polar_express else _NEWTON_SCHULZ:
        gram = matmul(x.mT, x) if tall else matmul(x, x.mT)
        factor = matmul(gram, gram, gram, alpha=c, beta=b)
        x = matmul(x, factor, x, beta=a) if tall else matmul(factor, x, x, beta=a)
    return x


def normuon_scale(x: Tensor, moment: Tensor) -> Tensor:
    """NorMuon (Li et al. 2025): give the neurons along each matrix's longer side steps of like size.

    `moment`, flat, is the running mean of their squared norms, and is advanced. Each matrix keeps its norm.
    """
    across = 2 if x.shape[1] >= x.shape[2] else 1
    squares = torch.linalg.vector_norm(x, dim=across, keepdim=True, dtype=moment.dtype).square()
    weights = moment.view(squares.shape).lerp_(squares, 1 - _NEURON_BETA).clamp(min=1e-10).reciprocal()
    restore = squares.sum((1, 2), keepdim=True) / (squares * weights).sum((1, 2), keepdim=True).clamp(min=1e-10)
    return x * (weights * restore).sqrt().to(x.dtype)
