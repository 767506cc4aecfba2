"""Linear layers whose weight W does not train. It may be packed, and may have a low-rank update (Hu et al. 2021).

    W' = W + s B A        y = x W'ᵀ        dx = dy W'        dB = s dyᵀ (x Aᵀ)        dA = s (dy B)ᵀ x

A batch's activations are far larger than its weights. So W' is formed in one pass over W, used by the same matmuls
as in full training, and dropped; the backward pass forms it again. Only dA and dB pass over the activations.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.kernels._linear import apply_to_rows, fuses_activation, linear
from stoker.kernels.activation import Activation, activate, check_kind
from stoker.kernels.backend import activated_width, forces_own, runs_triton, torch_matmul, upcast
from stoker.kernels.overlap import on_side_stream
from stoker.kernels.packed import Frozen, Packed, unpack_reference
from stoker.kernels.quantized import packed_linear

_FEW_ROWS = 256  # up to here, as in decoding, the update is cheaper on the activations than on the weight


def frozen_linear(x: Tensor, weight: Frozen, bias: Tensor | None = None) -> Tensor:
    """`x @ W'.T + bias`, with gradients for x, A and B."""
    weight, bias = _checked(weight, bias, x.shape[-1], x.dtype)
    if torch.is_grad_enabled() or x.numel() > _FEW_ROWS * x.shape[-1]:
        return apply_to_rows(_FrozenLinear, x, bias, runs_triton(x) and forces_own(), *_flatten(weight))
    if weight.layout:
        y = packed_linear(x, Packed(weight.values, weight.layout), bias)
    else:
        y = linear(x, weight.values, bias)
    for rows, a, b in weight.updates():
        y[..., rows].add_(linear(linear(x, a), b), alpha=weight.scale)
    return y


def frozen_linear_reference(x: Tensor, weight: Frozen, bias: Tensor | None = None) -> Tensor:
    """Applies the update to the activations, as the paper does."""
    y = upcast(F.linear(x, expand_reference(Frozen(weight.values, layout=weight.layout), x.dtype), bias)).clone()
    for rows, a, b in weight.updates():
        y[..., rows] += weight.scale * F.linear(F.linear(x, a), b)
    return y.to(x.dtype)


def frozen_feed_forward(
    x: Tensor, up: Frozen, up_bias: Tensor | None, down: Frozen, down_bias: Tensor | None, kind: Activation
) -> Tensor:
    """`feed_forward` with frozen weights."""
    check_kind(kind)
    hidden = activated_width(up.shape[0], kind)
    if not (torch.is_grad_enabled() and fuses_activation(x, hidden)):
        return frozen_linear(activate(frozen_linear(x, up, up_bias), kind), down, down_bias)
    up, up_bias = _checked(up, up_bias, x.shape[-1], x.dtype)
    down, down_bias = _checked(down, down_bias, hidden, x.dtype)
    weights = (*_flatten(up), *_flatten(down))
    return apply_to_rows(_FrozenFeedForward, x, up_bias, down_bias, kind, forces_own(), *weights)


def _checked(weight: Frozen, bias: Tensor | None, inputs: int, dtype: torch.dtype) -> tuple[Frozen, Tensor | None]:
    """Returns the weight and the bias, with the factors and the bias cast to `dtype`."""
    outputs, columns = weight.shape
    if columns != inputs or (bias is not None and bias.shape != (outputs,)):
        raise ValueError(f"a weight of the shape {weight.shape} does not fit its input or its bias")
    if weight.values.requires_grad or (bias is not None and bias.requires_grad):
        raise ValueError("a frozen weight and its bias have no gradient")
    if bias is not None:
        bias = bias.to(dtype)
    a, b = weight.a, weight.b
    if a is None and b is None and not weight.spans:
        return weight, bias
    rows = sum(stop - start for start, stop in weight.spans)
    if a is None or b is None or not rows or len(b) != rows or a.shape != (len(weight.spans) * b.shape[1], inputs):
        raise ValueError("a and b do not fit the weight's spans")
    edges = [0, *_edges(weight), outputs]
    if edges != sorted(edges):
        raise ValueError(f"the spans {weight.spans} must be in order, apart, and within {outputs} rows")
    return weight._replace(a=a.to(dtype), b=b.to(dtype)), bias


def _edges(weight: Frozen) -> list[int]:
    return [edge for span in weight.spans for edge in span]


@torch.no_grad()
def expand(weight: Frozen, dtype: torch.dtype) -> Tensor:
    """Returns W', summed in fp32 and rounded once. It has no gradient."""
    if not (weight.layout or weight.spans):
        return weight.values.to(dtype)
    if runs_triton(weight.values.new_empty(0, dtype=dtype)):
        from stoker.kernels.gpu import dequantize as gpu

        layout = list(weight.layout) if weight.layout else []
        return gpu.expand(weight.values, layout, dtype, weight.a, weight.b, _edges(weight), weight.scale)
    return expand_reference(weight, dtype)


def expand_reference(weight: Frozen, dtype: torch.dtype) -> Tensor:
    wide = torch.promote_types(dtype, torch.float32) if weight.spans else dtype
    whole = unpack_reference(weight.values, weight.layout, wide) if weight.layout else weight.values.to(wide, copy=True)
    for rows, a, b in weight.updates():
        whole[rows].addmm_(b.to(wide), a.to(wide), alpha=weight.scale)
    return whole.to(dtype)


def _mm(a: Tensor, b: Tensor, own: bool, bias: Tensor | None = None) -> Tensor:
    """These layers' gradients also serve the reference path, so only `own` may import Triton."""
    if own:
        from stoker.kernels.gpu import matmul as gpu

        return gpu.matmul(a, b, bias)
    return torch_matmul(a, b, bias)


def _factor_gradients(d_y: Tensor, x: Tensor, weight: Frozen, own: bool) -> tuple[Tensor | None, Tensor | None]:
    """Returns dA and dB. The spans share their two passes over x."""
    if weight.a is None:
        return None, None
    low_rank_xs = _mm(x, weight.a.T, own).chunk(len(weight.spans), 1)
    low_rank_d_ys, d_bs = [], []
    for (rows, _, b), low_rank_x in zip(weight.updates(), low_rank_xs, strict=True):
        low_rank_d_ys.append(_mm(d_y[:, rows], b, own))
        d_bs.append(_mm(d_y[:, rows].T, low_rank_x, own))
    d_a = _mm(torch.cat(low_rank_d_ys, 1).T, x, own).mul_(weight.scale)
    return d_a, torch.cat(d_bs).mul_(weight.scale)


def _flatten(weight: Frozen) -> tuple[Any, ...]:
    """Returns `values`, `a`, `b`, and a tuple of the other fields, because autograd finds no tensor inside a tuple."""
    return weight.values, weight.a, weight.b, (weight.spans, weight.scale, weight.layout)


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Any, own: bool, values: Tensor, a: Any, b: Any, fields: Any) -> Tensor:
        weight = Frozen(values, a, b, *fields)
        ctx.save_for_backward(x if weight.spans else None, values, a, b)
        ctx.fields, ctx.own, ctx.dtype = fields, own, x.dtype
        return _mm(x, expand(weight, x.dtype).T, own, bias)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, values, a, b = ctx.saved_tensors
        weight = Frozen(values, a, b, *ctx.fields)
        d_y = d_out.to(ctx.dtype)
        d_a, d_b = on_side_stream(_factor_gradients, d_y, x, weight, ctx.own)
        d_x = _mm(d_y, expand(weight, ctx.dtype), ctx.own) if ctx.needs_input_grad[0] else None
        return d_x, None, None, None, d_a, d_b, None


class _FrozenFeedForward(torch.autograd.Function):
    """It runs the fused Triton kernels, and keeps h even in a wide model: there is room, and recomputing would show."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, up_bias: Any, down_bias: Any, kind: str, own: bool, *weights: Any) -> Tensor:
        from stoker.kernels.gpu import linear as gpu

        up_values, up_a, up_b, up_fields, down_values, down_a, down_b, down_fields = weights
        up = Frozen(up_values, up_a, up_b, *up_fields)
        down = Frozen(down_values, down_a, down_b, *down_fields)
        h, z = gpu.up_and_activate(x, expand(up, x.dtype), up_bias, kind)
        kept_x = x if up.spans else None
        kept_h = h if down.spans or gpu.h_replaces_up(x, kind) else None
        ctx.save_for_backward(kept_x, kept_h, z, up_values, up_a, up_b, down_values, down_a, down_b)
        ctx.up_fields, ctx.down_fields = up_fields, down_fields
        ctx.kind, ctx.own = kind, own
        return _mm(h, expand(down, x.dtype).T, own, down_bias)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        from stoker.kernels.gpu import linear as gpu

        x, h, z, up_values, up_a, up_b, down_values, down_a, down_b = ctx.saved_tensors
        up = Frozen(up_values, up_a, up_b, *ctx.up_fields)
        down = Frozen(down_values, down_a, down_b, *ctx.down_fields)
        d_y = d_out.to(z.dtype)
        d_down_a, d_down_b = on_side_stream(_factor_gradients, d_y, h, down, ctx.own)
        d_z, _ = gpu.down_backward(d_y, expand(down, z.dtype), z, h, False, ctx.kind)
        d_up_a, d_up_b = on_side_stream(_factor_gradients, d_z, x, up, ctx.own)
        d_x = _mm(d_z, expand(up, z.dtype), ctx.own) if ctx.needs_input_grad[0] else None
        return d_x, None, None, None, None, None, d_up_a, d_up_b, None, None, d_down_a, d_down_b, None
