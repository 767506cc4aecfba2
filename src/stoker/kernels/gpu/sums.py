"""Sums over rows, for the gradients of biases and gains and for split matmuls, and the scaling of rows.

Sums add in a fixed order. Atomics would make gradients vary from run to run.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.common import Pointer, Scalar, as_rows, launch, multiprocessors, row_tile
from stoker.kernels.gpu.library import custom_op


@triton.jit(do_not_specialize=["rows", "share"])
def _sum_rows(
    out: Pointer, x: Pointer, rows: Scalar, share: Scalar, width: Scalar, x_stride: Scalar,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Row i of `out` is the sum of the i-th `share` rows of x."""
    across = tl.cdiv(width, COLUMNS)
    part, column = tl.program_id(0) // across, tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    end = tl.minimum(rows, (part + 1) * share)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(part * share, end, ROWS):
        row = tl.arange(0, ROWS)[:, None].to(tl.int64) + first
        total += tl.load(x + row * x_stride + column, (row < end) & (column < width), other=0.0).to(tl.float32)
    tl.store(out + part * width + column, tl.sum(total, 0), column < width)


def sum_rows(x: Tensor, dtype: torch.dtype, into: Tensor | None = None) -> Tensor:
    """x: (..., width) to (width,), added in fp32. Many rows take two rounds, so that the GPU is full."""
    rows, width = as_rows(x), x.shape[-1]
    count, parts = len(rows), 1
    if count > 1024:
        tile_rows, columns = 32, 128
        parts = min(count // 128, 1024, triton.cdiv(8 * multiprocessors(x), triton.cdiv(width, columns)))
    else:
        tile_rows, columns = (256, 16) if count > 32 else (4, 1024)
    if parts > 1:
        out = x.new_empty(parts, width, dtype=torch.float32)
    else:
        out = x.new_empty(width, dtype=dtype) if into is None else into
    launch(
        _sum_rows, parts * triton.cdiv(width, columns),
        out, rows, count, triton.cdiv(count, parts), width, rows.stride(0), ROWS=tile_rows, COLUMNS=columns,
    )  # fmt: skip
    return out if parts == 1 else sum_rows(out, dtype, into)


@triton.jit(do_not_specialize=["rows", "stride"])
def _scale_rows(
    out: Pointer, x: Pointer, factors: Pointer, rows: Scalar, stride: Scalar,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    at, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
    tl.store(out + at, tl.load(x + at, inside).to(tl.float32) * tl.load(factors + row * stride, row < rows), inside)


@custom_op("scale_rows")
def scale_rows(x: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
    """Each row of a matrix times its fp32 factor, or all of them times one."""
    out, tile = x.new_empty(x.shape, dtype=dtype), row_tile(x.shape[1], 2048)
    launch(
        _scale_rows, triton.cdiv(len(x), tile["ROWS"]),
        out, x.contiguous(), factors, len(x), factors.expand(len(x)).stride(0), WIDTH=x.shape[1], **tile,
    )  # fmt: skip
    return out


@custom_op("row_total")
def row_total(x: Tensor, dtype: torch.dtype) -> Tensor:
    return sum_rows(x, dtype)


scale_rows.register_fake(lambda x, factors, dtype: x.new_empty(x.shape, dtype=dtype))
row_total.register_fake(lambda x, dtype: x.new_empty(x.shape[-1], dtype=dtype))
