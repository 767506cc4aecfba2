"""Triton kernels that end in FP8: a plain cast, the activation, and the activation's gradient.

    out = round(x / scale)        amax = max(amax, max |x|)

Each program takes one tile. It writes the tile both as it lies and transposed, raises the operand's `amax`, and may add
up the tile's columns for a bias's gradient. `stoker.kernels.fp8` says what each is for.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.backend import activated_width
from stoker.kernels.gpu.activation import activation_and_derivative
from stoker.kernels.gpu.common import Block, Pointer, Scalar, as_rows, ceil_div, contiguous, launch
from stoker.kernels.gpu.library import custom_op

BLOCK_M = tl.constexpr(64)
BLOCK_N = tl.constexpr(64)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# PTX that converts four fp32 numbers into one word of FP8.
TO_E4M3, TO_E5M2 = (
    tl.constexpr(f"{{ .reg .b16 a, b; {convert} a, $2, $1; {convert} b, $4, $3; mov.b32 $0, {{a, b}}; }}")
    for convert in ("cvt.rn.satfinite.e4m3x2.f32", "cvt.rn.satfinite.e5m2x2.f32")
)


@triton.jit
def _tile_indices(WIDTH: tl.constexpr) -> Block:
    COLUMN_TILES: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    row = (tl.program_id(0) // COLUMN_TILES).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    return row, tl.program_id(0) % COLUMN_TILES * BLOCK_N + tl.arange(0, BLOCK_N)


@triton.jit
def _load(x: Pointer, stride: Scalar, row: Block, column: Block, rows: Scalar, WIDTH: tl.constexpr) -> Block:
    return tl.load(x + row[:, None] * stride + column[None, :], (row < rows)[:, None] & (column < WIDTH)[None, :], 0.0)


@triton.jit
def _to_fp8(x: Block, dtype: tl.constexpr) -> Block:
    """Rounds to nearest, and saturates.

    Triton's own conversion makes pairs, and ptxas 12 gives garbage for the second of a pair that is both stored and
    transposed (triton-lang/triton#11111). This one makes whole words.
    """
    if INTERPRETED:
        rounded = x.to(dtype)
    else:
        ASSEMBLY: tl.constexpr = TO_E4M3 if dtype == tl.float8e4nv else TO_E5M2
        rounded = tl.inline_asm_elementwise(ASSEMBLY, "=r,f,f,f,f", [x], tl.int8, True, 4).to(dtype, bitcast=True)
    return rounded


@triton.jit
def _store_fp8(
    out: Pointer,
    out_t: Pointer,
    sums: Pointer,
    scale: Pointer,
    tile: Block,
    row: Block,
    column: Block,
    rows: Scalar,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    TOTAL: tl.constexpr,
) -> None:
    """out: (rows, TOTAL). out_t: (TOTAL, rows padded to 16). `scale` points at the scale, which `amax` follows.

    `tile` is zero outside the rows, and belongs to the WIDTH columns from FIRST on.
    """
    rounded = _to_fp8(tile * (1 / tl.load(scale)), out.dtype.element_ty)
    mask = column < WIDTH
    column = FIRST + column
    padded = (rows + 15) // 16 * 16
    tl.store(out + row[:, None] * TOTAL + column[None, :], rounded, (row < rows)[:, None] & mask[None, :])
    transposed = out_t + column[None, :].to(tl.int64) * padded + row[:, None]
    tl.store(transposed, rounded, (row < padded)[:, None] & mask[None, :])
    if sums is not None:
        part = tl.program_id(0) // tl.cdiv(WIDTH, tile.shape[1])
        tl.store(sums + part.to(tl.int64) * TOTAL + column, tl.sum(tile, 0), mask)
    # A maximum is the same in any order, and positive floats order as their bits do.
    amax = tl.max(tl.abs(tile)).to(tl.int32, bitcast=True)
    tl.atomic_max((scale + 1).to(tl.pointer_type(tl.int32)), amax, sem="relaxed")


@triton.jit
def _cast_kernel(
    out: Pointer,
    out_t: Pointer,
    sums: Pointer,
    scale: Pointer,
    rows: Scalar,
    x: Pointer,
    stride: Scalar,
    WIDTH: tl.constexpr,
) -> None:
    """Casts x: (rows, WIDTH)."""
    row, column = _tile_indices(WIDTH)
    tile = _load(x, stride, row, column, rows, WIDTH).to(tl.float32)
    _store_fp8(out, out_t, sums, scale, tile, row, column, rows, 0, WIDTH, WIDTH)


@triton.jit
def _cast_activation_kernel(
    out: Pointer,
    out_t: Pointer,
    sums: Pointer,
    scale: Pointer,
    rows: Scalar,
    z: Pointer,
    d_h: Pointer,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Casts h = act(z): (rows, WIDTH), or, given `d_h`, dz = dh ∘ act'(z), which for SwiGLU is twice as wide."""
    Z_WIDTH: tl.constexpr = 2 * WIDTH if KIND == "swiglu" else WIDTH
    row, column = _tile_indices(WIDTH)
    value, derivative = activation_and_derivative(_load(z, Z_WIDTH, row, column, rows, WIDTH), KIND)
    up = 1.0
    if KIND == "swiglu":
        up = _load(z + WIDTH, Z_WIDTH, row, column, rows, WIDTH).to(tl.float32)
    if d_h is None:
        _store_fp8(out, out_t, sums, scale, value * up, row, column, rows, 0, WIDTH, WIDTH)
    else:
        dh = _load(d_h, WIDTH, row, column, rows, WIDTH).to(tl.float32)
        d_gate, d_up = dh * derivative * up, dh * value
        _store_fp8(out, out_t, sums, scale, d_gate, row, column, rows, 0, WIDTH, Z_WIDTH)
        if KIND == "swiglu":
            _store_fp8(out, out_t, sums, scale, d_up, row, column, rows, WIDTH, WIDTH, Z_WIDTH)


def _empty_outputs(like: Tensor, width: int, dtype: torch.dtype, sums: bool) -> tuple[Tensor, Tensor, Tensor]:
    rows = like.shape[0]
    row_tiles = ceil_div(rows, BLOCK_M.value) if sums else 0
    return (
        like.new_empty(rows, width, dtype=dtype),
        like.new_empty(width, ceil_div(rows, 16) * 16, dtype=dtype),
        like.new_empty(row_tiles, width, dtype=torch.float32),
    )


def _launch_cast(kernel: Any, outputs: tuple[Tensor, ...], scale: Tensor, *inputs: Any, **constants: Any) -> None:
    out, out_t, sums = outputs
    programs = triton.cdiv(len(out), BLOCK_M.value) * triton.cdiv(constants["WIDTH"], BLOCK_N.value)
    launch(kernel, programs, out, out_t, sums if len(sums) else None, scale, len(out), *inputs, **constants)


def _empty_cast(x: Tensor, scale: Tensor, dtype: torch.dtype, sums: bool) -> tuple[Tensor, Tensor, Tensor]:
    return _empty_outputs(x, x.shape[1], dtype, sums)


@custom_op("cast_fp8", fake=_empty_cast, mutates=("scale",))
def cast(x: Tensor, scale: Tensor, dtype: torch.dtype, sums: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Returns x in FP8, its transpose, and, if `sums`, rows whose sum is that of x's rows."""
    outputs = _empty_cast(x, scale, dtype, sums)
    x = as_rows(x)
    _launch_cast(_cast_kernel, outputs, scale, x, x.stride(0), WIDTH=x.shape[1])
    return outputs


def _empty_activation(z: Tensor, d_h: Any, scale: Tensor, kind: str, sums: bool) -> tuple[Tensor, Tensor, Tensor]:
    if d_h is None:
        return _empty_outputs(z, activated_width(z.shape[1], kind), torch.float8_e4m3fn, sums)
    return _empty_outputs(z, z.shape[1], torch.float8_e5m2, sums)


@custom_op("cast_activation", fake=_empty_activation, mutates=("scale",))
def cast_activation(
    z: Tensor, d_h: Tensor | None, scale: Tensor, kind: str, sums: bool
) -> tuple[Tensor, Tensor, Tensor]:
    outputs = _empty_activation(z, d_h, scale, kind, sums)
    width = activated_width(z.shape[1], kind)
    _launch_cast(_cast_activation_kernel, outputs, scale, z.contiguous(), contiguous(d_h), KIND=kind, WIDTH=width)
    return outputs
