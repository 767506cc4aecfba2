"""The matmul of 8-bit inputs and 8-bit weights, int8 or FP8, with a scale for each row of both.

    y = act(x_scale w_scale (x Wᵀ) + x_outliers W_outliersᵀ + b)

TMA reads the codes out of the packed rows, and the tensor cores take them as they are. Integers add up exactly.
Hopper adds FP8 products with about 14 bits, which is still far finer than the 4 of the operands.
"""

import triton
import triton.language as tl
from torch import Tensor

from stoker import hardware
from stoker.errors import StokerError
from stoker.kernels.gpu.activation import activation_and_derivative
from stoker.kernels.gpu.common import (
    Block,
    Descriptor,
    Pointer,
    Scalar,
    contiguous,
    descriptor,
    has_large_tiles,
    launch,
)
from stoker.kernels.gpu.matmul import Tiling, add_bias, load_tile, split_columns, store_tile, tile_origin
from stoker.kernels.gpu.quantize_rows import quantize_rows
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
def _epilogue(
    acc: Block,
    x_scale: Block,
    x_outliers: Block,
    scales: Pointer,
    outliers: Pointer,
    bias: Pointer,
    first: Scalar,
    end: Scalar,
    STRIDE: tl.constexpr,
    OUTLIERS: tl.constexpr,
) -> Block:
    """Applies the scales, the outliers and the bias to a tile, for the weight's rows from `first` on."""
    offsets = tl.minimum(first + tl.arange(0, acc.shape[1]), end - 1).to(tl.int64)[None, :] * (STRIDE // 2)
    y = acc.to(tl.float32) * x_scale * tl.load(scales + offsets).to(tl.float32)
    if OUTLIERS:
        outlier = tl.arange(0, 32)[:, None]
        weights = tl.load(outliers + offsets + outlier, outlier < OUTLIERS, other=0.0).to(tl.float32)
        y = tl.dot(x_outliers, weights.to(x_outliers.dtype), y, input_precision="ieee")
    return add_bias(y, bias, first, end)


@triton.jit(do_not_specialize=["tiles", "rows", "steps"])
def _w8a8_matmul_kernel(
    out: Descriptor,
    x: Descriptor,
    weight: Descriptor,
    x_scales: Pointer,
    scales: Pointer,
    x_outliers: Descriptor,
    outliers: Pointer,
    bias: Pointer,
    tiles: Scalar,
    rows: Scalar,
    outputs: Scalar,
    steps: Scalar,
    KIND: tl.constexpr,
    STRIDE: tl.constexpr,
    OUTLIERS: tl.constexpr,
) -> None:
    """x: (rows, width). out: (rows, outputs). The loop is the persistent one of `matmul.py`.

    A tile of the weight is BLOCK_N rows, or for SwiGLU that many of the gate's above the same rows of up's.
    """
    BLOCK_M: tl.constexpr = x.block_shape[1]
    BLOCK_K: tl.constexpr = x.block_shape[2]
    BLOCK_N: tl.constexpr = weight.block_shape[1]
    ALL_PARTS: tl.constexpr = weight.block_shape[0] * weight.block_shape[1]
    ACC_DTYPE: tl.constexpr = tl.int32 if x.dtype == tl.int8 else tl.float32
    epilogue_tile = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=not OUTLIERS):
        _, row, column = tile_origin(tile, rows, outputs, BLOCK_M, BLOCK_N)
        acc = tl.zeros((BLOCK_M, ALL_PARTS), ACC_DTYPE)
        for step in range(steps):
            right = weight.load([0, column, step * BLOCK_K]).reshape(ALL_PARTS, BLOCK_K).T
            acc = tl.dot(load_tile(x, 0, row, step * BLOCK_K), right, acc, out_dtype=ACC_DTYPE)

        epilogue_tile += tl.num_programs(0)
        _, row, column = tile_origin(epilogue_tile, rows, outputs, BLOCK_M, BLOCK_N)
        x_scale = tl.load(x_scales + tl.minimum(row + tl.arange(0, BLOCK_M), rows - 1))[:, None]
        outlier_tile = load_tile(x_outliers, 0, row, 0) if OUTLIERS else 0.0
        parts = split_columns(acc)
        if KIND == "swiglu":
            parts, ups = split_columns(parts[0]), split_columns(parts[1])
        for half in tl.static_range(2):
            first = column + half * (BLOCK_N // 2)
            y = _epilogue(parts[half], x_scale, outlier_tile, scales, outliers, bias, first, outputs, STRIDE, OUTLIERS)
            if KIND != "":
                y, _derivative = activation_and_derivative(y.to(out.dtype), KIND)
            if KIND == "swiglu":
                y *= _epilogue(
                    ups[half],
                    x_scale,
                    outlier_tile,
                    scales,
                    outliers,
                    bias,
                    outputs + first,
                    2 * outputs,
                    STRIDE,
                    OUTLIERS,
                )
            store_tile(out, 0, row, first, y)


def _tiling(x: Tensor) -> Tiling:
    if not has_large_tiles(x):
        return PORTABLE
    return next(tiling for max_rows, tiling in TILINGS.items() if max_rows is None or len(x) <= max_rows)


def w8a8_matmul(
    out: Tensor, x: Tensor, values: Tensor, layout: Layout, marks: Tensor | None, bias: Tensor | None, kind: str
) -> None:
    """Rounds x to 8 bits, and writes y into `out`, which must be aligned."""
    if layout.code == FP8 and x.is_cuda and not hardware.has_fp8(x.device):
        raise StokerError(
            f"This model is quantised to FP8, and {hardware.describe(x.device)} has no FP8 arithmetic. "
            "Quantise the original with smoothquant, or pass --kernels reference, which is slow."
        )
    codes, scales, outliers = layout.sections(values)
    rows, outputs = out.shape
    tiling = _tiling(x)
    parts = len(values) // outputs
    columns = max(32, tiling.columns // parts)
    tiles = triton.cdiv(rows, tiling.rows) * triton.cdiv(outputs, columns)
    levels, x_scales, x_outliers = quantize_rows(x, layout, marks, tiling.rows)
    launch(
        _w8a8_matmul_kernel,
        tiling.programs(x, tiles),
        descriptor(out[None], (tiling.rows, columns // 2)),
        descriptor(levels[None], (tiling.rows, tiling.depth)),
        descriptor(codes.view(levels.dtype).unflatten(0, (parts, -1)), (parts, columns, tiling.depth)),
        x_scales,
        scales,
        descriptor(x_outliers[None], (tiling.rows, 32)) if layout.outliers else None,
        outliers if layout.outliers else None,
        contiguous(bias),
        tiles,
        rows,
        outputs,
        triton.cdiv(layout.columns, tiling.depth),
        KIND=kind,
        STRIDE=codes.stride(0),
        OUTLIERS=layout.outliers,
        **tiling.options,
    )
