"""Triton kernels for `activate` and `softmax`. With σ the logistic function:

gelu      y = x σ(u),  u = √(8/π) (x + 0.044715 x³)      dx = dy σ(u) (1 + x (1 - σ(u)) u')
relu2     y = max(x, 0)²                                  dx = dy 2 max(x, 0)
swiglu    y = x σ(x) z                                    dx = dy z σ(x) (1 + x (1 - σ(x))),  dz = dy x σ(x)
softmax   y = exp(x - max x) / Σ exp(x - max x)           dx = y ∘ (dy - Σ y ∘ dy)
"""  # noqa: RUF002

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.backend import activated_width
from stoker.kernels.gpu.common import Block, Pointer, Scalar, as_rows, empty_like, launch, row_tile
from stoker.kernels.gpu.library import custom_op

GELU_LINEAR = tl.constexpr(math.sqrt(8 / math.pi))
GELU_CUBIC = tl.constexpr(math.sqrt(8 / math.pi) * 0.044715)


@triton.jit
def _sigmoid(x: Block, APPROXIMATE: tl.constexpr) -> Block:
    if APPROXIMATE:  # the hardware's tanh is one instruction, with 11 good bits to bf16's 8
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [0.5 * x], tl.float32, True, 1)
        gate = 0.5 * tanh + 0.5
    else:
        gate = tl.sigmoid(x)
    return gate


@triton.jit
def activation_and_derivative(stored: Block, KIND: tl.constexpr) -> Block:
    """Returns both in fp32. For SwiGLU they are those of the gate alone, which is SiLU."""
    x = stored.to(tl.float32)
    if KIND == "relu2":
        positive = tl.where(x < 0, 0.0, x)  # unlike tl.maximum, this lets NaN through
        value, derivative = positive * positive, 2 * positive
    elif KIND == "gelu":
        gate = _sigmoid(x * (GELU_LINEAR + x * x * GELU_CUBIC), stored.dtype == tl.bfloat16)
        value = x * gate
        derivative = gate + value * (1 - gate) * (GELU_LINEAR + x * x * (3 * GELU_CUBIC))
    else:
        gate = _sigmoid(x, stored.dtype == tl.bfloat16)
        value = x * gate
        derivative = gate + value * (1 - gate)
    return value, derivative


@triton.jit(do_not_specialize=["rows"])
def _activation_kernel(
    out: Pointer,
    x: Pointer,
    d_y: Pointer,
    rows: Scalar,
    x_stride: Scalar,
    WIDTH: tl.constexpr,
    KIND: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Writes y to `out`, or, given `d_y`, writes dx there. Each program takes one tile of y.

    y and d_y: (rows, WIDTH). x and dx: the same, or (rows, 2 WIDTH) for SwiGLU.
    """
    COLUMN_TILES: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    row = (tl.program_id(0) // COLUMN_TILES).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = (tl.program_id(0) % COLUMN_TILES) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    mask = (row < rows) & (column < WIDTH)
    source = x + row * x_stride + column
    offsets = row * WIDTH + column

    value, derivative = activation_and_derivative(tl.load(source, mask, other=0.0), KIND)
    up = 1.0
    if KIND == "swiglu":
        up = tl.load(source + WIDTH, mask, other=0.0).to(tl.float32)
    if d_y is None:
        tl.store(out + offsets, value * up, mask)
    else:
        dy = tl.load(d_y + offsets, mask, other=0.0).to(tl.float32)
        if KIND == "swiglu":
            offsets += row * WIDTH
            tl.store(out + offsets + WIDTH, dy * value, mask)
        tl.store(out + offsets, dy * derivative * up, mask)


def _launch_activation(out: Tensor, x: Tensor, d_y: Tensor | None, kind: str) -> Tensor:
    rows = as_rows(x)
    width = activated_width(x.shape[-1], kind)
    block_n = min(1024, max(128, width & -width))  # the largest power of two that divides the width
    block_m = 2048 // block_n
    programs = triton.cdiv(len(rows), block_m) * triton.cdiv(width, block_n)
    constants = {"WIDTH": width, "KIND": kind, "BLOCK_M": block_m, "BLOCK_N": block_n}
    launch(_activation_kernel, programs, out, rows, d_y, len(rows), rows.stride(0), **constants)
    return out


def _empty_activation(x: Tensor, kind: str) -> Tensor:
    return x.new_empty(*x.shape[:-1], activated_width(x.shape[-1], kind))


@custom_op("activate", fake=_empty_activation)
def activate(x: Tensor, kind: str) -> Tensor:
    return _launch_activation(_empty_activation(x, kind), x, None, kind)


@custom_op("activate_backward", fake=empty_like)
def activate_backward(x: Tensor, d_y: Tensor, kind: str) -> Tensor:
    return _launch_activation(empty_like(x), x, d_y.contiguous(), kind)


def _save_activation(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
    x, ctx.kind = inputs
    ctx.save_for_backward(x)


def _activation_gradient(ctx: Any, d_y: Tensor) -> tuple[Tensor, None]:
    (x,) = ctx.saved_tensors
    return activate_backward(x, d_y, ctx.kind), None


activate.register_autograd(_activation_gradient, setup_context=_save_activation)


@triton.jit
def _load_columns(
    row_start: Pointer, column: Block, row_mask: Block, WIDTH: tl.constexpr, other: tl.constexpr
) -> Block:
    return tl.load(row_start + column, row_mask & (column < WIDTH), other=other).to(tl.float32)


@triton.jit(do_not_specialize=["rows"])
def _softmax_kernel(
    y: Pointer,
    x: Pointer,
    rows: Scalar,
    stride: Scalar,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """x and y: (rows, WIDTH). Each program takes BLOCK_M whole rows, with a running maximum and sum for each.

    The first tile stays in registers, so a row that fits in it is read once. The rest is read twice, the second time
    from L2.
    """
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    row_mask, column = row < rows, tl.arange(0, BLOCK_N)[None, :]
    x, y = x + row * stride, y + row * WIDTH
    first_tile = _load_columns(x, column, row_mask, WIDTH, float("-inf"))
    row_max = tl.maximum(tl.max(first_tile, 1, keep_dims=True), -3e38)  # finite, so a masked tile gives 0 and not NaN
    row_sum = tl.sum(tl.exp(first_tile - row_max), 1, keep_dims=True)
    for start in range(BLOCK_N, WIDTH, BLOCK_N):
        tile = _load_columns(x, start + column, row_mask, WIDTH, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(tile, 1, keep_dims=True))
        row_max, row_sum = (
            new_max,
            row_sum * tl.exp(row_max - new_max) + tl.sum(tl.exp(tile - new_max), 1, keep_dims=True),
        )
    inverse_sum = 1 / tl.where(row_mask, row_sum, 1.0)
    tl.store(y + column, tl.exp(first_tile - row_max) * inverse_sum, row_mask & (column < WIDTH))
    for start in range(BLOCK_N, WIDTH, BLOCK_N):
        tile = _load_columns(x, start + column, row_mask, WIDTH, float("-inf"))
        tl.store(y + start + column, tl.exp(tile - row_max) * inverse_sum, row_mask & (start + column < WIDTH))


@triton.jit(do_not_specialize=["rows"])
def _softmax_backward_kernel(
    d_x: Pointer,
    d_y: Pointer,
    y: Pointer,
    rows: Scalar,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """The tiling is that of the forward kernel. The first pass finds Σ y ∘ dy, and the second writes dx."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    row_mask, column = row < rows, tl.arange(0, BLOCK_N)[None, :]
    d_x = d_x + row * WIDTH
    d_y = d_y + row * WIDTH
    y = y + row * WIDTH
    first_tile = _load_columns(y, column, row_mask, WIDTH, 0.0)
    d_first_tile = _load_columns(d_y, column, row_mask, WIDTH, 0.0)
    projection = tl.sum(first_tile * d_first_tile, 1, keep_dims=True)
    for start in range(BLOCK_N, WIDTH, BLOCK_N):
        tile = _load_columns(y, start + column, row_mask, WIDTH, 0.0) * _load_columns(
            d_y, start + column, row_mask, WIDTH, 0.0
        )
        projection += tl.sum(tile, 1, keep_dims=True)
    tl.store(d_x + column, first_tile * (d_first_tile - projection), row_mask & (column < WIDTH))
    for start in range(BLOCK_N, WIDTH, BLOCK_N):
        tile = _load_columns(y, start + column, row_mask, WIDTH, 0.0) * (
            _load_columns(d_y, start + column, row_mask, WIDTH, 0.0) - projection
        )
        tl.store(d_x + start + column, tile, row_mask & (start + column < WIDTH))


def _launch_softmax(kernel: Any, like: Tensor, *arguments: Any) -> Tensor:
    out = empty_like(like)
    width = like.shape[-1]
    tile = row_tile(min(width, 16384), 2048)
    launch(kernel, triton.cdiv(like.numel() // width, tile["BLOCK_M"]), out, *arguments, WIDTH=width, **tile)
    return out


@custom_op("softmax", fake=empty_like)
def softmax(x: Tensor) -> Tensor:
    rows = as_rows(x)
    return _launch_softmax(_softmax_kernel, x, rows, len(rows), rows.stride(0))


@custom_op("softmax_backward", fake=empty_like)
def softmax_backward(d_y: Tensor, y: Tensor) -> Tensor:
    return _launch_softmax(_softmax_backward_kernel, y, d_y.contiguous(), y, y.numel() // y.shape[-1])


def _save_softmax(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(output)


softmax.register_autograd(lambda ctx, d_y: softmax_backward(d_y, *ctx.saved_tensors), setup_context=_save_softmax)
