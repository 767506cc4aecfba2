"""Rounding rows to int8 or FP8, each with a scale of its own, as `packed.round_rows` does:

scale = max |x| / the largest level        level = round(x / scale)
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels import packed
from stoker.kernels.gpu.common import Block, Pointer, empty_aligned, launch
from stoker.kernels.packed import Layout

DTYPES = {packed.INT8: torch.int8, packed.FP8: torch.float8_e4m3fn}
INT8_STEP = tl.constexpr(1 / packed.LARGEST[packed.INT8])
FP8_STEP = tl.constexpr(1 / packed.LARGEST[packed.FP8])
_MAX_TILE = 16384  # a row of up to this many stays in registers, and a longer one is read twice


@triton.jit
def scale_for(amax: Block, DTYPE: tl.constexpr) -> Block:
    return tl.maximum(amax, 1e-30, tl.PropagateNan.ALL) * (INT8_STEP if DTYPE.is_int() else FP8_STEP)


@triton.jit
def magnitude(x: Block) -> Block:
    """NaN counts as infinite. A maximum would drop it, and an integer cannot hold it."""
    return tl.where(x == x, tl.abs(x), float("inf"))


@triton.jit
def quantize(x: Block, scale: Block, DTYPE: tl.constexpr) -> Block:
    """Adding 1.5 · 2^23 steps pushes out the bits below a step, and rounds ties to even. FP8 has 8 steps an octave."""
    # The clamp also keeps the product from fusing with the sum, which would round otherwise than the reference.
    level = tl.clamp(x * tl.div_rn(1.0, scale), -448.0, 448.0)
    if DTYPE.is_int():
        levels = (level + 1.5 * 2**23).to(tl.int32, bitcast=True).to(tl.int8)
    else:
        octave = tl.maximum((level.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True), 1 / 64)
        levels = (level + octave * (1.5 * 2**20) - octave * (1.5 * 2**20)).to(DTYPE)
    return levels


@triton.jit
def _load_without_outliers(x: Pointer, marks: Pointer, outliers: Pointer, column: Block, WIDTH: tl.constexpr) -> Block:
    """Returns a row's values with zeros for the outliers, which it stores to `outliers`."""
    values = tl.load(x + column, column < WIDTH, other=0.0).to(tl.float32)
    if marks is not None:
        mark = tl.load(marks + column, column < WIDTH, other=0).to(tl.int32)
        tl.store(outliers + mark - 1, values, mark > 0)
        values = tl.where(mark > 0, 0.0, values)
    return values


@triton.jit
def _quantize_rows_kernel(
    out: Pointer,
    scales: Pointer,
    outliers: Pointer,
    x: Pointer,
    marks: Pointer,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    OUTLIERS: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """x: (rows, WIDTH). Each program takes one row, BLOCK_N columns at a time."""
    DTYPE: tl.constexpr = out.dtype.element_ty
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK_N)
    out, x = out + row * STRIDE, x + row * WIDTH
    if marks is not None:
        outliers += row * OUTLIERS
    values = _load_without_outliers(x, marks, outliers, column, WIDTH)
    amax = magnitude(values)
    for first in range(BLOCK_N, WIDTH, BLOCK_N):
        amax = tl.maximum(amax, magnitude(_load_without_outliers(x, marks, outliers, first + column, WIDTH)))
    scale = scale_for(tl.max(amax), DTYPE)
    tl.store(scales + row, scale)
    tl.store(out + column, quantize(values, scale, DTYPE), column < WIDTH)
    for first in range(BLOCK_N, WIDTH, BLOCK_N):
        levels = quantize(_load_without_outliers(x, marks, outliers, first + column, WIDTH), scale, DTYPE)
        tl.store(out + first + column, levels, first + column < WIDTH)


def quantize_rows(x: Tensor, layout: Layout, marks: Tensor | None, multiple: int = 1) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the levels in the weights' own code, each row's scale, and the columns that are marked as outliers.

    The levels have a `multiple` of rows, since TMA is slow on a tile that hangs over the end.
    """
    rows, width = x.shape
    levels = empty_aligned(x, triton.cdiv(rows, multiple) * multiple, width, dtype=DTYPES[layout.code])
    scales = x.new_empty(rows, dtype=torch.float32)
    outliers = empty_aligned(x, rows, layout.outliers)
    block_n = min(_MAX_TILE, triton.next_power_of_2(width))
    launch(
        _quantize_rows_kernel,
        rows,
        levels,
        scales,
        None if marks is None else outliers,
        x.contiguous(),
        marks,
        WIDTH=width,
        STRIDE=levels.stride(0),
        OUTLIERS=outliers.stride(0),
        BLOCK_N=block_n,
        num_warps=min(16, max(1, block_n // 512)),
    )
    return levels, scales, outliers
