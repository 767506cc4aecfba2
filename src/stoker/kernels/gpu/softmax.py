"""Triton kernels for `softmax`.

    y = exp(x - max x) / Σ exp(x - max x)          dx = y ∘ (dy - Σ y ∘ dy)

A row that fits in one tile is read once. A longer one is read twice, the second time from L2.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.common import Block, Pointer, Scalar, as_rows, launch, row_tile
from stoker.kernels.gpu.library import custom_op


@triton.jit
def _read(start: Pointer, column: Block, valid: Block, WIDTH: tl.constexpr, other: tl.constexpr) -> Block:
    return tl.load(start + column, valid & (column < WIDTH), other=other).to(tl.float32)


@triton.jit(do_not_specialize=["rows"])
def _softmax(
    y: Pointer, x: Pointer, rows: Scalar, stride: Scalar, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    valid, column = row < rows, tl.arange(0, COLUMNS)[None, :]
    x, y = x + row * stride, y + row * WIDTH
    head = _read(x, column, valid, WIDTH, float("-inf"))
    top = tl.maximum(tl.max(head, 1, keep_dims=True), -3e38)  # finite, so a masked tile gives 0 and not NaN
    total = tl.sum(tl.exp(head - top), 1, keep_dims=True)
    for first in range(COLUMNS, WIDTH, COLUMNS):
        more = _read(x, first + column, valid, WIDTH, float("-inf"))
        new_top = tl.maximum(top, tl.max(more, 1, keep_dims=True))
        top, total = new_top, total * tl.exp(top - new_top) + tl.sum(tl.exp(more - new_top), 1, keep_dims=True)
    share = 1 / tl.where(valid, total, 1.0)
    tl.store(y + column, tl.exp(head - top) * share, valid & (column < WIDTH))
    for first in range(COLUMNS, WIDTH, COLUMNS):
        more = _read(x, first + column, valid, WIDTH, float("-inf"))
        tl.store(y + first + column, tl.exp(more - top) * share, valid & (first + column < WIDTH))


@triton.jit(do_not_specialize=["rows"])
def _softmax_gradient(
    d_x: Pointer, d_y: Pointer, y: Pointer, rows: Scalar, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    valid, column = row < rows, tl.arange(0, COLUMNS)[None, :]
    d_x, d_y, y = d_x + row * WIDTH, d_y + row * WIDTH, y + row * WIDTH
    head, d_head = _read(y, column, valid, WIDTH, 0.0), _read(d_y, column, valid, WIDTH, 0.0)
    along = tl.sum(head * d_head, 1, keep_dims=True)
    for first in range(COLUMNS, WIDTH, COLUMNS):
        more = _read(y, first + column, valid, WIDTH, 0.0) * _read(d_y, first + column, valid, WIDTH, 0.0)
        along += tl.sum(more, 1, keep_dims=True)
    tl.store(d_x + column, head * (d_head - along), valid & (column < WIDTH))
    for first in range(COLUMNS, WIDTH, COLUMNS):
        more = _read(y, first + column, valid, WIDTH, 0.0) * (_read(d_y, first + column, valid, WIDTH, 0.0) - along)
        tl.store(d_x + first + column, more, valid & (first + column < WIDTH))


def _run(kernel: Any, like: Tensor, *arguments: Any) -> Tensor:
    out, width = like.new_empty(like.shape), like.shape[-1]
    tile = row_tile(min(width, 16384), 2048)
    launch(kernel, triton.cdiv(like.numel() // width, tile["ROWS"]), out, *arguments, WIDTH=width, **tile)
    return out


@custom_op("softmax")
def forward(x: Tensor) -> Tensor:
    rows = as_rows(x)
    return _run(_softmax, x, rows, len(rows), rows.stride(0))


@custom_op("softmax_backward")
def backward(d_y: Tensor, y: Tensor) -> Tensor:
    return _run(_softmax_gradient, y, d_y.contiguous(), y, y.numel() // y.shape[-1])


def _save(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(output)


forward.register_fake(lambda x: x.new_empty(x.shape))
backward.register_fake(lambda d_y, y: y.new_empty(y.shape))
forward.register_autograd(lambda ctx, d_y: backward(d_y, *ctx.saved_tensors), setup_context=_save)
