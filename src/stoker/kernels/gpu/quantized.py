"""A layer with packed weights, y = act(x unpack(W)ᵀ + b). The kernel depends on the inputs' precision and number.

8-bit inputs go to `w8a8_matmul.py`. For others, this module has a kernel for one row and a kernel for a few. Past
those, it is faster to unpack the weight once for a plain matmul.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels import packed
from stoker.kernels.backend import activated_width
from stoker.kernels.gpu.activation import activate, activation_and_derivative
from stoker.kernels.gpu.common import (
    Block,
    Pointer,
    Scalar,
    as_rows,
    contiguous,
    dot_size,
    empty_aligned,
    has_large_tiles,
    launch,
    multiprocessors,
)
from stoker.kernels.gpu.dequantize import INT8, NF4, SIGN_BITS, decode, expand, load_scale_and_zero, packed_arguments
from stoker.kernels.gpu.library import custom_op
from stoker.kernels.gpu.matmul import Tiling, mm
from stoker.kernels.gpu.rows import sum_rows_into
from stoker.kernels.gpu.w8a8_matmul import w8a8_matmul
from stoker.kernels.packed import Layout

FEW_ROWS = 128

# The kernel for one row multiplies x by X_SCALE, which leaves it the range from 2^-57 to 2^47.
X_SCALE = tl.constexpr(2.0**80)
SUM_SCALE = tl.constexpr(2.0 ** (149 - 80))

# PTX that decodes a code from each of two 16-bit words at once, with no conversion. 0x4300 with 7 more bits is 128 +
# those bits in bf16, and 0xBF80 is -1. An int4 then loses 128 + its zero point, and an int8 loses 128, or 256 if its
# sign is set.
_SHIFT = "{ .reg .b32 w, t, z, m; shr.b32 w, $1, $3; mov.b32 m, 0xBF80BF80;"
_TWO_INT4 = tl.constexpr(_SHIFT + "lop3.b32 t, w, 0x000F000F, 0x43004300, 0xEA; fma.rn.bf16x2 $0, $2, m, t; }")
_TWO_INT8 = tl.constexpr(
    _SHIFT + "lop3.b32 t, w, 0x007F007F, 0x43004300, 0xEA; lop3.b32 z, w, 0x00800080, 0x43004300, 0xEA;"
    "fma.rn.bf16x2 $0, z, m, t; }"
)


@triton.jit
def _nth(integers: Block, N: tl.constexpr) -> Block:
    """Element N along the last dimension. One thread holds all of that, so this compiles to nothing."""
    return tl.sum(tl.where(tl.arange(0, integers.shape[-1]) == N, integers, 0), -1)


@triton.jit
def _packed_gemv_kernel(
    out: Pointer,
    x: Pointer,
    bias: Pointer,
    codes: Pointer,
    scales: Pointer,
    rest: Pointer,
    levels: Pointer,
    CODE: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    KIND: tl.constexpr,
    BLOCK_M: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """One row of x, as in decoding one request. Each program takes BLOCK_M rows of the weight.

    In 4 bits the memory delivers a weight for every five instructions that the GPU can issue, so none is converted.
    A code c that is masked out of its word at bit b, and read as an fp32 number, is the subnormal c 2^(b - 149). The
    power of two goes into x, once for all of a program's rows, and a weight then costs one AND and one multiply-add.

    In each step, a thread takes a chunk of four words from each row. The zero point and the scale come last, for the
    whole chunk: Σ (c - zero) scale x = scale (Σ c x - zero Σ x). For SwiGLU, the rows alternate between gate and up.
    """
    BITS: tl.constexpr = 8 if CODE == INT8 else 4
    PER_WORD: tl.constexpr = 32 // BITS
    PARTS: tl.constexpr = 2 if KIND == "swiglu" else 1
    CHUNKS: tl.constexpr = (WIDTH * BITS + 127) // 128
    lane = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    row = (tl.minimum(lane // PARTS, OUTPUTS - 1) + lane % PARTS * OUTPUTS).to(tl.int64)
    row_starts = codes + row[None, :, None] * (STRIDE // 4) + tl.arange(0, 4)

    acc = tl.zeros((THREADS, BLOCK_M), tl.float32)
    for first in range(0, CHUNKS, THREADS):
        chunk = first + tl.arange(0, THREADS)
        words = tl.load(row_starts + 4 * tl.minimum(chunk, CHUNKS - 1)[:, None, None])
        scale, zero = load_scale_and_zero(
            scales, rest, row[None, :], chunk[:, None] * (4 * PER_WORD), CODE, WIDTH, GROUP, STRIDE
        )
        if CODE == INT8:
            words ^= SIGN_BITS
        products = tl.zeros((THREADS, BLOCK_M), tl.float32)
        x_sum = tl.zeros((THREADS, 1), tl.float32)
        for w in tl.static_range(4):
            word = _nth(words, w)
            column = (4 * chunk + w)[:, None, None] * PER_WORD + tl.arange(0, PER_WORD)
            values = tl.load(x + column, column < WIDTH, other=0.0).to(tl.float32).to(tl.int32, bitcast=True)
            for c in tl.static_range(PER_WORD):
                value = _nth(values, c).to(tl.float32, bitcast=True)
                if CODE == NF4:
                    products += tl.load(levels + ((word >> 4 * c) & 15)) * value
                else:  # a subnormal has 23 bits, so the word's upper half moves down
                    code = (word >> c * BITS // 16 * 16) & ((2**BITS - 1) << c * BITS % 16)
                    products += code.to(tl.float32, bitcast=True) * (value * (X_SCALE / 2 ** (c * BITS % 16)))
                    x_sum += value
        acc += scale * (products if CODE == NF4 else products * SUM_SCALE - zero * x_sum)

    y = tl.sum(acc, 0)
    if bias is not None:
        y += tl.load(bias + row).to(tl.float32)
    if KIND == "swiglu":
        gate, up = tl.split(y.reshape(BLOCK_M // 2, 2))
        y = activation_and_derivative(gate, KIND)[0] * up
    elif KIND != "":
        y = activation_and_derivative(y, KIND)[0]
    output = tl.program_id(0) * (BLOCK_M // PARTS) + tl.arange(0, BLOCK_M // PARTS)
    tl.store(out + output, y, output < OUTPUTS)


def _packed_gemv(out: Tensor, x: Tensor, values: Tensor, layout: Layout, bias: Tensor | None, kind: str) -> None:
    chunks = triton.cdiv(layout.columns * layout.bits, 128)
    block_m, warps = 4, min(layout.bits // 2, triton.next_power_of_2(triton.cdiv(chunks, 64)))  # tuned on Hopper
    constants = {"OUTPUTS": out.shape[-1], "KIND": kind, "BLOCK_M": block_m, "THREADS": 32 * warps, "num_warps": warps}
    weight = packed_arguments(values, layout)
    programs = triton.cdiv(len(values), block_m)
    launch(_packed_gemv_kernel, programs, out, x.contiguous(), contiguous(bias), **weight, **constants)


@triton.jit
def _decode_nth(words: Block, N: tl.constexpr, zero: Block, CODE: tl.constexpr, DTYPE: tl.constexpr) -> Block:
    """Returns the level of each word's code number N."""
    shift = tl.full(words.shape, N * (8 if CODE == INT8 else 4), tl.int32)
    if DTYPE.is_bf16() and words.dtype.is_int16():
        operands = [words, (zero + 128).to(DTYPE), shift]
        levels = tl.inline_asm_elementwise(
            _TWO_INT8 if CODE == INT8 else _TWO_INT4, "=r,r,r,r,r", operands, tl.bfloat16, True, 2
        )
    else:
        levels = decode(words.to(tl.int32), shift, zero, None, CODE).to(DTYPE)
    return levels


@triton.jit(do_not_specialize=["rows", "steps"])
def _packed_matmul_kernel(
    out: Pointer,
    x: Pointer,
    bias: Pointer,
    rows: Scalar,
    steps: Scalar,
    codes: Pointer,
    scales: Pointer,
    rest: Pointer,
    levels: Pointer,
    CODE: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PER_WORD: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A few rows, as in decoding a batch: yᵀ = unpack(W) xᵀ. x: (rows, PER_WORD, words). out: (splits, rows, OUTPUTS).

    The weight is the left operand, which tensor cores take from registers, where it is unpacked. So that no code
    leaves the thread that read its word, a tile is several products: of every word's first code, of every second, and
    so on. x is laid out in the same way beforehand. There are too few tiles to fill the GPU, so the inner dimension is
    split, and split i takes the i-th `steps` inner tiles.
    """
    COLUMN_TILES: tl.constexpr = (OUTPUTS + BLOCK_N - 1) // BLOCK_N
    WORDS: tl.constexpr = (WIDTH + PER_WORD - 1) // PER_WORD
    BYTES: tl.constexpr = PER_WORD if CODE == INT8 else PER_WORD // 2
    ROW_WORDS: tl.constexpr = STRIDE // BYTES
    row_tiles, tile = tl.cdiv(rows, BLOCK_M), tl.program_id(0)
    row = tile % row_tiles * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
    split = tile // (row_tiles * COLUMN_TILES)
    column = tile // row_tiles % COLUMN_TILES * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    output = tl.minimum(column, OUTPUTS - 1).to(tl.int64)
    row_starts = codes.to(tl.pointer_type(tl.int16 if BYTES == 2 else tl.int8)) + output * ROW_WORDS

    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in range(split * steps, tl.minimum((split + 1) * steps, (WIDTH + BLOCK_K - 1) // BLOCK_K)):
        word = step * (BLOCK_K // PER_WORD) + tl.arange(0, BLOCK_K // PER_WORD)
        words = tl.load(row_starts + word[None, :], word[None, :] < ROW_WORDS, other=0)
        part = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
        scale, zero = load_scale_and_zero(scales, rest, output, step * BLOCK_K, CODE, WIDTH, GROUP, STRIDE)
        mask = (row < rows) & (word[:, None] < WORDS)
        for c in tl.static_range(PER_WORD):
            inputs = tl.load(x + (row * PER_WORD + c) * WORDS + word[:, None], mask, other=0.0)
            part = tl.dot(_decode_nth(words, c, zero, CODE, inputs.dtype), inputs, part, input_precision="ieee")
        acc += part * scale
    if bias is not None:
        acc += tl.where(split == 0, tl.load(bias + output).to(tl.float32), 0.0)
    tl.store(out + (split * rows + row) * OUTPUTS + column, acc, (row < rows) & (column < OUTPUTS))


def _tiling(x: Tensor, layout: Layout) -> Tiling:
    rows = min(64, dot_size(len(x)))
    if not has_large_tiles(x):
        return Tiling(rows, 64, min(64, layout.group), 4, 3, 2)
    if len(x) > 64:
        return Tiling(128, 128, min(128, layout.group), 8, 3, 1)
    return Tiling(rows, 64, min(128, layout.group), 4, 3, 4 if rows < 64 else 3)


def _packed_matmul(x: Tensor, values: Tensor, layout: Layout, bias: Tensor | None) -> Tensor:
    rows, outputs = len(x), len(values)
    tiling = _tiling(x, layout)
    per_word = min(16 // layout.bits, tiling.depth // 16)  # a product takes at least 16 words
    padding = -layout.columns % per_word
    if padding:
        x = F.pad(x, (0, padding))
    tiles = triton.cdiv(rows, tiling.rows) * triton.cdiv(outputs, tiling.columns)
    steps = triton.cdiv(layout.columns, tiling.depth)
    max_splits = max(1, min(tiling.resident * multiprocessors(x) // tiles, steps // 4))
    steps_per_split = triton.cdiv(steps, max_splits)
    splits = triton.cdiv(steps, steps_per_split)
    out = x.new_empty(splits, rows, outputs, dtype=torch.float32 if splits > 1 else x.dtype)
    launch(
        _packed_matmul_kernel,
        tiles * splits,
        out,
        x.unflatten(1, (-1, per_word)).mT.contiguous(),
        contiguous(bias),
        rows,
        steps_per_split,
        **packed_arguments(values, layout),
        OUTPUTS=outputs,
        PER_WORD=per_word,
        BLOCK_M=tiling.rows,
        BLOCK_N=tiling.columns,
        BLOCK_K=tiling.depth,
        **tiling.options,
    )
    if splits > 1:
        out = sum_rows_into(x.new_empty(rows * outputs), out.flatten(1))
    return out.view(rows, outputs)


def _empty_output(x: Tensor, values: Tensor, kind: str, *_: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], activated_width(values.shape[0], kind))


@custom_op("packed_layer", fake=_empty_output)
def packed_layer(
    x: Tensor,
    values: Tensor,
    kind: str,
    layout: list[int],
    quantize_input: bool,
    marks: Tensor | None,
    bias: Tensor | None,
    own: bool,
) -> Tensor:
    """`kind` is an activation, or empty for none. It has no gradient."""
    rows = as_rows(x)
    packing = Layout(*layout)
    shape = (*x.shape[:-1], activated_width(len(values), kind))
    if not len(rows):
        return x.new_empty(shape)
    if quantize_input:
        out = empty_aligned(x, len(rows), shape[-1])
        w8a8_matmul(out, rows, values, packing, marks, bias, kind)
        return out.contiguous().view(shape)
    if len(rows) == 1:
        out = x.new_empty(shape)
        _packed_gemv(out, rows, values, packing, bias, kind)
        return out
    if len(rows) <= FEW_ROWS and packing.code != packed.NF4:  # looking up NF4's levels would starve the tensor cores
        out = _packed_matmul(rows, values, packing, bias)
    else:
        out = mm(rows, expand(values, layout, x.dtype, None, None, [], 1.0).T, own, bias)
    if kind:
        out = activate(out, kind)
    return out.view(shape)
