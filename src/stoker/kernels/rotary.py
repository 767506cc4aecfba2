"""Rotary positions, with the optional QK-norm that comes before them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.kernels.backend import runs_triton, upcast


class Rotary(NamedTuple):
    """The last arguments of `rotate`."""

    cos: Tensor
    sin: Tensor
    gains: Tensor | None = None
    eps: float = 1e-5

    def check(self, qkv: Tensor) -> None:
        batch, length, _, size = qkv.shape
        cos, sin, gains, _ = self
        if size % 2 or sin.shape != cos.shape or cos.shape not in [(length, size // 2), (batch, length, size // 2)]:
            raise ValueError(f"cos and sin of shape {tuple(cos.shape)} do not fit qkv of shape {tuple(qkv.shape)}")
        if gains is not None and gains.shape != (2, size):
            raise ValueError(f"gains must have the shape (2, {size})")
        if cos.requires_grad or sin.requires_grad:
            raise ValueError("rotate has no gradient for cos and sin")


def rotate(
    qkv: Tensor, kv_heads: int, cos: Tensor, sin: Tensor, gains: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Rotate Q's and K's heads by their position's angles (Su et al. 2021), pairing element i with i + size / 2.

    qkv: (batch, length, heads + 2 kv_heads, size); with no kv_heads, all of it is Q. cos, sin: (length,
    size / 2) or (batch, length, size / 2); keep them in fp32 whatever qkv is. With `gains`: (2, size), each head of
    Q and K first goes through an RMSNorm with the first or the second of them.
    """
    Rotary(cos, sin, gains).check(qkv)
    if not 0 <= 2 * kv_heads < qkv.shape[2]:
        raise ValueError(f"{qkv.shape[2]} heads do not hold {kv_heads} each for K and V and any for Q")
    if runs_triton(qkv):
        from stoker.kernels.gpu import rotary as gpu

        return gpu.rotate(qkv, cos, sin, gains, kv_heads, eps)
    return rotate_reference(qkv, kv_heads, cos, sin, gains, eps)


def rotate_reference(
    qkv: Tensor, kv_heads: int, cos: Tensor, sin: Tensor, gains: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    fused, size = qkv.shape[2:]
    qk, v = qkv.split([fused - kv_heads, kv_heads], dim=2)
    qk = upcast(qk)
    if gains is not None:
        by_head = torch.cat([gains[0].expand(fused - 2 * kv_heads, size), gains[1].expand(kv_heads, size)])
        qk = F.rms_norm(qk, (size,), eps=eps) * by_head
    low, high = qk.chunk(2, dim=-1)
    cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
    rotated = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
    return torch.cat([rotated.to(qkv.dtype), v], dim=2)
