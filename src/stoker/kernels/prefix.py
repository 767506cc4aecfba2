"""Causal attention in which every query also sees some learned keys and values (Li and Liang 2021).

The softmax over both is a mixture of the two softmaxes, in the ratio of their sums. Given the mixture's output and
log-sum-exp, FlashAttention's backward pass gives the gradients of its own part as it is.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.kernels.backend import runs_triton, upcast
from stoker.kernels.rng import attention_keep_mask, row_keys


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
    """`attend`, after prefix: (length, 2 kv_heads, size), keys before values. Neither `starts` nor dropout hides it."""
    if prefix.shape[1:] != (2 * kv_heads, qkv.shape[3]) or qkv.shape[2] <= 2 * kv_heads or qkv.shape[2] % kv_heads:
        raise ValueError(f"a prefix of the shape {tuple(prefix.shape)} does not fit qkv of {tuple(qkv.shape)}")
    prefix, keys = prefix.to(qkv.dtype), row_keys(qkv, qkv.shape[:2], dropout, keys)
    if runs_triton(qkv):
        return _Mixture.apply(prefix, qkv, starts, keys, kv_heads, 0, dropout, salt)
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
    (batch, length, fused, size), position = qkv.shape, torch.arange(qkv.shape[1], device=qkv.device)
    heads, visible = fused - 2 * kv_heads, position <= position[:, None]
    if starts is not None:
        visible = visible & (position >= starts[:, None, :, None])
    visible = F.pad(visible, (len(prefix), 0), value=True)
    q, both = qkv[:, :, :heads].transpose(1, 2), torch.cat([prefix.expand(batch, -1, -1, -1), qkv[:, :, heads:]], 1)
    k, v = both.transpose(1, 2).repeat_interleave(heads // kv_heads, dim=1).chunk(2, dim=1)
    if keys is None:
        return F.scaled_dot_product_attention(q, k, v, visible).transpose(1, 2)
    weights = upcast((q * size**-0.5) @ k.mT).masked_fill(~visible, -torch.inf).softmax(-1)
    kept = F.pad(attention_keep_mask(keys, salt, heads, length, dropout) / (1 - dropout), (len(prefix), 0), value=1.0)
    return ((weights * kept).to(v.dtype) @ v).transpose(1, 2)


def _by_key_head(x: Tensor, kv_heads: int) -> Tensor:
    """(batch, length, heads, n) as (kv_heads, all of their queries, n), in fp32."""
    return x.unflatten(2, (kv_heads, -1)).movedim(2, 0).float().flatten(1, 3)


def _by_position(x: Tensor, like: Tensor) -> Tensor:
    return x.view(len(x), *like.shape[:2], -1, x.shape[2]).movedim(0, 2).flatten(2, 3)


def _operands(prefix: Tensor, qkv: Tensor, kv_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    k, v = prefix.float().transpose(0, 1).chunk(2)
    return _by_key_head(qkv[:, :, : -2 * kv_heads], kv_heads), k * qkv.shape[3] ** -0.5, v


class _Mixture(torch.autograd.Function):
    """The kernels' log-sum-exps are (batch, heads, length), to the base 2."""

    @staticmethod
    def forward(ctx: Any, prefix: Tensor, qkv: Tensor, starts: Any, keys: Any, kv_heads: int, *options: Any) -> Tensor:
        from stoker.kernels.gpu import attention

        own, lses = attention.forward(qkv, starts, keys, kv_heads, *options)
        q, k, v = _operands(prefix, qkv, kv_heads)
        scores = torch.cat([q @ k.mT, _by_key_head(lses.mT[..., None], kv_heads) * math.log(2)], 2)
        total = scores.logsumexp(2, keepdim=True)
        weights, own_weight = (scores - total).exp().split([len(prefix), 1], 2)
        out = _by_position(weights @ v, qkv).addcmul(own, _by_position(own_weight, qkv)).to(qkv.dtype).contiguous()
        lses = (_by_position(total, qkv)[..., 0].mT / math.log(2)).contiguous()
        ctx.save_for_backward(prefix, weights, out, lses, qkv, starts, keys)
        ctx.options = (kv_heads, *options)
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        from stoker.kernels.gpu import attention

        (prefix, weights, out, lses, qkv, *masks), kv_heads = ctx.saved_tensors, ctx.options[0]
        d_qkv = attention.backward(upstream.to(out.dtype), out, lses, qkv, *masks, *ctx.options)
        (q, k, v), d_out = _operands(prefix, qkv, kv_heads), _by_key_head(upstream, kv_heads)
        d_scores = weights * (d_out @ v.mT - (d_out * _by_key_head(out, kv_heads)).sum(2, keepdim=True))
        d_qkv[:, :, : -2 * kv_heads] += _by_position(d_scores @ k, qkv)
        d_prefix = torch.cat([d_scores.mT @ q * qkv.shape[3] ** -0.5, weights.mT @ d_out]).transpose(0, 1)
        return d_prefix.to(prefix.dtype), d_qkv, *[None] * 6
