"""Muon's orthogonalisation."""

import torch
from torch import Tensor

from stoker.kernels import matmul

_A, _B, _C = 3.4445, -4.7750, 2.0315
_ITERATIONS = 5


def orthogonalize(x: Tensor) -> Tensor:
    """Bring the singular values of each matrix in x: (count, rows, columns) near 1.

    This is the quintic Newton-Schulz iteration of Jordan et al. 2024, X ← (a + b G + c G²) X, with G
    the Gram matrix of the shorter side. It is stable in bf16.
    """
    tall = x.shape[1] > x.shape[2]
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = matmul(x.mT, x) if tall else matmul(x, x.mT)
        factor = matmul(gram, gram, gram, alpha=_C, beta=_B)
        x = matmul(x, factor, x, beta=_A) if tall else matmul(factor, x, x, beta=_A)
    return x
