"""A few rows times a matrix of 4-bit or 8-bit codes, as in decoding a batch: yᵀ = unpack(W) xᵀ.

The weight is the left operand, which tensor cores take from registers, where it is unpacked. So that no code leaves
the thread that read its word, a tile is several products: of every word's first code, of every second, and so on.
There are too few tiles to fill the GPU, so the inner dimension is split and the parts are summed.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.common import Pointer, Scalar, dense, has_large_tiles, launch, multiprocessors
from stoker.kernels.gpu.matmul import Tiling
from stoker.kernels.gpu.sums import sum_rows
from stoker.kernels.gpu.unpacking import INT8, described, grid_at, level_of, nth
from stoker.kernels.packed import Layout

MOST_ROWS = 128  # past these, it is faster to unpack the weight once for a plain matmul


@triton.jit(do_not_specialize=["rows", "share"])
def _packed_times_rows(
    out: Pointer, x: Pointer, bias: Pointer, rows: Scalar, share: Scalar,
    codes: Pointer, scales: Pointer, rest: Pointer, levels: Pointer,
    CODE: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr, STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    """out: (splits, rows, OUTPUTS). Split i takes the i-th `share` inner tiles."""
    ACROSS: tl.constexpr = (OUTPUTS + N - 1) // N
    BITS: tl.constexpr = 8 if CODE == INT8 else 4
    PER_WORD: tl.constexpr = min(32 // BITS, K // 16)  # words are shorter in a small group, as a product needs 16
    WORDS: tl.constexpr = K // PER_WORD
    ROW_WORDS: tl.constexpr = STRIDE * 8 // (PER_WORD * BITS)
    WORD: tl.constexpr = tl.int32 if PER_WORD * BITS == 32 else tl.int16 if PER_WORD * BITS == 16 else tl.int8
    INTEGER: tl.constexpr = tl.int32 if x.dtype.element_ty == tl.float32 else tl.int16
    down, tile = tl.cdiv(rows, M), tl.program_id(0)
    row, split = tile % down * M + tl.arange(0, M), tile // (down * ACROSS)
    mine = tile // down % ACROSS * N + tl.arange(0, N)
    output = tl.minimum(mine, OUTPUTS - 1).to(tl.int64)
    starts = codes.to(tl.pointer_type(WORD)) + output[:, None] * ROW_WORDS

    total = tl.zeros((N, M), tl.float32)
    for step in range(split * share, tl.minimum((split + 1) * share, (WIDTH + K - 1) // K)):
        at, column = step * WORDS + tl.arange(0, WORDS)[None, :], step * K + tl.arange(0, K)[None, :]
        words = tl.load(starts + at, at < ROW_WORDS, other=0).to(tl.int32)
        scale, zero = grid_at(scales, rest, output[:, None], step * K, CODE, WIDTH, GROUP, STRIDE)
        inputs = tl.load(x + row[:, None] * WIDTH + column, (row[:, None] < rows) & (column < WIDTH), other=0.0)
        bits, part = inputs.to(INTEGER, bitcast=True).reshape(M, WORDS, PER_WORD), tl.zeros((N, M), tl.float32)
        for c in tl.static_range(PER_WORD):
            left, right = level_of(words, c * BITS, zero, levels, CODE), nth(bits, c).to(INTEGER)
            part = tl.dot(left.to(inputs.dtype), right.to(inputs.dtype, bitcast=True).T, part, input_precision="ieee")
        total += part * scale
    if bias is not None:
        total += tl.where(split == 0, tl.load(bias + output).to(tl.float32), 0.0)[:, None]
    tl.store(out + (split * rows + row) * OUTPUTS + mine[:, None], total, (row < rows) & (mine[:, None] < OUTPUTS))


def _tiling(x: Tensor, layout: Layout) -> Tiling:
    if not has_large_tiles(x):
        return Tiling(16 if len(x) <= 16 else 64, 64, min(64, layout.group), 4, 3, 2)
    return Tiling(16 if len(x) <= 16 else 64, 64, min(128, layout.group), 4, 3, 4)


def packed_times_rows(x: Tensor, values: Tensor, layout: Layout, bias: Tensor | None) -> Tensor:
    tiling, rows, outputs = _tiling(x, layout), len(x), len(values)
    tiles = triton.cdiv(rows, tiling.rows) * triton.cdiv(outputs, tiling.columns)
    steps = triton.cdiv(layout.columns, tiling.depth)
    share = triton.cdiv(steps, max(1, min(tiling.resident * multiprocessors(x) // tiles, steps // 4)))
    splits = triton.cdiv(steps, share)
    out = x.new_empty(splits, rows, outputs, dtype=torch.float32 if splits > 1 else x.dtype)
    launch(
        _packed_times_rows, tiles * splits, out, x.contiguous(), dense(bias), rows, share, **described(values, layout),
        OUTPUTS=outputs, M=tiling.rows, N=tiling.columns, K=tiling.depth, **tiling.options,
    )  # fmt: skip
    return (sum_rows(out.flatten(1), x.dtype) if splits > 1 else out).view(rows, outputs)
