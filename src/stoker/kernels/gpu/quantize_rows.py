"""Rounding rows to 8 bits, each with a scale of its own, as `packed.round_rows` does."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels import packed
from stoker.kernels.gpu.common import Block, Pointer, empty_aligned, launch
from stoker.kernels.packed import Layout

DTYPES = {packed.INT8: torch.int8, packed.FP8: torch.float8_e4m3fn}
INT8_STEP, FP8_STEP = (tl.constexpr(1 / packed.LARGEST[code]) for code in DTYPES)
_WHOLE = 16384  # a row of up to this many stays in registers, and a longer one is read twice


@triton.jit
def unit_of(peak: Block, DTYPE: tl.constexpr) -> Block:
    return tl.maximum(peak, 1e-30, tl.PropagateNan.ALL) * (INT8_STEP if DTYPE.is_int() else FP8_STEP)


@triton.jit
def magnitude(x: Block) -> Block:
    """NaN counts as infinite. A maximum would drop it, and an integer cannot hold it."""
    return tl.where(x == x, tl.abs(x), float("inf"))


@triton.jit
def to_levels(x: Block, unit: Block, DTYPE: tl.constexpr) -> Block:
    """Adding 1.5 · 2^23 steps pushes out the bits below a step, and rounds ties to even. FP8 has 8 steps an octave."""
    # The clamp also keeps the product from fusing with the sum, which would round otherwise than the reference.
    level = tl.clamp(x * tl.div_rn(1.0, unit), -448.0, 448.0)
    if DTYPE.is_int():
        levels = (level + 1.5 * 2**23).to(tl.int32, bitcast=True).to(tl.int8)
    else:
        octave = tl.maximum((level.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True), 1 / 64)
        levels = (level + octave * (1.5 * 2**20) - octave * (1.5 * 2**20)).to(DTYPE)
    return levels


@triton.jit
def _usual(x: Pointer, marks: Pointer, outliers: Pointer, column: Block, WIDTH: tl.constexpr) -> Block:
    """A row's values, with zeros for the outliers, which it puts aside."""
    values = tl.load(x + column, column < WIDTH, other=0.0).to(tl.float32)
    if marks is not None:
        mark = tl.load(marks + column, column < WIDTH, other=0).to(tl.int32)
        tl.store(outliers + mark - 1, values, mark > 0)
        values = tl.where(mark > 0, 0.0, values)
    return values


@triton.jit
def _round_rows(
    out: Pointer, units: Pointer, outliers: Pointer, x: Pointer, marks: Pointer,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, OUTLIERS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = out.dtype.element_ty
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    out, x = out + row * STRIDE, x + row * WIDTH
    if marks is not None:
        outliers += row * OUTLIERS
    values = _usual(x, marks, outliers, column, WIDTH)
    peaks = magnitude(values)
    for first in range(COLUMNS, WIDTH, COLUMNS):
        peaks = tl.maximum(peaks, magnitude(_usual(x, marks, outliers, first + column, WIDTH)))
    unit = unit_of(tl.max(peaks), DTYPE)
    tl.store(units + row, unit)
    tl.store(out + column, to_levels(values, unit, DTYPE), column < WIDTH)
    for first in range(COLUMNS, WIDTH, COLUMNS):
        levels = to_levels(_usual(x, marks, outliers, first + column, WIDTH), unit, DTYPE)
        tl.store(out + first + column, levels, first + column < WIDTH)


def round_rows(x: Tensor, layout: Layout, marks: Tensor | None, multiple: int = 1) -> tuple[Tensor, Tensor, Tensor]:
    """The levels in the weights' own code, each row's scale, and the columns that are marked as outliers.

    The levels have a `multiple` of rows, since the copy engine is slow on a tile that hangs over the end.
    """
    (rows, width), columns = x.shape, min(_WHOLE, triton.next_power_of_2(x.shape[1]))
    levels = empty_aligned(x, rows + -rows % multiple, width, dtype=DTYPES[layout.code])
    units, outliers = x.new_empty(rows, dtype=torch.float32), empty_aligned(x, rows, layout.outliers)
    launch(
        _round_rows, rows, levels, units, None if marks is None else outliers, x.contiguous(), marks, WIDTH=width,
        STRIDE=levels.stride(0), OUTLIERS=outliers.stride(0), COLUMNS=columns,
        num_warps=min(16, max(1, columns // 512)),
    )  # fmt: skip
    return levels, units, outliers
