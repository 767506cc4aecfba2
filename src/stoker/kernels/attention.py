"""Causal attention: over whole sequences, after a learned prefix, and over a paged cache for inference.

All three take Q, K and V as one tensor, as a fused projection gives it, and have grouped queries. The first two also
have a sliding window, packed documents and dropout.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from stoker.kernels.backend import forces_own, runs_triton, upcast
from stoker.kernels.dropout import attention_keep_mask, row_seeds
from stoker.kernels.paged import Pages, store
from stoker.kernels.rotary import Rotary, rotate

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
    gates: Tensor | None = None,
    rotary: Rotary | None = None,
) -> Tensor:
    """Causal attention on qkv: (batch, length, heads + 2 kv_heads, size), as a fused projection gives it.

    Returns (batch, queries, heads, size). The first `offset` positions are the past: they have keys and
    values, and their queries are ignored. `starts`, from `visible_from`, is the first position that each
    query sees. `dropout`, `keys` (batch, queries) and `salt` are as in `add_norm`. `gates`, (batch, queries, heads)
    and above zero, multiply the result. With `rotary`, qkv goes through `rotate` first, which for QK-norm is faster so.
    """
    batch, length, fused_heads, _ = qkv.shape
    if kv_heads < 1 or fused_heads <= 2 * kv_heads or fused_heads % kv_heads:
        raise ValueError(f"{fused_heads} heads are not {kv_heads} each for K and V and a multiple of that for Q")
    if not 0 <= offset < length:
        raise ValueError(f"offset must be at least 0 and below the length {length}, not {offset}")
    rows = torch.Size([batch, length - offset])
    if starts is not None and (starts.shape != rows or starts.dtype != torch.int32):
        raise ValueError(f"starts must be int32 of the shape {tuple(rows)}")
    if gates is not None and gates.shape != (*rows, fused_heads - 2 * kv_heads):
        raise ValueError(f"gates must have the shape {(*rows, fused_heads - 2 * kv_heads)}")
    keys = row_seeds(qkv, rows, dropout, keys)
    has_options = keys is not None or starts is not None or gates is not None
    if runs_triton(qkv) and (forces_own() or has_options or _own_is_faster(qkv)):
        from stoker.kernels.gpu import attention as gpu

        gates = None if gates is None else gates.float()
        options = (kv_heads, offset, dropout, salt)
        if rotary is not None and rotary.gains is not None and not offset:
            rotary.check(qkv)
            cos, sin, gains, eps = rotary
            return gpu.NormedAttention.apply(qkv, gains, gates, cos, sin, eps, starts, keys, options)
        return gpu.attend(_rotated(qkv, kv_heads, rotary), starts, keys, *options, gates, None)[0]
    qkv = _rotated(qkv, kv_heads, rotary)
    out = attend_reference(qkv, kv_heads, offset=offset, starts=starts, dropout=dropout, keys=keys, salt=salt)
    return gate_heads(out, gates)


def _rotated(qkv: Tensor, kv_heads: int, rotary: Rotary | None) -> Tensor:
    return qkv if rotary is None else rotate(qkv, kv_heads, *rotary)


def gate_heads(heads: Tensor, gates: Tensor | None) -> Tensor:
    """Multiply each head of (..., heads, size) by its gate, if there are any, in a pass of its own."""
    return heads if gates is None else heads * gates[..., None].to(heads.dtype)


def _own_is_faster(qkv: Tensor) -> bool:
    """cuDNN wins on long sequences and large heads, even though its gradients must then be joined."""
    return qkv.requires_grad and qkv.shape[3] <= 64 and qkv.shape[1] <= 2048


def visible_from(opens_document: Tensor, window: int = 0) -> Tensor:
    """The `starts` that keep attention inside a document, and inside the last `window` positions unless it is 0.

    opens_document: (batch, length) bool, true at the first token of each document.
    """
    position = torch.arange(opens_document.shape[1], device=opens_document.device, dtype=torch.int32)
    starts = (position * opens_document).cummax(dim=1).values
    if 0 < window < len(position):
        return torch.maximum(starts, position - (window - 1))
    return starts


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
    q = q[:, :, offset:]
    visible = None
    if starts is not None or keys is not None or 0 < offset < length - 1:
        position = torch.arange(length, device=qkv.device)
        visible = position <= position[offset:, None]
        if starts is not None:
            visible = visible & (position >= starts[:, None, :, None])
    if keys is None:
        with sdpa_kernel(_ONE_SHAPE if q.is_cuda and q.requires_grad else _ANY_SHAPE, set_priority=True):
            causal = visible is None and not offset
            out = F.scaled_dot_product_attention(q, k, v, visible, is_causal=causal, enable_gqa=heads != kv_heads)
        return out.transpose(1, 2)
    assert visible is not None
    k, v = (part.repeat_interleave(heads // kv_heads, dim=1) for part in (k, v))
    weights = upcast((q * q.shape[-1] ** -0.5) @ k.mT).masked_fill(~visible, -torch.inf).softmax(-1)
    kept = weights * attention_keep_mask(keys, salt, heads, length, dropout)
    return (kept.to(v.dtype) @ v / (1 - dropout)).transpose(1, 2)


def attend_after(
    prefix: Tensor,
    qkv: Tensor,
    kv_heads: int,
    *,
    starts: Tensor | None = None,
    dropout: float = 0.0,
    keys: Tensor | None = None,
    salt: int = 0,
) -> Tensor:
    """`attend`, where every query also sees some learned keys and values (Li and Liang 2021).

    prefix: (length, 2 kv_heads, size), with keys before values. Neither `starts` nor dropout hides it.
    """
    if prefix.shape[1:] != (2 * kv_heads, qkv.shape[3]) or qkv.shape[2] <= 2 * kv_heads or qkv.shape[2] % kv_heads:
        raise ValueError(f"a prefix of the shape {tuple(prefix.shape)} does not fit qkv of {tuple(qkv.shape)}")
    prefix = prefix.to(qkv.dtype)
    keys = row_seeds(qkv, qkv.shape[:2], dropout, keys)
    if runs_triton(qkv):
        return _PrefixAttention.apply(prefix, qkv, starts, keys, kv_heads, 0, dropout, salt, None, None)
    return attend_after_reference(prefix, qkv, kv_heads, starts=starts, dropout=dropout, keys=keys, salt=salt)


def attend_after_reference(
    prefix: Tensor,
    qkv: Tensor,
    kv_heads: int,
    *,
    starts: Tensor | None = None,
    dropout: float = 0.0,
    keys: Tensor | None = None,
    salt: int = 0,
) -> Tensor:
    batch, length, fused_heads, size = qkv.shape
    heads = fused_heads - 2 * kv_heads
    position = torch.arange(length, device=qkv.device)
    visible = position <= position[:, None]
    if starts is not None:
        visible = visible & (position >= starts[:, None, :, None])
    visible = F.pad(visible, (len(prefix), 0), value=True)
    q = qkv[:, :, :heads].transpose(1, 2)
    kv = torch.cat([prefix.expand(batch, -1, -1, -1), qkv[:, :, heads:]], 1)
    k, v = kv.transpose(1, 2).repeat_interleave(heads // kv_heads, dim=1).chunk(2, dim=1)
    if keys is None:
        return F.scaled_dot_product_attention(q, k, v, visible).transpose(1, 2)
    weights = upcast((q * size**-0.5) @ k.mT).masked_fill(~visible, -torch.inf).softmax(-1)
    kept = F.pad(attention_keep_mask(keys, salt, heads, length, dropout) / (1 - dropout), (len(prefix), 0), value=1.0)
    return ((weights * kept).to(v.dtype) @ v).transpose(1, 2)


def _by_kv_head(x: Tensor, kv_heads: int) -> Tensor:
    """Rearranges (batch, length, heads, n) as (kv_heads, all of their queries, n), in fp32."""
    return x.unflatten(2, (kv_heads, -1)).movedim(2, 0).float().flatten(1, 3)


def _by_position(x: Tensor, like: Tensor) -> Tensor:
    """The inverse of `_by_kv_head`, for the batch and length of `like`."""
    return x.view(len(x), *like.shape[:2], -1, x.shape[2]).movedim(0, 2).flatten(2, 3)


def _prefix_operands(prefix: Tensor, qkv: Tensor, kv_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the queries, and the prefix's scaled keys and its values, by key head and in fp32."""
    k, v = prefix.float().transpose(0, 1).chunk(2)
    return _by_kv_head(qkv[:, :, : -2 * kv_heads], kv_heads), k * qkv.shape[3] ** -0.5, v


class _PrefixAttention(torch.autograd.Function):
    """The softmax over the prefix and the sequence is a mixture of their two softmaxes, in the ratio of their sums.

    Given the mixture's output and log-sum-exp, FlashAttention's backward pass gives the gradients of its own part as it
    is. The kernels' log-sum-exps are (batch, heads, length), to the base 2.
    """

    @staticmethod
    def forward(ctx: Any, prefix: Tensor, qkv: Tensor, starts: Any, seeds: Any, kv_heads: int, *options: Any) -> Tensor:
        from stoker.kernels.gpu import attention as gpu

        causal_out, lses = gpu.attend(qkv, starts, seeds, kv_heads, *options)
        q, k, v = _prefix_operands(prefix, qkv, kv_heads)
        scores = torch.cat([q @ k.mT, _by_kv_head(lses.mT[..., None], kv_heads) * math.log(2)], 2)
        lse = scores.logsumexp(2, keepdim=True)
        weights, causal_weight = (scores - lse).exp().split([len(prefix), 1], 2)
        out = _by_position(weights @ v, qkv).addcmul(causal_out, _by_position(causal_weight, qkv))
        out = out.to(qkv.dtype).contiguous()
        lses = (_by_position(lse, qkv)[..., 0].mT / math.log(2)).contiguous()
        ctx.save_for_backward(prefix, weights, out, lses, qkv, starts, seeds)
        ctx.kv_heads, ctx.options = kv_heads, options
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        from stoker.kernels.gpu import attention as gpu

        prefix, weights, out, lses, qkv, starts, seeds = ctx.saved_tensors
        kv_heads = ctx.kv_heads
        d_qkv, _ = gpu.attend_backward(d_out.to(out.dtype), out, lses, qkv, starts, seeds, kv_heads, *ctx.options)
        q, k, v = _prefix_operands(prefix, qkv, kv_heads)
        d_out = _by_kv_head(d_out, kv_heads)
        d_scores = weights * (d_out @ v.mT - (d_out * _by_kv_head(out, kv_heads)).sum(2, keepdim=True))
        d_qkv[:, :, : -2 * kv_heads] += _by_position(d_scores @ k, qkv)
        d_prefix = torch.cat([d_scores.mT @ q * qkv.shape[3] ** -0.5, weights.mT @ d_out]).transpose(0, 1)
        return d_prefix.to(prefix.dtype), d_qkv, None, None, None, None, None, None, None, None


def paged_attend(
    qkv: Tensor, cache: Tensor, pages: Pages, scales: Tensor | None = None, scale: float | None = None
) -> Tensor:
    """Stores the rows' keys and values in `cache`, and then attends each row over its sequence up to itself.

    qkv: (rows, heads + 2 kv_heads, size). cache: (cells, 2 kv_heads, size), with keys before values. Returns
    (rows, heads, size). It has no gradient. A cache of int8 has `scales`: (cells, 2 kv_heads) in fp32.
    In a cache of (cells, 1, size), that one vector is every head's key and value. `scale` multiplies the scores.
    """
    dtype = qkv.dtype if scales is None else torch.int8
    if qkv.dim() != 3 or cache.dim() != 3 or (cache.shape[2], cache.dtype) != (qkv.shape[2], dtype):
        raise ValueError("qkv and cache must have three dimensions, one head size and one dtype, or int8 with scales")
    if scales is not None and not (
        scales.shape == cache.shape[:2] and scales.dtype == torch.float32 and scales.is_contiguous()
    ):
        raise ValueError("scales must be contiguous fp32, with one for each head of each cell")
    heads = qkv.shape[1] - cache.shape[1]
    kv_heads = max(1, cache.shape[1] // 2)
    if heads < 1 or cache.shape[1] not in (1, 2 * kv_heads) or heads % kv_heads or not cache.is_contiguous():
        raise ValueError(f"a cache of the shape {tuple(cache.shape)} does not fit {qkv.shape[1]} fused heads")
    if len(qkv) != len(pages.slots):
        raise ValueError(f"pages describes {len(pages.slots)} rows, and qkv has {len(qkv)}")
    if runs_triton(qkv):
        from stoker.kernels.gpu import paged as gpu

        return gpu.paged_attend(qkv, cache, pages, scales, scale or qkv.shape[2] ** -0.5)
    return paged_attend_reference(qkv, cache, pages, scales, scale)


def paged_attend_reference(
    qkv: Tensor, cache: Tensor, pages: Pages, scales: Tensor | None = None, scale: float | None = None
) -> Tensor:
    heads, size = qkv.shape[1] - cache.shape[1], qkv.shape[2]
    store(cache, scales, pages.new_cells, qkv[:, heads:])
    outputs = []
    for rows, cells, visible in pages.groups:
        q = qkv[rows, :heads].view(len(cells), -1, heads, size).transpose(1, 2)
        kv = cache.index_select(0, cells.view(-1)).view(*cells.shape, -1, size)
        if scales is not None:
            kv = (kv * scales[cells][..., None]).to(q.dtype)
        kv = kv.transpose(1, 2)
        k, v = kv.chunk(2, dim=1) if kv.shape[1] > 1 else (kv, kv)
        if q.shape[2] == 1:  # the heads that share keys pass as queries of one head, which reads them once
            out = F.scaled_dot_product_attention(q.view(*k.shape[:2], -1, size), k, v, visible, scale=scale)
            outputs.append(out.flatten(1, 2))
        else:
            out = F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
            outputs.append(out[0].transpose(0, 1))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
