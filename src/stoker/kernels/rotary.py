"""Rotary positions, with the optional QK-norm that comes before them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.kernels.backend import runs_triton, widen


def rotate(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """Rotate each head by its position's angles (Su et al. 2021), pairing element i with i + size / 2.

    x: (batch, length, heads, size). cos, sin: (length, size / 2) or (batch, length, size / 2); keep
    them in fp32 whatever x is. With `weight`: (size,), each head first goes through an RMSNorm.
    """
    batch, length, _, size = x.shape
    if size % 2 or sin.shape != cos.shape or cos.shape not in [(length, size // 2), (batch, length, size // 2)]:
        raise ValueError(f"cos and sin of shape {tuple(cos.shape)} do not fit x of shape {tuple(x.shape)}")
    if weight is not None and weight.shape != (size,):
        raise ValueError(f"weight must have the shape ({size},)")
    if cos.requires_grad or sin.requires_grad:
        raise ValueError("rotate has no gradient for cos and sin")
    if runs_triton(x):
        from stoker.kernels.gpu.rotary import forward

        return forward(x, cos, sin, weight, eps)
    return rotate_reference(x, cos, sin, weight, eps)


def rotate_reference(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    wide = widen(x)
    if weight is not None:
        wide = F.rms_norm(wide, weight.shape, weight.to(wide.dtype), eps)
    low, high = wide.chunk(2, dim=-1)
    cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)
