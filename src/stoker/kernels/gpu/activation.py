"""Triton kernels for `activate`. With σ the logistic function:

gelu     y = x σ(u),  u = √(8/π) (x + 0.044715 x³)      dx = dy σ(u) (1 + x (1 - σ(u)) u')
relu2    y = max(x, 0)²                                  dx = dy 2 max(x, 0)
swiglu   y = x σ(x) z                                    dx = dy z σ(x) (1 + x (1 - σ(x))),  dz = dy x σ(x)
"""  # noqa: RUF002

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.common import Block, Pointer, Scalar, as_rows, launch
from stoker.kernels.gpu.library import custom_op

LINEAR = tl.constexpr(math.sqrt(8 / math.pi))
CUBIC = tl.constexpr(math.sqrt(8 / math.pi) * 0.044715)


@triton.jit
def _sigmoid(x: Block, ROUGH: tl.constexpr) -> Block:
    if ROUGH:  # the hardware's tanh is one instruction, with 11 good bits to bf16's 8
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [0.5 * x], tl.float32, True, 1)
        gate = 0.5 * tanh + 0.5
    else:
        gate = tl.sigmoid(x)
    return gate


@triton.jit
def value_and_slope(stored: Block, KIND: tl.constexpr) -> Block:
    """In fp32. For SwiGLU they are those of the gate alone."""
    x = stored.to(tl.float32)
    if KIND == "relu2":
        positive = tl.where(x < 0, 0.0, x)  # unlike tl.maximum, this lets NaN through
        value, slope = positive * positive, 2 * positive
    elif KIND == "gelu":
        gate = _sigmoid(x * (LINEAR + x * x * CUBIC), stored.dtype == tl.bfloat16)
        value = x * gate
        slope = gate + value * (1 - gate) * (LINEAR + x * x * (3 * CUBIC))
    else:
        gate = _sigmoid(x, stored.dtype == tl.bfloat16)
        value = x * gate
        slope = gate + value * (1 - gate)
    return value, slope


@triton.jit(do_not_specialize=["rows"])
def _activate(
    out: Pointer, x: Pointer, d_y: Pointer, rows: Scalar, x_stride: Scalar,
    WIDTH: tl.constexpr, KIND: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes y to `out`, or, given `d_y`, the gradient of x. WIDTH is the width of y."""
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row = (tl.program_id(0) // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (tl.program_id(0) % ACROSS) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    source, at = x + row * x_stride + column, row * WIDTH + column

    value, slope = value_and_slope(tl.load(source, inside, other=0.0), KIND)
    up = 1.0
    if KIND == "swiglu":
        up = tl.load(source + WIDTH, inside, other=0.0).to(tl.float32)
    if d_y is None:
        tl.store(out + at, value * up, inside)
    else:
        dy = tl.load(d_y + at, inside, other=0.0).to(tl.float32)
        if KIND == "swiglu":
            at += row * WIDTH
            tl.store(out + at + WIDTH, dy * value, inside)
        tl.store(out + at, dy * slope * up, inside)


def _run(out: Tensor, x: Tensor, d_y: Tensor | None, kind: str) -> Tensor:
    rows, width = as_rows(x), x.shape[-1] // (2 if kind == "swiglu" else 1)
    columns = min(1024, max(128, width & -width))  # the largest power of two that divides the width
    tile_rows = 2048 // columns
    launch(
        _activate, triton.cdiv(len(rows), tile_rows) * triton.cdiv(width, columns),
        out, rows, d_y, len(rows), rows.stride(0), WIDTH=width, KIND=kind, ROWS=tile_rows, COLUMNS=columns,
    )  # fmt: skip
    return out


@custom_op("activate")
def forward(x: Tensor, kind: str) -> Tensor:
    return _run(_fake_forward(x, kind), x, None, kind)


@custom_op("activate_backward")
def backward(d_y: Tensor, x: Tensor, kind: str) -> Tensor:
    return _run(x.new_empty(x.shape), x, d_y.contiguous(), kind)


def _fake_forward(x: Tensor, kind: str) -> Tensor:
    return x.new_empty(*x.shape[:-1], x.shape[-1] // (2 if kind == "swiglu" else 1))


def _save(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.kind = inputs[1]


forward.register_fake(_fake_forward)
backward.register_fake(lambda d_y, x, kind: x.new_empty(x.shape))
forward.register_autograd(lambda ctx, d_y: (backward(d_y, *ctx.saved_tensors, ctx.kind), None), setup_context=_save)
