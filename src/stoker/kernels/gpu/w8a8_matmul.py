"""The matmul of 8-bit inputs and 8-bit weights, int8 or FP8, with a scale for each row of both.

    y = act(x_unit w_unit (x Wᵀ) + x_outliers W_outliersᵀ + b)

The copy engine reads the codes out of the packed rows, and the tensor cores take them as they are. Integers add up
exactly. Hopper adds FP8 products with about 14 bits, which is still far finer than the 4 of the operands.
"""

import triton
import triton.language as tl
from torch import Tensor

from stoker import hardware
from stoker.errors import StokerError
from stoker.kernels.gpu.activation import value_and_slope
from stoker.kernels.gpu.common import Block, Pointer, Scalar, Tiled, dense, has_large_tiles, launch, tiled
from stoker.kernels.gpu.matmul import Tiling, biased, get, halves, locate, put
from stoker.kernels.gpu.quantize_rows import round_rows
from stoker.kernels.packed import FP8, Layout

PORTABLE = Tiling(64, 64, 128, 4, 3, 2)
# Tuned on Hopper, by the most rows that each is for. For SwiGLU, `columns` counts gate and up together.
TILINGS = {
    16: Tiling(16, 32, 256, 2, 4, 4),
    64: Tiling(64, 32, 256, 4, 4, 2),
    512: Tiling(128, 64, 128, 4, 4, 2),
    None: Tiling(128, 128, 128, 4, 3, 2),
}


@triton.jit
def _scaled(
    total: Block, unit: Block, x_outliers: Block, scales: Pointer, outliers: Pointer, bias: Pointer,
    first: Scalar, end: Scalar, STRIDE: tl.constexpr, OUTLIERS: tl.constexpr,
) -> Block:  # fmt: skip
    """For the weight's rows from `first`."""
    at = tl.minimum(first + tl.arange(0, total.shape[1]), end - 1).to(tl.int64)[None, :] * (STRIDE // 2)
    y = total.to(tl.float32) * unit * tl.load(scales + at).to(tl.float32)
    if OUTLIERS:
        which = tl.arange(0, 32)[:, None]
        weights = tl.load(outliers + at + which, which < OUTLIERS, other=0.0).to(tl.float32)
        y = tl.dot(x_outliers, weights.to(x_outliers.dtype), y, input_precision="ieee")
    return biased(y, bias, first, end)


@triton.jit(do_not_specialize=["tiles", "rows", "steps"])
def _eight_bit(
    out: Tiled, x: Tiled, weight: Tiled, units: Pointer, scales: Pointer, x_outliers: Tiled, outliers: Pointer,
    bias: Pointer, tiles: Scalar, rows: Scalar, outputs: Scalar, steps: Scalar,
    KIND: tl.constexpr, STRIDE: tl.constexpr, OUTLIERS: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of the weight is N rows, or for SwiGLU N of the gate's above the same N of up's."""
    M: tl.constexpr = x.block_shape[1]
    K: tl.constexpr = x.block_shape[2]
    N: tl.constexpr = weight.block_shape[1]
    WIDE: tl.constexpr = weight.block_shape[0] * weight.block_shape[1]
    SUM: tl.constexpr = tl.int32 if x.dtype == tl.int8 else tl.float32
    finished = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=not OUTLIERS):
        _, row, column = locate(tile, rows, outputs, M, N)
        total = tl.zeros((M, WIDE), SUM)
        for step in range(steps):
            right = weight.load([0, column, step * K]).reshape(WIDE, K).T
            total = tl.dot(get(x, 0, row, step * K), right, total, out_dtype=SUM)

        finished += tl.num_programs(0)
        _, row, column = locate(finished, rows, outputs, M, N)
        unit = tl.load(units + tl.minimum(row + tl.arange(0, M), rows - 1))[:, None]
        aside = get(x_outliers, 0, row, 0) if OUTLIERS else 0.0
        parts = halves(total)
        if KIND == "swiglu":
            parts, ups = halves(parts[0]), halves(parts[1])
        for side in tl.static_range(2):
            first = column + side * (N // 2)
            y = _scaled(parts[side], unit, aside, scales, outliers, bias, first, outputs, STRIDE, OUTLIERS)
            if KIND != "":
                y, _slope = value_and_slope(y.to(out.dtype), KIND)
            if KIND == "swiglu":
                y *= _scaled(
                    ups[side], unit, aside, scales, outliers, bias, outputs + first, 2 * outputs, STRIDE, OUTLIERS
                )
            put(out, 0, row, first, y)


def _tiling(x: Tensor) -> Tiling:
    if not has_large_tiles(x):
        return PORTABLE
    return next(tiling for most, tiling in TILINGS.items() if most is None or len(x) <= most)


def rounded_times(
    out: Tensor, x: Tensor, values: Tensor, layout: Layout, marks: Tensor | None, bias: Tensor | None, kind: str
) -> None:
    """`out` is aligned."""
    if layout.code == FP8 and x.is_cuda and not hardware.has_fp8(x.device):
        raise StokerError(
            f"This model is quantised to FP8, and {hardware.describe(x.device)} has no FP8 arithmetic. "
            "Quantise the original with smoothquant, or pass --kernels reference, which is slow."
        )
    (codes, scales, outliers), (rows, outputs) = layout.sections(values), out.shape
    tiling, parts = _tiling(x), len(values) // outputs
    levels, units, x_outliers = round_rows(x, layout, marks, tiling.rows)
    columns = max(32, tiling.columns // parts)
    tiles = triton.cdiv(rows, tiling.rows) * triton.cdiv(outputs, columns)
    aside = (tiled(x_outliers[None], (tiling.rows, 32)), outliers) if layout.outliers else (None, None)
    launch(
        _eight_bit, tiling.programs(x, tiles),
        tiled(out[None], (tiling.rows, columns // 2)), tiled(levels[None], (tiling.rows, tiling.depth)),
        tiled(codes.view(levels.dtype).unflatten(0, (parts, -1)), (parts, columns, tiling.depth)), units, scales,
        *aside, dense(bias), tiles, rows, outputs, triton.cdiv(layout.columns, tiling.depth),
        KIND=kind, STRIDE=codes.stride(0), OUTLIERS=layout.outliers, **tiling.options,
    )  # fmt: skip
