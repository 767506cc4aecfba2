"""Causal attention, on the fastest of PyTorch's fused implementations."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

_ANY_SHAPE = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# cuDNN is the fastest, but it plans each new shape for tens of milliseconds. Only training repeats one.
_ONE_SHAPE = [SDPBackend.CUDNN_ATTENTION, *_ANY_SHAPE]


def attend(q: Tensor, k: Tensor, v: Tensor, dropout: float = 0.0) -> Tensor:
    """Causal attention in which the queries are the last positions of the keys.

    q: (batch, queries, heads, size). k, v: (batch, keys, kv_heads, size). Returns q's shape.
    """
    queries, keys = q.shape[1], k.shape[1]
    if queries > keys:
        raise ValueError(f"{queries} queries cannot be the last positions of {keys} keys")
    mask = None
    if 1 < queries < keys:
        mask = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
    with sdpa_kernel(_ONE_SHAPE if q.is_cuda and q.requires_grad else _ANY_SHAPE, set_priority=True):
        mixed = F.scaled_dot_product_attention(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            attn_mask=mask,
            dropout_p=dropout,
            is_causal=queries == keys,
            enable_gqa=q.shape[2] != k.shape[2],
        )
    return mixed.transpose(1, 2)
