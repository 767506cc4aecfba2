"""The gradients of linear layers, composed of matmul ops. `own` chooses Stoker's matmul over cuBLAS's."""

from typing import Any

import torch
from torch import Tensor

from stoker.kernels.gpu import activation
from stoker.kernels.gpu.fused_activation import down_gradient, up_and_activate
from stoker.kernels.gpu.matmul import matmul
from stoker.kernels.gpu.sums import bias_gradient

# From this width on, h is computed again in the backward pass: that costs little beside the matmuls.
RECOMPUTE_WIDTH = 2048


def _times(a: Tensor, b: Tensor, own: bool, bias: Tensor | None = None) -> Tensor:
    if own:
        return matmul(a, b, bias)
    return a @ b if bias is None else torch.addmm(bias, a, b)


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, own: bool) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        ctx.save_for_backward(rows, weight)
        ctx.own = own
        return _times(rows, weight.T, own, bias).view(*x.shape[:-1], weight.shape[0])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        d_y = upstream.reshape(-1, upstream.shape[-1])
        return (
            _times(d_y, weight, ctx.own).view(*upstream.shape[:-1], x.shape[1]) if wanted[0] else None,
            _times(d_y.T, x, ctx.own) if wanted[1] else None,
            bias_gradient(d_y) if wanted[2] else None,
            None,
        )


class FeedForward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, up: Tensor, up_bias: Tensor | None, down: Tensor, down_bias: Tensor | None,
        kind: str, own: bool,
    ) -> Tensor:  # fmt: skip
        rows = x.reshape(-1, x.shape[-1])
        h, z = up_and_activate(rows, up, up_bias, kind)
        ctx.save_for_backward(rows, up, down, h if x.shape[-1] < RECOMPUTE_WIDTH else None, z)
        ctx.kind, ctx.own = kind, own
        return _times(h, down.T, own, down_bias).view(*x.shape[:-1], down.shape[0])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x, up, down, h, z), wanted = ctx.saved_tensors, ctx.needs_input_grad
        d_y = upstream.reshape(-1, upstream.shape[-1])
        d_down_bias = bias_gradient(d_y) if wanted[4] else None
        d_down = None
        if wanted[3]:
            d_down = _times(d_y.T, activation.forward(z, ctx.kind) if h is None else h, ctx.own)
        d_z, d_up_bias = down_gradient(d_y, down, z, wanted[2], ctx.kind)
        d_up = _times(d_z.T, x, ctx.own) if wanted[1] else None
        d_x = _times(d_z, up, ctx.own).view(*upstream.shape[:-1], x.shape[1]) if wanted[0] else None
        return d_x, d_up, d_up_bias if wanted[2] else None, d_down, d_down_bias, None, None
