"""Triton kernels for `add_norm`.

    s = residual + keep * x / (1 - p)        n = (s - mean(s)) * r,   r = 1 / sqrt(var(s) + eps)
    y = n * w + b

    g = dy * w        ds += r * (g - mean(g) - n * mean(g * n))        dw = Σ dy * n        db = Σ dy

RMSNorm leaves out mean(s) and mean(g). The backward pass recomputes n and the mask from s and the keys.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels import rng as masks
from stoker.kernels.gpu.common import (
    Block,
    Pointer,
    Scalar,
    as_rows,
    dense,
    launch,
    multiprocessors,
    row_tile,
)
from stoker.kernels.gpu.dropout import drop
from stoker.kernels.gpu.library import custom_op
from stoker.kernels.gpu.sums import row_total
from stoker.kernels.overlap import on_side_stream


@triton.jit
def _standardize(s: Block, inside: Block, eps: Scalar, WIDTH: tl.constexpr, CENTER: tl.constexpr) -> Block:
    if CENTER:
        s = tl.where(inside, s - tl.sum(s, 1, keep_dims=True) / WIDTH, 0.0)
    r = tl.rsqrt(tl.sum(s * s, 1, keep_dims=True) / WIDTH + eps)
    return s * r, r


@triton.jit(do_not_specialize=["rows", "salt", "threshold"])
def _add_norm(
    normed: Pointer, stream: Pointer, x: Pointer, residual: Pointer, weight: Pointer, bias: Pointer,
    keys: Pointer, rows: Scalar, x_stride: Scalar, eps: Scalar, salt: Scalar, threshold: Scalar, boost: Scalar,
    WIDTH: tl.constexpr, CENTER: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    at = row * WIDTH + column

    s = tl.load(x + row * x_stride + column, inside, other=0.0).to(tl.float32)
    if keys is not None:
        s = drop(s, tl.load(keys + row, row < rows, other=0), column, salt, threshold, boost)
    if residual is not None:
        s += tl.load(residual + at, inside, other=0.0).to(tl.float32)
    s = s.to(stream.dtype.element_ty)  # normalise the rounded value, which is what the backward pass sees
    tl.store(stream + at, s, inside)

    n, _ = _standardize(s.to(tl.float32), inside, eps, WIDTH, CENTER)
    y = n * tl.load(weight + column, column < WIDTH, other=0.0).to(tl.float32)
    if bias is not None:
        y += tl.load(bias + column, column < WIDTH, other=0.0).to(tl.float32)
    tl.store(normed + at, y, inside)


@triton.jit(do_not_specialize=["rows", "salt", "threshold"])
def _add_norm_gradient(
    d_sum: Pointer, d_x: Pointer, partials: Pointer, d_normed: Pointer, d_stream: Pointer, stream: Pointer,
    weight: Pointer, keys: Pointer, rows: Scalar, eps: Scalar, salt: Scalar, threshold: Scalar, boost: Scalar,
    WIDTH: tl.constexpr, CENTER: tl.constexpr, BIAS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, COLUMNS)[None, :]
    w = tl.load(weight + column, column < WIDTH, other=0.0).to(tl.float32)
    dw = tl.zeros((ROWS, COLUMNS), tl.float32)
    db = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = tl.arange(0, ROWS)[:, None].to(tl.int64) + first
        inside = (row < rows) & (column < WIDTH)
        at = row * WIDTH + column
        s = tl.load(stream + at, inside, other=0.0).to(tl.float32)
        dy = tl.load(d_normed + at, inside, other=0.0).to(tl.float32)
        ds = tl.zeros((ROWS, COLUMNS), tl.float32)
        if d_stream is not None:
            ds = tl.load(d_stream + at, inside, other=0.0).to(tl.float32)

        n, r = _standardize(s, inside, eps, WIDTH, CENTER)
        dw += tl.where(inside, dy * n, 0.0)  # with eps = 0, n is NaN in a row past the end
        if BIAS:
            db += dy
        g = dy * w
        along = n * (tl.sum(g * n, 1, keep_dims=True) / WIDTH)
        if CENTER:
            along += tl.sum(g, 1, keep_dims=True) / WIDTH
        ds += r * (g - along)
        tl.store(d_sum + at, ds, inside)
        if keys is not None:
            key = tl.load(keys + row, row < rows, other=0)
            tl.store(d_x + at, drop(ds, key, column, salt, threshold, boost), inside)

    mine = partials + tl.program_id(0) * (1 + BIAS) * WIDTH + column
    tl.store(mine, tl.sum(dw, 0, keep_dims=True), column < WIDTH)
    if BIAS:
        tl.store(mine + WIDTH, tl.sum(db, 0, keep_dims=True), column < WIDTH)


@custom_op("add_norm")
def forward(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, keys: Tensor | None,
    center: bool, eps: float, dropout: float, salt: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    normed, stream = _fake_forward(x)
    rows = as_rows(x)
    tile = row_tile(x.shape[-1], 2048)
    launch(
        _add_norm, triton.cdiv(len(rows), tile["ROWS"]),
        normed, stream, rows, dense(residual), dense(weight), dense(bias), dense(keys),
        len(rows), rows.stride(0), eps, salt, masks.threshold(dropout), 1 / (1 - dropout),
        WIDTH=x.shape[-1], CENTER=center, **tile,
    )  # fmt: skip
    return normed, stream


@custom_op("add_norm_backward")
def backward(
    d_normed: Tensor, d_stream: Tensor | None, stream: Tensor, weight: Tensor, keys: Tensor | None,
    bias: bool, center: bool, eps: float, dropout: float, salt: int,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Returns the gradients of the sum and of x (empty without dropout), and each program's of [weight | bias]."""
    d_sum, d_x, partials = _fake_backward(d_normed, d_stream, stream, weight, keys, bias)
    width, programs = stream.shape[-1], len(partials)
    rows, tile = stream.numel() // width, row_tile(width, 2048)
    launch(
        _add_norm_gradient, programs,
        d_sum, None if keys is None else d_x, partials, dense(d_normed), dense(d_stream), stream,
        dense(weight), dense(keys), rows, eps, salt, masks.threshold(dropout), 1 / (1 - dropout),
        WIDTH=width, CENTER=center, BIAS=int(bias), **tile,
    )  # fmt: skip
    return d_sum, d_x, partials


def _fake_forward(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape)


def _fake_backward(
    d_normed: Tensor, d_stream: Any, stream: Tensor, weight: Tensor, keys: Any, bias: bool, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    d_x = stream.new_empty(0 if keys is None else stream.shape)
    width = int(stream.shape[-1])  # rounding a symbolic size to a power of two takes minutes
    tiles = -(-stream.numel() // (width * row_tile(width, 2048)["ROWS"]))
    programs = min(tiles, 4 * multiprocessors(stream))
    return torch.empty_like(stream), d_x, stream.new_empty(programs, (1 + bias) * width, dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, residual, weight, bias, keys, *ctx.options = inputs
    ctx.has_residual, ctx.has_bias = residual is not None, bias is not None
    ctx.save_for_backward(output[1], weight, keys)
    ctx.set_materialize_grads(False)  # the last norm's stream is unused; do not read zeros for it


def _gradient(ctx: Any, d_normed: Tensor | None, d_stream: Tensor | None) -> tuple[Tensor | None, ...]:
    stream, weight, keys = ctx.saved_tensors
    if d_normed is None:
        d_normed = torch.zeros_like(stream)
    d_sum, d_x, partials = backward(d_normed, d_stream, stream, weight, keys, ctx.has_bias, *ctx.options)
    d_weight = d_bias = None
    if any(ctx.needs_input_grad[2:4]):
        d_affine = on_side_stream(row_total, partials, weight.dtype).view(1 + ctx.has_bias, -1)
        d_weight, d_bias = d_affine[0], d_affine[1] if ctx.has_bias else None
    d_residual = d_sum if ctx.has_residual else None
    return d_sum if keys is None else d_x, d_residual, d_weight, d_bias, None, None, None, None, None


forward.register_fake(_fake_forward)
backward.register_fake(_fake_backward)
forward.register_autograd(_gradient, setup_context=_save)
