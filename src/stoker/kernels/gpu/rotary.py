"""Triton kernels for `rotate`. A row is one head of one token, in halves a and b.

    (a, b) = w * x / rms(x), if there is a weight          y = (a cos - b sin, b cos + a sin)

The gradient rotates dy the other way, then goes through the RMSNorm as in `norm.py`.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.common import (
    Block,
    Pointer,
    Scalar,
    as_rows,
    dense,
    launch,
    resident_programs,
    row_tile,
    sum_partials,
)


@triton.jit
def _halves(start: Pointer, inside: Block, HALF: tl.constexpr) -> Block:
    a, b = tl.load(start, inside, other=0.0), tl.load(start + HALF, inside, other=0.0)
    return a.to(tl.float32), b.to(tl.float32)


@triton.jit
def _angles(cos: Pointer, sin: Pointer, at: Block, inside: Block) -> Block:
    c, s = tl.load(cos + at, inside, other=0.0), tl.load(sin + at, inside, other=0.0)
    return c.to(tl.float32), s.to(tl.float32)


@triton.jit
def _inverse_rms(a: Block, b: Block, valid: Block, eps: Scalar, HALF: tl.constexpr) -> Block:
    return tl.where(valid, tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / (2 * HALF) + eps), 0.0)


@triton.jit(do_not_specialize=["rows", "period"])
def _forward(
    y: Pointer, x: Pointer, cos: Pointer, sin: Pointer, weight: Pointer,
    rows: Scalar, period: Scalar, x_stride: Scalar, eps: Scalar,
    HEADS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < HALF)
    token = row // HEADS
    a, b = _halves(x + token.to(tl.int64) * x_stride + (row % HEADS) * (2 * HALF) + column, inside, HALF)
    c, s = _angles(cos, sin, (token % period).to(tl.int64) * HALF + column, inside)
    if weight is not None:
        wa, wb = _halves(weight + column, column < HALF, HALF)
        r = _inverse_rms(a, b, row < rows, eps, HALF)
        a, b = a * r * wa, b * r * wb
    target = y + row.to(tl.int64) * (2 * HALF) + column
    tl.store(target, a * c - b * s, inside)
    tl.store(target + HALF, b * c + a * s, inside)


@triton.jit(do_not_specialize=["rows", "period"])
def _backward(
    d_x: Pointer, partials: Pointer, d_y: Pointer, x: Pointer, cos: Pointer, sin: Pointer, weight: Pointer,
    rows: Scalar, period: Scalar, x_stride: Scalar, eps: Scalar,
    HEADS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, COLUMNS)[None, :]
    dwa = tl.zeros((ROWS, COLUMNS), tl.float32)
    dwb = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = tl.arange(0, ROWS)[:, None] + first
        inside = (row < rows) & (column < HALF)
        token, at = row // HEADS, row.to(tl.int64) * (2 * HALF) + column
        dya, dyb = _halves(d_y + at, inside, HALF)
        c, s = _angles(cos, sin, (token % period).to(tl.int64) * HALF + column, inside)
        da, db = dya * c + dyb * s, dyb * c - dya * s
        if weight is not None:
            source = x + token.to(tl.int64) * x_stride + (row % HEADS) * (2 * HALF) + column
            a, b = _halves(source, inside, HALF)
            wa, wb = _halves(weight + column, column < HALF, HALF)
            r = _inverse_rms(a, b, row < rows, eps, HALF)
            a, b = a * r, b * r
            dwa += da * a
            dwb += db * b
            da, db = da * wa, db * wb
            along = tl.sum(da * a + db * b, 1, keep_dims=True) / (2 * HALF)
            da, db = r * (da - a * along), r * (db - b * along)
        tl.store(d_x + at, da, inside)
        tl.store(d_x + at + HALF, db, inside)
    if weight is not None:
        mine = partials + tl.program_id(0) * (2 * HALF) + column
        tl.store(mine, tl.sum(dwa, 0, keep_dims=True), column < HALF)
        tl.store(mine + HALF, tl.sum(dwb, 0, keep_dims=True), column < HALF)


def _geometry(like: Tensor, cos: Tensor) -> tuple[int, int, dict[str, int]]:
    """The number of rows, the number of tokens after which the angles repeat, and the constants."""
    heads, size = like.shape[2:]
    rows = like.numel() // size
    if rows >= 2**31 - 2**24:
        raise ValueError(f"{rows} heads in one call are past the kernel's limit; split the batch")
    return rows, cos.numel() // (size // 2), {"HEADS": heads, "HALF": size // 2, **row_tile(size // 2, 1024)}


@torch.library.custom_op("stoker::rotate", mutates_args=())
def forward(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    y, tokens = x.new_empty(x.shape), as_rows(x.flatten(2))
    rows, period, constants = _geometry(x, cos)
    launch(
        _forward, triton.cdiv(rows, constants["ROWS"]),
        y, tokens, dense(cos), dense(sin), dense(weight), rows, period, tokens.stride(0), eps, **constants,
    )  # fmt: skip
    return y


@torch.library.custom_op("stoker::rotate_backward", mutates_args=())
def backward(
    d_y: Tensor, x: Tensor | None, cos: Tensor, sin: Tensor, weight: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of x and of the weight. x is needed only with a weight."""
    d_x, d_weight = _fake_backward(d_y, x, cos, sin, weight, eps)
    rows, period, constants = _geometry(d_y, cos)
    programs = triton.cdiv(rows, constants["ROWS"])
    tokens, partials, stride = None, None, 0
    if x is not None:
        programs, tokens = resident_programs(x, programs), as_rows(x.flatten(2))
        partials, stride = x.new_empty(programs, x.shape[-1], dtype=torch.float32), tokens.stride(0)
    launch(
        _backward, programs,
        d_x, partials, dense(d_y), tokens, dense(cos), dense(sin), dense(weight), rows, period, stride, eps,
        **constants,
    )  # fmt: skip
    return d_x, d_weight if partials is None else sum_partials(partials, d_weight.dtype)


def _fake_backward(
    d_y: Tensor, x: Tensor | None, cos: Tensor, sin: Tensor, weight: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    return d_y.new_empty(d_y.shape), d_y.new_empty(0) if weight is None else weight.new_empty(weight.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, cos, sin, weight, ctx.eps = inputs
    ctx.save_for_backward(None if weight is None else x, cos, sin, weight)


def _gradient(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
    x, cos, sin, weight = ctx.saved_tensors
    d_x, d_weight = backward(d_y, x, cos, sin, weight, ctx.eps)
    return d_x, None, None, None if weight is None else d_weight, None


forward.register_fake(lambda x, *_: x.new_empty(x.shape))
backward.register_fake(_fake_backward)
forward.register_autograd(_gradient, setup_context=_save)
