"""The gradients of linear layers, composed of matmul ops. `own` chooses Stoker's matmul over cuBLAS's.

x is (rows, inputs). Under autocast, the upstream gradient may have another dtype.
"""

from typing import Any

import torch
from torch import Tensor

from stoker.kernels.activation import is_recomputed
from stoker.kernels.dense import times
from stoker.kernels.gpu import activation
from stoker.kernels.gpu.fused_activation import down_gradient, up_and_activate
from stoker.kernels.gpu.sums import row_total
from stoker.kernels.overlap import on_side_stream


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, own: bool) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.own = own
        return times(x, weight.T, own, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        d_y = upstream.to(weight.dtype)
        d_weight = on_side_stream(times, d_y.T, x, ctx.own) if wanted[1] else None
        d_bias = on_side_stream(row_total, d_y, d_y.dtype) if wanted[2] else None
        d_x = times(d_y, weight, ctx.own) if wanted[0] else None
        return d_x, d_weight, d_bias, None


class FeedForward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, up: Tensor, up_bias: Tensor | None, down: Tensor, down_bias: Tensor | None,
        kind: str, own: bool,
    ) -> Tensor:  # fmt: skip
        h, z = up_and_activate(x, up, up_bias, kind)
        keeps_h = ctx.needs_input_grad[3] and not is_recomputed(x.shape[-1])
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, up, down, h if keeps_h else None, z)
        ctx.kind, ctx.own = kind, own
        return times(h, down.T, own, down_bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x, up, down, h, z), wanted = ctx.saved_tensors, ctx.needs_input_grad
        d_y = upstream.to(z.dtype)
        d_down_bias = on_side_stream(row_total, d_y, d_y.dtype) if wanted[4] else None
        d_down = None
        if wanted[3]:
            d_down = on_side_stream(times, d_y.T, activation.forward(z, ctx.kind) if h is None else h, ctx.own)
        d_z, sums = down_gradient(d_y, down, z, wanted[2], ctx.kind)
        d_up_bias = on_side_stream(row_total, sums, z.dtype) if wanted[2] else None
        d_up = on_side_stream(times, d_z.T, x, ctx.own) if wanted[1] else None
        d_x = times(d_z, up, ctx.own) if wanted[0] else None
        return d_x, d_up, d_up_bias, d_down, d_down_bias, None, None
