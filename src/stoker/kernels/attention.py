"""Causal attention, with grouped queries, a sliding window, packed documents and dropout."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from stoker.kernels.backend import insists, runs_triton, upcast
from stoker.kernels.rng import attention_keep_mask, row_keys

_ANY_SHAPE = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# cuDNN is the fastest, but it plans each new shape for tens of milliseconds. Only training repeats one.
_ONE_SHAPE = [SDPBackend.CUDNN_ATTENTION, *_ANY_SHAPE]


def attend(
    qkv: Tensor,
    kv_heads: int,
    *,
    offset: int = 0,
    starts: Tensor | None = None,
    dropout: float = 0.0,
    keys: Tensor | None = None,
    salt: int = 0,
) -> Tensor:
    """Causal attention on qkv: (batch, length, heads + 2 kv_heads, size), as a fused projection gives it.

    Returns (batch, queries, heads, size). The first `offset` positions are the past: they have keys and
    values, and their queries are ignored. `starts`, from `visible_from`, is the first position that each
    query sees. `dropout`, `keys` (batch, queries) and `salt` are as in `add_norm`.
    """
    batch, length, fused, _ = qkv.shape
    if kv_heads < 1 or fused <= 2 * kv_heads or fused % kv_heads:
        raise ValueError(f"{fused} heads are not {kv_heads} each for K and V and a multiple of that for Q")
    if not 0 <= offset < length:
        raise ValueError(f"offset must be at least 0 and below the length {length}, not {offset}")
    rows = torch.Size([batch, length - offset])
    if starts is not None and (starts.shape != rows or starts.dtype != torch.int32):
        raise ValueError(f"starts must be int32 of the shape {tuple(rows)}")
    keys = row_keys(qkv, rows, dropout, keys)
    if runs_triton(qkv) and (insists() or keys is not None or starts is not None or _own_is_faster(qkv)):
        from stoker.kernels.gpu.attention import forward

        return forward(qkv, starts, keys, kv_heads, offset, dropout, salt)[0]
    return attend_reference(qkv, kv_heads, offset=offset, starts=starts, dropout=dropout, keys=keys, salt=salt)


def _own_is_faster(qkv: Tensor) -> bool:
    """cuDNN wins on long sequences and large heads, even though its gradients must then be joined."""
    return qkv.requires_grad and qkv.shape[3] <= 64 and qkv.shape[1] <= 2048


def visible_from(opens_document: Tensor, window: int = 0) -> Tensor:
    """The `starts` that keep attention inside a document, and inside the last `window` positions unless it is 0.

    opens_document: (batch, length) bool, true at the first token of each document.
    """
    position = torch.arange(opens_document.shape[1], device=opens_document.device, dtype=torch.int32)
    starts = (position * opens_document).cummax(dim=1).values
    return torch.maximum(starts, position - (window - 1)) if 0 < window < len(position) else starts


def attend_reference(
    qkv: Tensor,
    kv_heads: int,
    *,
    offset: int = 0,
    starts: Tensor | None = None,
    dropout: float = 0.0,
    keys: Tensor | None = None,
    salt: int = 0,
) -> Tensor:
    heads, length = qkv.shape[2] - 2 * kv_heads, qkv.shape[1]
    q, k, v = (part.transpose(1, 2) for part in qkv.split([heads, kv_heads, kv_heads], dim=2))
    q, visible = q[:, :, offset:], None
    if starts is not None or keys is not None or 0 < offset < length - 1:
        position = torch.arange(length, device=qkv.device)
        visible = position <= position[offset:, None]
        if starts is not None:
            visible = visible & (position >= starts[:, None, :, None])
    if keys is None:
        with sdpa_kernel(_ONE_SHAPE if q.is_cuda and q.requires_grad else _ANY_SHAPE, set_priority=True):
            causal = visible is None and not offset
            mixed = F.scaled_dot_product_attention(q, k, v, visible, is_causal=causal, enable_gqa=heads != kv_heads)
        return mixed.transpose(1, 2)
    assert visible is not None
    k, v = (part.repeat_interleave(heads // kv_heads, dim=1) for part in (k, v))
    weights = upcast((q * q.shape[-1] ** -0.5) @ k.mT).masked_fill(~visible, -torch.inf).softmax(-1)
    kept = weights * attention_keep_mask(keys, salt, heads, length, dropout)
    return (kept.to(v.dtype) @ v / (1 - dropout)).transpose(1, 2)
