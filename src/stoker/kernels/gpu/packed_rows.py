"""A few rows times a matrix of 4-bit or 8-bit integers, as in decoding a batch: yᵀ = unpack(W) xᵀ.

The weight is the left operand, which tensor cores take from registers, where it is unpacked. So that no code leaves
the thread that read its word, a tile is several products: of every word's first code, of every second, and so on.
x is dealt out in the same way beforehand. There are too few tiles to fill the GPU, so the inner dimension is split.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.common import Block, Pointer, Scalar, dense, has_large_tiles, launch, multiprocessors
from stoker.kernels.gpu.dequantize import INT8, described, grid_at, level_of
from stoker.kernels.gpu.matmul import Tiling
from stoker.kernels.gpu.sums import sum_rows
from stoker.kernels.packed import Layout

MOST_ROWS = 128  # past these, it is faster to unpack the weight once for a plain matmul

# Two words at once, with no conversion. 0x4300 with 7 more bits is 128 + those bits in bf16, and 0xBF80 is -1.
# An int4 then loses 128 + its zero point, and an int8 loses 128, or 256 if its sign is set.
_SHIFT = "{ .reg .b32 w, t, z, m; shr.b32 w, $1, $3; mov.b32 m, 0xBF80BF80;"
_TWO_INT4 = tl.constexpr(_SHIFT + "lop3.b32 t, w, 0x000F000F, 0x43004300, 0xEA; fma.rn.bf16x2 $0, $2, m, t; }")
_TWO_INT8 = tl.constexpr(
    _SHIFT + "lop3.b32 t, w, 0x007F007F, 0x43004300, 0xEA; lop3.b32 z, w, 0x00800080, 0x43004300, 0xEA;"
    "fma.rn.bf16x2 $0, z, m, t; }"
)


@triton.jit
def _levels(words: Block, N: tl.constexpr, zero: Block, CODE: tl.constexpr, DTYPE: tl.constexpr) -> Block:
    """Of each word's Nth code."""
    shift = tl.full(words.shape, N * (8 if CODE == INT8 else 4), tl.int32)
    if DTYPE.is_bf16() and words.dtype.is_int16():
        operands = [words, (zero + 128).to(DTYPE), shift]
        levels = tl.inline_asm_elementwise(
            _TWO_INT8 if CODE == INT8 else _TWO_INT4, "=r,r,r,r,r", operands, tl.bfloat16, True, 2
        )
    else:
        levels = level_of(words.to(tl.int32), shift, zero, None, CODE).to(DTYPE)
    return levels


@triton.jit(do_not_specialize=["rows", "share"])
def _packed_times_rows(
    out: Pointer, x: Pointer, bias: Pointer, rows: Scalar, share: Scalar,
    codes: Pointer, scales: Pointer, rest: Pointer, levels: Pointer,
    CODE: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr, STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr, PER_WORD: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    """x: (rows, PER_WORD, words). out: (splits, rows, OUTPUTS). Split i takes the i-th `share` inner tiles."""
    ACROSS: tl.constexpr = (OUTPUTS + N - 1) // N
    WORDS: tl.constexpr = (WIDTH + PER_WORD - 1) // PER_WORD
    BYTES: tl.constexpr = PER_WORD if CODE == INT8 else PER_WORD // 2
    ROW: tl.constexpr = STRIDE // BYTES
    down, tile = tl.cdiv(rows, M), tl.program_id(0)
    row, split = tile % down * M + tl.arange(0, M)[None, :], tile // (down * ACROSS)
    mine = tile // down % ACROSS * N + tl.arange(0, N)[:, None]
    output = tl.minimum(mine, OUTPUTS - 1).to(tl.int64)
    starts = codes.to(tl.pointer_type(tl.int16 if BYTES == 2 else tl.int8)) + output * ROW

    total = tl.zeros((N, M), tl.float32)
    for step in range(split * share, tl.minimum((split + 1) * share, (WIDTH + K - 1) // K)):
        at = step * (K // PER_WORD) + tl.arange(0, K // PER_WORD)
        words, part = tl.load(starts + at[None, :], at[None, :] < ROW, other=0), tl.zeros((N, M), tl.float32)
        scale, zero = grid_at(scales, rest, output, step * K, CODE, WIDTH, GROUP, STRIDE)
        inside = (row < rows) & (at[:, None] < WORDS)
        for c in tl.static_range(PER_WORD):
            inputs = tl.load(x + (row * PER_WORD + c) * WORDS + at[:, None], inside, other=0.0)
            part = tl.dot(_levels(words, c, zero, CODE, inputs.dtype), inputs, part, input_precision="ieee")
        total += part * scale
    if bias is not None:
        total += tl.where(split == 0, tl.load(bias + output).to(tl.float32), 0.0)
    tl.store(out + (split * rows + row) * OUTPUTS + mine, total, (row < rows) & (mine < OUTPUTS))


def _tiling(x: Tensor, layout: Layout) -> Tiling:
    rows = min(64, max(16, triton.next_power_of_2(len(x))))
    if not has_large_tiles(x):
        return Tiling(rows, 64, min(64, layout.group), 4, 3, 2)
    if len(x) > 64:
        return Tiling(128, 128, min(128, layout.group), 8, 3, 1)
    return Tiling(rows, 64, min(128, layout.group), 4, 3, 4 if rows < 64 else 3)


def packed_times_rows(x: Tensor, values: Tensor, layout: Layout, bias: Tensor | None) -> Tensor:
    tiling, rows, outputs = _tiling(x, layout), len(x), len(values)
    per_word = min(16 // layout.bits, tiling.depth // 16)  # a product takes at least 16 words
    if short := -layout.columns % per_word:
        x = F.pad(x, (0, short))
    tiles = triton.cdiv(rows, tiling.rows) * triton.cdiv(outputs, tiling.columns)
    steps = triton.cdiv(layout.columns, tiling.depth)
    share = triton.cdiv(steps, max(1, min(tiling.resident * multiprocessors(x) // tiles, steps // 4)))
    splits = triton.cdiv(steps, share)
    out = x.new_empty(splits, rows, outputs, dtype=torch.float32 if splits > 1 else x.dtype)
    launch(
        _packed_times_rows, tiles * splits, out, x.unflatten(1, (-1, per_word)).mT.contiguous(), dense(bias),
        rows, share, **described(values, layout), OUTPUTS=outputs, PER_WORD=per_word,
        M=tiling.rows, N=tiling.columns, K=tiling.depth, **tiling.options,
    )  # fmt: skip
    return (sum_rows(out.flatten(1), x.dtype) if splits > 1 else out).view(rows, outputs)
