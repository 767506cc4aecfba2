"""Matmuls in FP8 (Micikevicius et al. 2022): E4M3 for inputs and weights, E5M2 for gradients.

Each operand has one scale, which comes from the steps before (delayed scaling). A cast therefore needs no pass of its
own to find a maximum, and can be part of the kernel that makes the tensor. FP8 tensor cores want the summed dimension
contiguous in both operands, and an operand's two matmuls sum over different ones, so a cast writes both layouts.
A cast saturates, at infinity too, so a loss scaler would not see an overflow: use FP8 beside bf16.

The gradients here are the same for the Triton kernels and for the references, which round as those do.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker import hardware
from stoker.kernels.activation import Activation, activate_reference, is_recomputed
from stoker.kernels.backend import forces_own, runs_triton, upcast
from stoker.kernels.overlap import on_side_stream

MULTIPLE = 16  # of every width
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
_INPUT, _WEIGHT, _GRADIENT = range(3)  # the rows of a layer's scales


class Fp8Scales:
    """The scales of some layers. Pass `scales[layer]` to an op as `fp8`, and call `advance` after each update.

    `state` is (layers, 3, 4). For the input, the weight and the output's gradient, it holds the scale, the largest
    magnitude (amax) in this step, and that of recent steps. The fourth number keeps rows aligned for cuBLAS.
    """

    _INITIAL_AMAX = (32.0, 2.0, 1.0)  # guesses for the first step; the gradient's suits a summed loss
    _HEADROOM = (2.0, 2.0, 16.0)  # how far amax may grow in one step before it is clipped
    _AMAX_DECAY = 0.9

    def __init__(self, layers: int, device: torch.device | str | None = None) -> None:
        largest = torch.tensor([torch.finfo(dtype).max for dtype in (E4M3, E4M3, E5M2)])
        self._scale_per_amax = (torch.tensor(self._HEADROOM) / largest).to(device)
        self.state = self._scale_per_amax.new_empty(layers, 3, 4)
        self.reset()

    def __getitem__(self, layer: int) -> Tensor:
        return self.state[layer]

    def reset(self) -> None:
        self.state.zero_()
        self.state[..., 0] = self._scale_per_amax * self.state.new_tensor(self._INITIAL_AMAX)

    def advance(self) -> None:
        scale, amax, recent_amax, _ = self.state.unbind(-1)
        recent_amax.copy_(torch.maximum(amax.nan_to_num(posinf=0), recent_amax * self._AMAX_DECAY))
        scale.copy_(torch.where(recent_amax > 1e-25, recent_amax * self._scale_per_amax, scale))  # zeros say nothing
        amax.zero_()


class Cast(NamedTuple):
    """A matrix in FP8, in both layouts."""

    rows: Tensor  # (rows, width)
    columns: Tensor  # (width, rows), with zeros up to a multiple of 16 rows
    sums: Tensor  # (parts, width) in fp32, whose sum is that of the rows before rounding; empty unless asked for


def cast(x: Tensor, scale: Tensor, dtype: torch.dtype, sums: bool = False) -> Cast:
    """Casts x: (rows, width). `scale` is one operand's row of `Fp8Scales.state`, whose amax this raises."""
    if runs_triton(x):
        from stoker.kernels.gpu import fp8 as gpu

        return Cast(*gpu.cast(x, scale, dtype, sums))
    return cast_reference(x, scale, dtype, sums)


def cast_reference(x: Tensor, scale: Tensor, dtype: torch.dtype, sums: bool = False) -> Cast:
    x, limit = upcast(x), torch.finfo(dtype).max
    scale[1] = torch.maximum(scale[1], x.abs().max())
    scaled = (x * (1 / scale[0])).clamp(-limit, limit)
    columns = F.pad(scaled.T, (0, -len(x) % MULTIPLE)).contiguous()
    return Cast(scaled.to(dtype), columns.to(dtype), x.sum(0, keepdim=True) if sums else x.new_empty(0))


def cast_activation(z: Tensor, d_h: Tensor | None, kind: Activation, scale: Tensor, sums: bool = False) -> Cast:
    """The activation of z in E4M3, or, given its gradient `d_h`, that of z in E5M2."""
    if runs_triton(z):
        from stoker.kernels.gpu import fp8 as gpu

        return Cast(*gpu.cast_activation(z, d_h, scale, kind, sums))
    if d_h is None:
        return cast_reference(activate_reference(upcast(z), kind), scale, E4M3)
    _, d_z = torch.autograd.functional.vjp(lambda z: activate_reference(z, kind), upcast(z), upcast(d_h))
    return cast_reference(d_z, scale, E5M2, sums)


def scaled_matmul(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    """`a @ b.T + bias` in `dtype`, for FP8 matrices in units of their scales."""
    if runs_triton(a) and forces_own():
        from stoker.kernels.gpu import matmul as gpu

        return gpu.scaled_matmul(a, b.T, dtype, a_scale[:1], b_scale[:1], bias)
    if runs_triton(a):
        # Hopper adds FP8 products with about 14 bits. A gradient's long sums are moved to fp32 as they go.
        forward = a.dtype == E4M3
        return torch._scaled_mm(a, b.T, a_scale[0], b_scale[0], bias, out_dtype=dtype, use_fast_accum=forward)
    wide = torch.promote_types(dtype, torch.float32)
    product = a.to(wide) @ b.to(wide).T * (a_scale[0].to(wide) * b_scale[0])
    return (product if bias is None else product + bias).to(dtype)


def check(x: Tensor, weight: Tensor, scales: Tensor) -> None:
    if scales.shape != (3, 4) or scales.dtype != torch.float32 or scales.device != x.device:
        raise ValueError("fp8 must be one layer of an Fp8Scales on the input's device")
    if weight.shape[1] % MULTIPLE or len(weight) % MULTIPLE or not x.numel():
        raise ValueError(f"FP8 needs some rows, and widths that are multiples of {MULTIPLE}, not {tuple(weight.shape)}")
    if runs_triton(x):
        if x.element_size() != 2:
            raise ValueError("the FP8 kernels take bf16 or fp16 inputs")
        if x.is_cuda and not hardware.has_fp8(x.device):
            raise ValueError("FP8 needs a GPU of compute capability 8.9 or later")


def _sum_rows(sums: Tensor, dtype: torch.dtype) -> Tensor:
    if runs_triton(sums):
        from stoker.kernels.gpu import rows as gpu

        return gpu.sum_rows(sums, dtype)
    return sums.sum(0).to(dtype)


def _forward(x: Cast, weight: Tensor, bias: Tensor | None, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a layer's output, and its transposed weight for `_backward`."""
    w = cast(weight, scales[_WEIGHT], E4M3)
    return scaled_matmul(x.rows, scales[_INPUT], w.rows, scales[_WEIGHT], weight.dtype, bias), w.columns


def _backward(
    d_y: Cast, x_columns: Tensor, w_columns: Tensor, scales: Tensor, dtype: torch.dtype, needs_grad: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Returns the gradients of a layer's input, weight and bias, as far as they are needed."""
    d_x = d_weight = d_bias = None
    if needs_grad[1]:
        d_weight = on_side_stream(scaled_matmul, d_y.columns, scales[_GRADIENT], x_columns, scales[_INPUT], dtype)
    if needs_grad[2]:
        d_bias = on_side_stream(_sum_rows, d_y.sums, dtype)
    if needs_grad[0]:
        d_x = scaled_matmul(d_y.rows, scales[_GRADIENT], w_columns, scales[_WEIGHT], dtype)
    return d_x, d_weight, d_bias


class Linear(torch.autograd.Function):
    """x: (rows, inputs). The scales stay out of `save_for_backward`, because later casts change their amax."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor) -> Tensor:
        inputs = cast(x, scales[_INPUT], E4M3)
        y, w_columns = _forward(inputs, weight, bias, scales)
        ctx.save_for_backward(inputs.columns, w_columns)
        ctx.scales = scales
        return y

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x_columns, w_columns = ctx.saved_tensors
        needs_grad = ctx.needs_input_grad
        d_y = cast(d_out, ctx.scales[_GRADIENT], E5M2, sums=needs_grad[2])
        return *_backward(d_y, x_columns, w_columns, ctx.scales, d_out.dtype, needs_grad), None


class FeedForward(torch.autograd.Function):
    """Two such layers, with the activation inside the casts between them."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        up: Tensor,
        up_bias: Tensor | None,
        down: Tensor,
        down_bias: Tensor | None,
        kind: Activation,
        up_scales: Tensor,
        down_scales: Tensor,
    ) -> Tensor:
        inputs = cast(x, up_scales[_INPUT], E4M3)
        z, up_columns = _forward(inputs, up, up_bias, up_scales)
        h = cast_activation(z, None, kind, down_scales[_INPUT])
        y, down_columns = _forward(h, down, down_bias, down_scales)
        h_columns = None if is_recomputed(x.shape[1]) else h.columns
        ctx.save_for_backward(inputs.columns, up_columns, z, h_columns, down_columns)
        ctx.kind, ctx.scales = kind, (up_scales, down_scales)
        return y

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x_columns, up_columns, z, h_columns, down_columns = ctx.saved_tensors
        up_scales, down_scales = ctx.scales
        needs_grad = ctx.needs_input_grad
        if h_columns is None:
            h_columns = cast_activation(z, None, ctx.kind, down_scales[_INPUT]).columns
        d_y = cast(d_out, down_scales[_GRADIENT], E5M2, sums=needs_grad[4])
        d_h, *d_down = _backward(d_y, h_columns, down_columns, down_scales, z.dtype, (True, *needs_grad[3:5]))
        d_z = cast_activation(z, d_h, ctx.kind, up_scales[_GRADIENT], sums=needs_grad[2])
        return *_backward(d_z, x_columns, up_columns, up_scales, z.dtype, needs_grad), *d_down, None, None, None
