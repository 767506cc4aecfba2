"""Triton kernels that end in FP8: a plain cast, the activation, and its gradient.

Each writes its tile by rows and by columns, raises the operand's peak, and may add up the tile's columns for
a bias's gradient. `stoker.kernels.fp8` says what for.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.activation import value_and_slope
from stoker.kernels.gpu.common import Block, Pointer, Scalar, as_rows, dense, launch
from stoker.kernels.gpu.library import custom_op

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
TO_E4M3, TO_E5M2 = (
    tl.constexpr(f"{{ .reg .b16 a, b; {convert} a, $2, $1; {convert} b, $4, $3; mov.b32 $0, {{a, b}}; }}")
    for convert in ("cvt.rn.satfinite.e4m3x2.f32", "cvt.rn.satfinite.e5m2x2.f32")
)
ROWS, COLUMNS = tl.constexpr(64), tl.constexpr(64)  # of a tile


@triton.jit
def _my_tile(WIDTH: tl.constexpr) -> Block:
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row = (tl.program_id(0) // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return row, tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def _read(x: Pointer, stride: Scalar, row: Block, column: Block, rows: Scalar, WIDTH: tl.constexpr) -> Block:
    return tl.load(x + row[:, None] * stride + column[None, :], (row < rows)[:, None] & (column < WIDTH)[None, :], 0.0)


@triton.jit
def _to_fp8(x: Block, dtype: tl.constexpr) -> Block:
    """Rounds to nearest, and saturates. Triton's own conversion makes pairs, and ptxas 12 gives garbage for the
    second of a pair that is both stored and transposed (triton-lang/triton#11111). This one makes whole words."""
    if INTERPRETED:
        units = x.to(dtype)
    else:
        ASSEMBLY: tl.constexpr = TO_E4M3 if dtype == tl.float8e4nv else TO_E5M2
        units = tl.inline_asm_elementwise(ASSEMBLY, "=r,f,f,f,f", [x], tl.int8, True, 4).to(dtype, bitcast=True)
    return units


@triton.jit
def _emit(
    by_rows: Pointer, by_columns: Pointer, sums: Pointer, scale: Pointer, tile: Block, row: Block, column: Block,
    rows: Scalar, FIRST: tl.constexpr, WIDTH: tl.constexpr, TOTAL: tl.constexpr,
) -> None:  # fmt: skip
    """`tile` is zero outside the rows, and belongs to the WIDTH columns from FIRST on, out of TOTAL."""
    units = _to_fp8(tile * (1 / tl.load(scale)), by_rows.dtype.element_ty)
    inside, column, padded = column < WIDTH, FIRST + column, (rows + 15) // 16 * 16
    tl.store(by_rows + row[:, None] * TOTAL + column[None, :], units, (row < rows)[:, None] & inside[None, :])
    across = by_columns + column[None, :].to(tl.int64) * padded + row[:, None]
    tl.store(across, units, (row < padded)[:, None] & inside[None, :])
    if sums is not None:
        part = tl.program_id(0) // tl.cdiv(WIDTH, tile.shape[1])
        tl.store(sums + part.to(tl.int64) * TOTAL + column, tl.sum(tile, 0), inside)
    # A maximum is the same in any order, and positive floats order as their bits do.
    peak = tl.max(tl.abs(tile)).to(tl.int32, bitcast=True)
    tl.atomic_max((scale + 1).to(tl.pointer_type(tl.int32)), peak, sem="relaxed")


@triton.jit
def _cast(
    by_rows: Pointer, by_columns: Pointer, sums: Pointer, scale: Pointer, rows: Scalar, x: Pointer, stride: Scalar,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row, column = _my_tile(WIDTH)
    tile = _read(x, stride, row, column, rows, WIDTH).to(tl.float32)
    _emit(by_rows, by_columns, sums, scale, tile, row, column, rows, 0, WIDTH, WIDTH)


@triton.jit
def _cast_activation(
    by_rows: Pointer, by_columns: Pointer, sums: Pointer, scale: Pointer, rows: Scalar, z: Pointer, d_h: Pointer,
    KIND: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """WIDTH is that of h."""
    INNER: tl.constexpr = 2 * WIDTH if KIND == "swiglu" else WIDTH
    row, column = _my_tile(WIDTH)
    value, slope = value_and_slope(_read(z, INNER, row, column, rows, WIDTH), KIND)
    up = 1.0
    if KIND == "swiglu":
        up = _read(z + WIDTH, INNER, row, column, rows, WIDTH).to(tl.float32)
    if d_h is None:
        _emit(by_rows, by_columns, sums, scale, value * up, row, column, rows, 0, WIDTH, WIDTH)
    else:
        dh = _read(d_h, WIDTH, row, column, rows, WIDTH).to(tl.float32)
        d_gate, d_up = dh * slope * up, dh * value
        _emit(by_rows, by_columns, sums, scale, d_gate, row, column, rows, 0, WIDTH, INNER)
        if KIND == "swiglu":
            _emit(by_rows, by_columns, sums, scale, d_up, row, column, rows, WIDTH, WIDTH, INNER)


def _outputs(like: Tensor, width: int, dtype: torch.dtype, sums: bool) -> tuple[Tensor, Tensor, Tensor]:
    rows = like.shape[0]
    return (
        like.new_empty(rows, width, dtype=dtype),
        like.new_empty(width, (rows + 15) // 16 * 16, dtype=dtype),
        like.new_empty(-(-rows // ROWS.value) * sums, width, dtype=torch.float32),
    )


def _run(kernel: Any, outputs: tuple[Tensor, ...], scale: Tensor, *inputs: Any, **constants: Any) -> None:
    by_rows, by_columns, sums = outputs
    programs = triton.cdiv(len(by_rows), ROWS.value) * triton.cdiv(constants["WIDTH"], COLUMNS.value)
    launch(
        kernel, programs, by_rows, by_columns, sums if len(sums) else None, scale, len(by_rows), *inputs, **constants
    )


@custom_op("cast_fp8", mutates=("scale",))
def plain(x: Tensor, scale: Tensor, dtype: torch.dtype, sums: bool) -> tuple[Tensor, Tensor, Tensor]:
    outputs, x = _fake_plain(x, scale, dtype, sums), as_rows(x)
    _run(_cast, outputs, scale, x, x.stride(0), WIDTH=x.shape[1])
    return outputs


@custom_op("cast_activation", mutates=("scale",))
def activation(z: Tensor, d_h: Tensor | None, scale: Tensor, kind: str, sums: bool) -> tuple[Tensor, Tensor, Tensor]:
    outputs = _fake_activation(z, d_h, scale, kind, sums)
    width = z.shape[1] // (2 if kind == "swiglu" else 1)
    _run(_cast_activation, outputs, scale, z.contiguous(), dense(d_h), KIND=kind, WIDTH=width)
    return outputs


def _fake_plain(x: Tensor, scale: Tensor, dtype: torch.dtype, sums: bool) -> tuple[Tensor, Tensor, Tensor]:
    return _outputs(x, x.shape[1], dtype, sums)


def _fake_activation(z: Tensor, d_h: Any, scale: Tensor, kind: str, sums: bool) -> tuple[Tensor, Tensor, Tensor]:
    if d_h is None:
        return _outputs(z, z.shape[1] // (2 if kind == "swiglu" else 1), torch.float8_e4m3fn, sums)
    return _outputs(z, z.shape[1], torch.float8_e5m2, sums)


plain.register_fake(_fake_plain)
activation.register_fake(_fake_activation)
