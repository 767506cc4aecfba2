"""Summing rows, for the gradients of biases and norm weights and for split-K matmuls, and scaling them.

Sums add in a fixed order. Atomics would make gradients vary from run to run.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.common import Pointer, Scalar, as_rows, launch, multiprocessors, row_tile
from stoker.kernels.gpu.library import custom_op


@triton.jit(do_not_specialize=["rows", "part_rows"])
def _sum_rows_kernel(
    out: Pointer,
    x: Pointer,
    rows: Scalar,
    part_rows: Scalar,
    width: Scalar,
    x_stride: Scalar,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """x: (rows, width). Row i of `out` is the sum of the i-th `part_rows` rows of x.

    Each program takes BLOCK_N columns of one such part, and adds BLOCK_M rows at a time.
    """
    column_tiles = tl.cdiv(width, BLOCK_N)
    part = tl.program_id(0) // column_tiles
    column = tl.program_id(0) % column_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    end = tl.minimum(rows, (part + 1) * part_rows)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(part * part_rows, end, BLOCK_M):
        row = tl.arange(0, BLOCK_M)[:, None].to(tl.int64) + start
        acc += tl.load(x + row * x_stride + column, (row < end) & (column < width), other=0.0).to(tl.float32)
    tl.store(out + part * width + column, tl.sum(acc, 0), column < width)


def sum_rows_into(out: Tensor, x: Tensor) -> Tensor:
    """Adds up x: (..., width) in fp32, into the elements of `out`. Many rows take two rounds, to fill the GPU."""
    rows = as_rows(x)
    count, width = rows.shape
    parts = 1
    if count > 1024:
        block_m, block_n = 32, 128
        parts = min(count // 128, 1024, triton.cdiv(8 * multiprocessors(x), triton.cdiv(width, block_n)))
    elif count > 32:
        block_m, block_n = 256, 16
    else:
        block_m, block_n = 4, 1024
    sums = out if parts == 1 else x.new_empty(parts, width, dtype=torch.float32)
    programs = parts * triton.cdiv(width, block_n)
    part_rows = triton.cdiv(count, parts)
    launch(_sum_rows_kernel, programs, sums, rows, count, part_rows, width, rows.stride(0), block_m, block_n)
    return out if parts == 1 else sum_rows_into(out, sums)


def _empty_sum(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape[-1], dtype=dtype)


@custom_op("sum_rows", fake=_empty_sum)
def sum_rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    return sum_rows_into(_empty_sum(x, dtype), x)


@triton.jit(do_not_specialize=["rows", "stride"])
def _scale_rows_kernel(
    out: Pointer,
    x: Pointer,
    factors: Pointer,
    rows: Scalar,
    stride: Scalar,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """out[i] = factors[i * stride] x[i], for x: (rows, WIDTH). Each program takes BLOCK_M whole rows."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.arange(0, BLOCK_N)[None, :]
    offsets = row * WIDTH + column
    mask = (row < rows) & (column < WIDTH)
    tl.store(
        out + offsets, tl.load(x + offsets, mask).to(tl.float32) * tl.load(factors + row * stride, row < rows), mask
    )


@custom_op("scale_rows", fake=lambda x, factors, dtype: x.new_empty(x.shape, dtype=dtype))
def scale_rows(x: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiplies each row of a matrix by its own fp32 factor, or all of them by a single one."""
    out = x.new_empty(x.shape, dtype=dtype)
    rows, width = x.shape
    tile = row_tile(width, 2048)
    programs = triton.cdiv(rows, tile["BLOCK_M"])
    stride = factors.expand(rows).stride(0)
    launch(_scale_rows_kernel, programs, out, x.contiguous(), factors, rows, stride, WIDTH=width, **tile)
    return out
