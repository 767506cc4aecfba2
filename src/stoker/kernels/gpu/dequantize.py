"""Reading a packed matrix inside a kernel, and the kernel that expands a frozen weight to a plain matrix:

    W = scale (level(code) - zero)        W' = W + s B A

Each group of a row's columns has a scale, and for int4 a zero point. `stoker.kernels.packed` has the layout.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels import packed
from stoker.kernels.gpu.common import Block, Pointer, Scalar, as_rows, contiguous, launch
from stoker.kernels.gpu.library import custom_op
from stoker.kernels.packed import Frozen, Layout

NF4, INT4, INT8, FP8 = map(tl.constexpr, (packed.NF4, packed.INT4, packed.INT8, packed.FP8))
SIGN_BITS = tl.constexpr(0x80808080 - 2**32)  # flipping these turns int8 into codes with a zero point of 128
SCALE_UNIT = tl.constexpr(packed.SCALE_STEPS**-2)
_TILE_ELEMENTS = 4096
_MAX_TILE_COLUMNS = 128


def packed_arguments(values: Tensor, layout: Layout) -> dict[str, Any]:
    """A kernel's arguments for a packed matrix. The codes are in words of 32 bits, and STRIDE is in bytes."""
    codes, scales, rest = layout.sections(values)
    if values.data_ptr() % 16 or codes.stride(0) % 16:
        raise ValueError("packed rows must start on multiples of 16 bytes")
    return {
        "codes": values.view(torch.int32),
        "scales": scales,
        "rest": rest if layout.bits == 4 else None,
        "levels": packed.normal_floats(values.device) if layout.code == packed.NF4 else None,
        "CODE": layout.code,
        "WIDTH": layout.columns,
        "GROUP": layout.group,
        "STRIDE": codes.stride(0),
    }


def _plain_arguments(values: Tensor) -> dict[str, Any]:
    """The same arguments for a matrix that is not packed. STRIDE is in elements."""
    unused = dict.fromkeys(["scales", "rest", "levels", "CODE", "GROUP"])
    return {"codes": values, "WIDTH": values.shape[1], "STRIDE": values.stride(0), **unused}


@triton.jit
def load_scale_and_zero(
    scales: Pointer,
    rest: Pointer,
    row: Block,
    column: Block,
    CODE: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    STRIDE: tl.constexpr,
) -> Block:
    """Returns the scale and the unsigned codes' zero point, in fp32. Past WIDTH, they are the last group's."""
    group = tl.minimum(column, WIDTH - 1) // GROUP
    if CODE == NF4:
        step = tl.load(scales + row * STRIDE + group).to(tl.float32)
        scale = step * step * (tl.load(rest + row * (STRIDE // 4) + 0 * group) * SCALE_UNIT)
    else:
        scale = tl.load(scales + row * (STRIDE // 2) + group).to(tl.float32)
    if CODE == INT4:
        zero = tl.load(rest + row * STRIDE + group).to(tl.float32)
    else:
        zero = tl.full(scale.shape, 128 if CODE == INT8 else 0, tl.float32)
    return scale, zero


@triton.jit
def decode(words: Block, shift: Block, zero: Block, levels: Pointer, CODE: tl.constexpr) -> Block:
    """Returns the codes at bit `shift` of their words, as fp32 multiples of their scale."""
    code = ((words ^ SIGN_BITS if CODE == INT8 else words) >> shift) & (255 if CODE >= INT8 else 15)
    if CODE == NF4:
        level = tl.load(levels + code)
    elif CODE == FP8:
        level = code.to(tl.uint8).to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:  # these are the bits of 2^23 + code, which takes less time than converting it
        level = (code | 0x4B000000).to(tl.float32, bitcast=True) - (zero + 2.0**23)
    return level


@triton.jit
def _dequantize_tile(
    codes: Pointer,
    scales: Pointer,
    rest: Pointer,
    levels: Pointer,
    row: Block,
    first: Scalar,
    BLOCK_N: tl.constexpr,
    CODE: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    STRIDE: tl.constexpr,
) -> Block:
    """Returns (rows, BLOCK_N) in fp32, from the column `first` on, within one group. Past WIDTH it holds anything."""
    PER_WORD: tl.constexpr = 4 if CODE >= INT8 else 8
    word = first // PER_WORD + tl.arange(0, BLOCK_N // PER_WORD)[None, :]
    words = tl.load(codes + row[:, None] * (STRIDE // 4) + word, word < STRIDE // 4, other=0)[:, :, None]
    scale, zero = load_scale_and_zero(scales, rest, row[:, None, None], first, CODE, WIDTH, GROUP, STRIDE)
    tile = decode(words, 32 // PER_WORD * tl.arange(0, PER_WORD), zero, levels, CODE) * scale
    return tile.reshape(row.shape[0], BLOCK_N)


@triton.jit(do_not_specialize=["rows"])
def _expand_kernel(
    out: Pointer,
    a: Pointer,
    b: Pointer,
    rows: Scalar,
    scale: Scalar,
    codes: Pointer,
    scales: Pointer,
    rest: Pointer,
    levels: Pointer,
    CODE: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    STRIDE: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """out: (rows, WIDTH). a: (RANK, WIDTH). b: (rows, RANK). Each program forms one tile of W'.

    Without `scales`, the codes are the weights themselves.
    """
    COLUMN_TILES: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    row_index = (tl.program_id(0) // COLUMN_TILES).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    first_column = tl.program_id(0) % COLUMN_TILES * BLOCK_N
    row = row_index[:, None]
    column = first_column + tl.arange(0, BLOCK_N)[None, :]
    mask = (row < rows) & (column < WIDTH)

    if scales is None:
        w = tl.load(codes + row * STRIDE + column, mask, other=0.0).to(tl.float32)
    else:
        row_index = tl.minimum(row_index, rows - 1)
        w = _dequantize_tile(codes, scales, rest, levels, row_index, first_column, BLOCK_N, CODE, WIDTH, GROUP, STRIDE)
    if a is not None:
        update = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for first in range(0, RANK, 16):
            inner = first + tl.arange(0, 16)
            left = tl.load(b + row * RANK + inner[None, :], (row < rows) & (inner[None, :] < RANK), other=0.0)
            right = tl.load(a + inner[:, None] * WIDTH + column, (inner[:, None] < RANK) & (column < WIDTH), other=0.0)
            update = tl.dot(left, right, update, input_precision="ieee")
        w += scale * update
    tl.store(out + row * WIDTH + column, w, mask)


def _empty_weight(values: Tensor, layout: list[int], dtype: torch.dtype, *_: Any) -> Tensor:
    columns = Layout(*layout).columns if layout else values.shape[1]
    return values.new_empty(values.shape[0], columns, dtype=dtype)


@custom_op("expand", fake=_empty_weight)
def expand(
    values: Tensor,
    layout: list[int],
    dtype: torch.dtype,
    a: Tensor | None,
    b: Tensor | None,
    spans: list[int],
    scale: float,
) -> Tensor:
    """Returns W' for the fields of a `Frozen`. An operator takes no tuples, so `layout` and `spans` are flat lists."""
    out = _empty_weight(values, layout, dtype)
    values = as_rows(values)
    packing = Layout(*layout) if layout else None
    block_n = min(_MAX_TILE_COLUMNS, packing.group) if packing else _MAX_TILE_COLUMNS  # at most one group wide
    block_m = _TILE_ELEMENTS // block_n

    def expand_rows(rows: slice, a: Tensor | None = None, b: Tensor | None = None) -> None:
        count = rows.stop - rows.start
        if not count:
            return
        weight = packed_arguments(values[rows], packing) if packing else _plain_arguments(values[rows])
        constants = {"RANK": 0 if a is None else len(a), "BLOCK_M": block_m, "BLOCK_N": block_n}
        programs = triton.cdiv(count, block_m) * triton.cdiv(out.shape[1], block_n)
        launch(_expand_kernel, programs, out[rows], contiguous(a), contiguous(b), count, scale, **weight, **constants)

    done = 0
    pairs = tuple(zip(spans[::2], spans[1::2], strict=True))
    for rows, span_a, span_b in Frozen(values, a, b, pairs).updates():
        expand_rows(slice(done, rows.start))
        expand_rows(rows, span_a, span_b)
        done = rows.stop
    expand_rows(slice(done, len(out)))
    return out
