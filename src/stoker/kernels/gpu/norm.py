"""Triton kernels for `add_norm`. With s the residual stream and p the dropout rate:

    s = residual + keep * x / (1 - p)        n = (s - mean(s)) * r,   r = 1 / sqrt(var(s) + eps)
    y = n * w + b

    g = dy * w        ds += r * (g - mean(g) - n * mean(g * n))        dw = Σ dy * n        db = Σ dy

RMSNorm leaves out mean(s) and mean(g). The backward pass recomputes n from s, and the mask from the rows' seeds.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.dropout import threshold as keep_threshold
from stoker.kernels.gpu.common import (
    Block,
    Pointer,
    Scalar,
    as_rows,
    ceil_div,
    contiguous,
    empty_like,
    launch,
    multiprocessors,
    row_tile,
)
from stoker.kernels.gpu.dropout import apply_dropout
from stoker.kernels.gpu.library import custom_op
from stoker.kernels.gpu.rows import sum_rows
from stoker.kernels.overlap import on_side_stream

_TILE_ELEMENTS = 2048


@triton.jit
def _standardize(s: Block, mask: Block, eps: Scalar, WIDTH: tl.constexpr, CENTER: tl.constexpr) -> Block:
    if CENTER:
        s = tl.where(mask, s - tl.sum(s, 1, keep_dims=True) / WIDTH, 0.0)
    rstd = tl.rsqrt(tl.sum(s * s, 1, keep_dims=True) / WIDTH + eps)
    return s * rstd, rstd


@triton.jit(do_not_specialize=["rows", "salt", "threshold"])
def _add_norm_kernel(
    normed: Pointer,
    summed: Pointer,
    x: Pointer,
    residual: Pointer,
    weight: Pointer,
    bias: Pointer,
    seeds: Pointer,
    rows: Scalar,
    x_stride: Scalar,
    eps: Scalar,
    salt: Scalar,
    threshold: Scalar,
    keep_scale: Scalar,
    WIDTH: tl.constexpr,
    CENTER: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Writes y to `normed` and s to `summed`, both (rows, WIDTH). Each program holds BLOCK_M whole rows."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.arange(0, BLOCK_N)[None, :]
    mask = (row < rows) & (column < WIDTH)
    offsets = row * WIDTH + column

    s = tl.load(x + row * x_stride + column, mask, other=0.0).to(tl.float32)
    if seeds is not None:
        s = apply_dropout(s, tl.load(seeds + row, row < rows, other=0), column, salt, threshold, keep_scale)
    if residual is not None:
        s += tl.load(residual + offsets, mask, other=0.0).to(tl.float32)
    s = s.to(summed.dtype.element_ty)  # normalise the rounded value, which is what the backward pass sees
    tl.store(summed + offsets, s, mask)

    n, _ = _standardize(s.to(tl.float32), mask, eps, WIDTH, CENTER)
    y = n * tl.load(weight + column, column < WIDTH, other=0.0).to(tl.float32)
    if bias is not None:
        y += tl.load(bias + column, column < WIDTH, other=0.0).to(tl.float32)
    tl.store(normed + offsets, y, mask)


@triton.jit(do_not_specialize=["rows", "salt", "threshold"])
def _add_norm_backward_kernel(
    d_residual: Pointer,
    d_x: Pointer,
    partials: Pointer,
    d_normed: Pointer,
    d_summed: Pointer,
    summed: Pointer,
    weight: Pointer,
    seeds: Pointer,
    rows: Scalar,
    eps: Scalar,
    salt: Scalar,
    threshold: Scalar,
    keep_scale: Scalar,
    WIDTH: tl.constexpr,
    CENTER: tl.constexpr,
    BIAS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Writes ds to `d_residual`, and with dropout the masked ds to `d_x`.

    The programs take turns at tiles of BLOCK_M whole rows. Each adds up its own [dw | db], into its row of `partials`.
    """
    column = tl.arange(0, BLOCK_N)[None, :]
    w = tl.load(weight + column, column < WIDTH, other=0.0).to(tl.float32)
    dw = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    db = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(tl.program_id(0) * BLOCK_M, rows, tl.num_programs(0) * BLOCK_M):
        row = tl.arange(0, BLOCK_M)[:, None].to(tl.int64) + start
        mask = (row < rows) & (column < WIDTH)
        offsets = row * WIDTH + column
        s = tl.load(summed + offsets, mask, other=0.0).to(tl.float32)
        dy = tl.load(d_normed + offsets, mask, other=0.0).to(tl.float32)
        ds = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        if d_summed is not None:
            ds = tl.load(d_summed + offsets, mask, other=0.0).to(tl.float32)

        n, rstd = _standardize(s, mask, eps, WIDTH, CENTER)
        dw += tl.where(mask, dy * n, 0.0)  # with eps = 0, n is NaN in a row past the end
        if BIAS:
            db += dy
        g = dy * w
        projection = n * (tl.sum(g * n, 1, keep_dims=True) / WIDTH)
        if CENTER:
            projection += tl.sum(g, 1, keep_dims=True) / WIDTH
        ds += rstd * (g - projection)
        tl.store(d_residual + offsets, ds, mask)
        if seeds is not None:
            seed = tl.load(seeds + row, row < rows, other=0)
            tl.store(d_x + offsets, apply_dropout(ds, seed, column, salt, threshold, keep_scale), mask)

    partial = partials + tl.program_id(0) * (1 + BIAS) * WIDTH + column
    tl.store(partial, tl.sum(dw, 0, keep_dims=True), column < WIDTH)
    if BIAS:
        tl.store(partial + WIDTH, tl.sum(db, 0, keep_dims=True), column < WIDTH)


@custom_op("add_norm", fake=lambda x, *_: (empty_like(x), empty_like(x)))
def add_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    seeds: Tensor | None,
    center: bool,
    eps: float,
    dropout: float,
    salt: int,
) -> tuple[Tensor, Tensor]:
    normed, summed = empty_like(x), empty_like(x)
    rows = as_rows(x)
    tile = row_tile(x.shape[-1], _TILE_ELEMENTS)
    launch(
        _add_norm_kernel,
        triton.cdiv(len(rows), tile["BLOCK_M"]),
        normed,
        summed,
        rows,
        contiguous(residual),
        contiguous(weight),
        contiguous(bias),
        contiguous(seeds),
        len(rows),
        rows.stride(0),
        eps,
        salt,
        keep_threshold(dropout),
        1 / (1 - dropout),
        WIDTH=x.shape[-1],
        CENTER=center,
        **tile,
    )
    return normed, summed


def _empty_gradients(summed: Tensor, seeds: Tensor | None, has_bias: bool, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    width = summed.shape[-1]
    tiles = ceil_div(summed.numel() // width, row_tile(width, _TILE_ELEMENTS)["BLOCK_M"])
    programs = min(tiles, 4 * multiprocessors(summed))
    d_x = summed.new_empty(0 if seeds is None else summed.shape)
    partials = summed.new_empty(programs, 2 * width if has_bias else width, dtype=torch.float32)
    return torch.empty_like(summed), d_x, partials


@custom_op("add_norm_backward", fake=_empty_gradients)
def add_norm_backward(
    summed: Tensor,
    seeds: Tensor | None,
    has_bias: bool,
    weight: Tensor,
    d_normed: Tensor,
    d_summed: Tensor | None,
    center: bool,
    eps: float,
    dropout: float,
    salt: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns ds, dx, which is empty without dropout, and rows whose sum is [dw | db]."""
    d_residual, d_x, partials = _empty_gradients(summed, seeds, has_bias)
    width = summed.shape[-1]
    launch(
        _add_norm_backward_kernel,
        len(partials),
        d_residual,
        None if seeds is None else d_x,
        partials,
        contiguous(d_normed),
        contiguous(d_summed),
        summed,
        contiguous(weight),
        contiguous(seeds),
        summed.numel() // width,
        eps,
        salt,
        keep_threshold(dropout),
        1 / (1 - dropout),
        WIDTH=width,
        CENTER=center,
        BIAS=int(has_bias),
        **row_tile(width, _TILE_ELEMENTS),
    )
    return d_residual, d_x, partials


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, residual, weight, bias, seeds, *ctx.options = inputs
    ctx.has_residual = residual is not None
    ctx.has_bias = bias is not None
    ctx.save_for_backward(output[1], weight, seeds)
    ctx.set_materialize_grads(False)  # nothing uses the last norm's sum, and reading zeros for it would cost time


def _gradient(ctx: Any, d_normed: Tensor | None, d_summed: Tensor | None) -> tuple[Tensor | None, ...]:
    summed, weight, seeds = ctx.saved_tensors
    if d_normed is None:
        d_normed = torch.zeros_like(summed)
    d_sum, d_x, partials = add_norm_backward(summed, seeds, ctx.has_bias, weight, d_normed, d_summed, *ctx.options)
    if seeds is None:
        d_x = d_sum
    d_residual = d_sum if ctx.has_residual else None
    d_weight = d_bias = None
    if any(ctx.needs_input_grad[2:4]):
        d_affine = on_side_stream(sum_rows, partials, weight.dtype).view(-1, len(weight))
        d_weight = d_affine[0]
        d_bias = d_affine[1] if ctx.has_bias else None
    return d_x, d_residual, d_weight, d_bias, None, None, None, None, None


add_norm.register_autograd(_gradient, setup_context=_save)
