"""Reading a tile of a packed matrix inside a kernel."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels import packed
from stoker.kernels.gpu.common import Block, Pointer, Scalar
from stoker.kernels.packed import Layout

NF4, INT4, INT8, FP8 = map(tl.constexpr, (packed.NF4, packed.INT4, packed.INT8, packed.FP8))
UNSIGNED = tl.constexpr(0x80808080 - 2**32)  # flipping these bits turns int8 into codes with a zero point of 128
SCALE_UNIT = tl.constexpr(packed.SCALE_STEPS**-2)


def described(values: Tensor, layout: Layout) -> dict[str, Any]:
    """A kernel's arguments for a packed matrix. The codes are in words of 32 bits, and STRIDE is in bytes."""
    codes, scales, rest = layout.sections(values)
    if values.data_ptr() % 16 or codes.stride(0) % 16:
        raise ValueError("packed rows must start on multiples of 16 bytes")
    return {
        "codes": values.view(torch.int32), "scales": scales, "rest": rest if layout.bits == 4 else None,
        "levels": packed.normal_floats(values.device) if layout.code == packed.NF4 else None,
        "CODE": layout.code, "WIDTH": layout.columns, "GROUP": layout.group, "STRIDE": codes.stride(0),
    }  # fmt: skip


@triton.jit
def grid_at(
    scales: Pointer, rest: Pointer, row: Block, column: Block,
    CODE: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr, STRIDE: tl.constexpr,
) -> Block:  # fmt: skip
    """The scale and the unsigned codes' zero point, in fp32. Past the last column, those of the last group."""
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
def level_of(words: Block, shift: Block, zero: Block, levels: Pointer, CODE: tl.constexpr) -> Block:
    """The codes at bit `shift` of their words, as fp32 multiples of their scale."""
    code = ((words ^ UNSIGNED if CODE == INT8 else words) >> shift) & (255 if CODE >= INT8 else 15)
    if CODE == NF4:
        level = tl.load(levels + code)
    elif CODE == FP8:
        level = code.to(tl.uint8).to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:  # these are the bits of 2^23 + code, which takes less time than converting it
        level = (code | 0x4B000000).to(tl.float32, bitcast=True) - (zero + 2.0**23)
    return level


@triton.jit
def unpack_tile(
    codes: Pointer, scales: Pointer, rest: Pointer, levels: Pointer, row: Block, first: Scalar, COLUMNS: tl.constexpr,
    CODE: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr, STRIDE: tl.constexpr,
) -> Block:  # fmt: skip
    """(rows, COLUMNS) in fp32, from column `first`, within one group. Past WIDTH it holds anything."""
    PER_WORD: tl.constexpr = 4 if CODE >= INT8 else 8
    at = first // PER_WORD + tl.arange(0, COLUMNS // PER_WORD)[None, :]
    words = tl.load(codes + row[:, None] * (STRIDE // 4) + at, at < STRIDE // 4, other=0)[:, :, None]
    scale, zero = grid_at(scales, rest, row[:, None, None], first, CODE, WIDTH, GROUP, STRIDE)
    tile = level_of(words, 32 // PER_WORD * tl.arange(0, PER_WORD), zero, levels, CODE) * scale
    return tile.reshape(row.shape[0], COLUMNS)
