"""Linear layers whose weight W does not train. It may be packed, and may have a low-rank update (Hu et al. 2021).

    W' = W + s B A        y = x W'ᵀ        dx = dy W'        dB = s dyᵀ (x Aᵀ)        dA = s (dy B)ᵀ x

A batch's activations are far larger than its weights. So W' is formed in one pass over W, used by the same matmuls
as in full training, and dropped; the backward pass forms it again. Only dA and dB pass over the activations.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.kernels.activation import Activation, activate, check_kind
from stoker.kernels.backend import insists, runs_triton, upcast
from stoker.kernels.dense import fuses, linear, on_rows, times
from stoker.kernels.overlap import on_side_stream
from stoker.kernels.packed import Layout, unpack_reference
from stoker.kernels.quantized import Packed, packed_linear

_FEW_ROWS = 256  # up to here, as in decoding, the update is cheaper on the activations than on the weight


class Frozen(NamedTuple):
    """Each of the `spans` of W's rows, such as Q and V of a fused matrix, has an update of its own."""

    values: Tensor  # (outputs, inputs), or with a `layout` the packed rows
    a: Tensor | None = None  # (spans * rank, inputs)
    b: Tensor | None = None  # (the rows of all spans, rank)
    spans: tuple[tuple[int, int], ...] = ()
    scale: float = 1.0
    layout: Layout | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), self.layout.columns if self.layout else self.values.shape[1]

    def updates(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """The rows, A and B of each span."""
        if self.a is not None and self.b is not None:
            factors = self.a.chunk(len(self.spans)), self.b.split([stop - start for start, stop in self.spans])
            yield from zip((slice(*span) for span in self.spans), *factors, strict=True)


def _checked(weight: Frozen, x: Tensor, inputs: int, bias: Tensor | None) -> Frozen:
    """With its factors in x's dtype."""
    a, b, (outputs, columns) = weight.a, weight.b, weight.shape
    if columns != inputs or (bias is not None and bias.shape != (outputs,)):
        raise ValueError(f"a weight of the shape {weight.shape} does not fit its input or its bias")
    if weight.values.requires_grad or (bias is not None and bias.requires_grad):
        raise ValueError("a frozen weight and its bias have no gradient")
    if a is None and b is None and not weight.spans:
        return weight
    edges, rows = [0, *sum(weight.spans, ()), outputs], sum(stop - start for start, stop in weight.spans)
    if a is None or b is None or not rows or len(b) != rows or a.shape != (len(weight.spans) * b.shape[1], inputs):
        raise ValueError("a and b do not fit the weight's spans")
    if edges != sorted(edges):
        raise ValueError(f"the spans {weight.spans} must be in order, apart, and within {outputs} rows")
    return weight._replace(a=a.to(x.dtype), b=b.to(x.dtype))


@torch.no_grad()
def expand(weight: Frozen, dtype: torch.dtype) -> Tensor:
    """W', summed in fp32 and rounded once. It has no gradient."""
    if not (weight.layout or weight.spans):
        return weight.values.to(dtype)
    if runs_triton(weight.values.new_empty(0, dtype=dtype)):
        from stoker.kernels.gpu.lora import expand as own

        spans, layout = [*sum(weight.spans, ())], [*(weight.layout or ())]
        return own(weight.values, weight.a, weight.b, spans, weight.scale, layout, dtype)
    return expand_reference(weight, dtype)


def expand_reference(weight: Frozen, dtype: torch.dtype) -> Tensor:
    wide = torch.promote_types(dtype, torch.float32) if weight.spans else dtype
    whole = unpack_reference(weight.values, weight.layout, wide) if weight.layout else weight.values.to(wide, copy=True)
    for rows, a, b in weight.updates():
        whole[rows].addmm_(b.to(wide), a.to(wide), alpha=weight.scale)
    return whole.to(dtype)


def factor_gradients(d_y: Tensor, x: Tensor, weight: Frozen, own: bool) -> tuple[Tensor | None, Tensor | None]:
    """dA and dB. The spans share their two passes over x."""
    if weight.a is None:
        return None, None
    narrow_xs, narrow_d_ys, d_bs = times(x, weight.a.T, own).chunk(len(weight.spans), 1), [], []
    for (rows, _, b), narrow_x in zip(weight.updates(), narrow_xs, strict=True):
        narrow_d_ys.append(times(d_y[:, rows], b, own))
        d_bs.append(times(d_y[:, rows].T, narrow_x, own))
    return times(torch.cat(narrow_d_ys, 1).T, x, own).mul_(weight.scale), torch.cat(d_bs).mul_(weight.scale)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, own: bool, rest: tuple[Any, ...], *tensors: Any) -> Tensor:
        """The weight is `Frozen(*tensors, *rest)`, taken apart because autograd looks into no tuple."""
        weight = Frozen(*tensors, *rest)
        ctx.save_for_backward(x if weight.spans else None, *tensors)
        ctx.own, ctx.rest, ctx.dtype = own, rest, x.dtype
        return times(x, expand(weight, x.dtype).T, own, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x, *tensors), d_y = ctx.saved_tensors, upstream.to(ctx.dtype)
        weight = Frozen(*tensors, *ctx.rest)
        d_factors = on_side_stream(factor_gradients, d_y, x, weight, ctx.own)
        d_x = times(d_y, expand(weight, ctx.dtype), ctx.own) if ctx.needs_input_grad[0] else None
        return d_x, None, None, None, None, *d_factors


def frozen_linear(x: Tensor, weight: Frozen, bias: Tensor | None = None) -> Tensor:
    """`x @ W'.T + bias`, with gradients for x, A and B."""
    weight = _checked(weight, x, x.shape[-1], bias)
    bias = None if bias is None else bias.to(x.dtype)
    if torch.is_grad_enabled() or x.numel() > _FEW_ROWS * x.shape[-1]:
        return on_rows(_Linear, x, bias, runs_triton(x) and insists(), weight[3:], *weight[:3])
    y = (
        packed_linear(x, Packed(weight.values, weight.layout), bias)
        if weight.layout
        else linear(x, weight.values, bias)
    )
    for rows, a, b in weight.updates():
        y[..., rows].add_(linear(linear(x, a), b), alpha=weight.scale)
    return y


def frozen_linear_reference(x: Tensor, weight: Frozen, bias: Tensor | None = None) -> Tensor:
    """As the paper has it, with the update on the activations."""
    y = upcast(F.linear(x, expand_reference(Frozen(weight.values, layout=weight.layout), x.dtype), bias)).clone()
    for rows, a, b in weight.updates():
        y[..., rows] += weight.scale * F.linear(F.linear(x, a), b)
    return y.to(x.dtype)


def frozen_feed_forward(
    x: Tensor, up: Frozen, up_bias: Tensor | None, down: Frozen, down_bias: Tensor | None, kind: Activation
) -> Tensor:
    """`feed_forward` with frozen weights."""
    check_kind(kind)
    hidden = up.shape[0] // (2 if kind == "swiglu" else 1)
    if not (torch.is_grad_enabled() and fuses(x, hidden)):
        return frozen_linear(activate(frozen_linear(x, up, up_bias), kind), down, down_bias)
    from stoker.kernels.gpu.lora import FeedForward

    up, down = _checked(up, x, x.shape[-1], up_bias), _checked(down, x, hidden, down_bias)
    biases = (None if bias is None else bias.to(x.dtype) for bias in (up_bias, down_bias))
    return on_rows(FeedForward, x, *biases, kind, insists(), up[3:], down[3:], *up[:3], *down[:3])
