"""A tiled tensor-core matmul: out = alpha A B + beta residual + bias, for a batch of matrices.

Each program stays resident and takes tile after tile, so the loads of the next overlap the end of the last.
An operand that is stored transposed is loaded as it lies, and the tensor cores transpose it. A weight's
gradient has few tiles and a long inner dimension, so that dimension is split and the parts are summed.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.common import (
    Block,
    Pointer,
    Scalar,
    Tiled,
    aligned,
    dense,
    empty_aligned,
    has_large_tiles,
    is_aligned,
    launch,
    multiprocessors,
    tiled,
)
from stoker.kernels.gpu.library import custom_op
from stoker.kernels.gpu.sums import sum_rows


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    num_warps: int
    num_stages: int
    resident: int  # programs on each multiprocessor

    def programs(self, x: Tensor, tiles: int) -> int:
        return min(tiles, self.resident * multiprocessors(x))

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.num_warps, "num_stages": self.num_stages}


PORTABLE = Tiling(64, 64, 32, 4, 3, 2)  # fits any supported card, in fp32 too
TILINGS = {  # tuned on Hopper
    "wide": Tiling(128, 256, 64, 8, 4, 1),
    "narrow": Tiling(128, 128, 64, 4, 3, 2),
    "fp8": Tiling(128, 128, 128, 8, 4, 1),
}


@triton.jit
def get(x: Tiled, batch: Scalar, row: Scalar, column: Scalar, TRANSPOSED: tl.constexpr = False) -> Block:
    if TRANSPOSED:
        tile = x.load([batch, column, row]).reshape(x.block_shape[1], x.block_shape[2]).T
    else:
        tile = x.load([batch, row, column]).reshape(x.block_shape[1], x.block_shape[2])
    return tile


@triton.jit
def put(x: Tiled, batch: Scalar, row: Scalar, column: Scalar, tile: Block) -> None:
    x.store([batch, row, column], tile.to(x.dtype).reshape(1, tile.shape[0], tile.shape[1]))


@triton.jit
def locate(tile: Scalar, rows: Scalar, columns: Scalar, M: tl.constexpr, N: tl.constexpr) -> Scalar:
    """A tile's batch, first row and first column. Tiles go down bands of 8, which share operands in L2."""
    down, across = tl.cdiv(rows, M), tl.cdiv(columns, N)
    batch, within = tile // (down * across), tile % (down * across)
    band, rest = within // (8 * across), within % (8 * across)
    height = tl.minimum(down - 8 * band, 8)
    return batch, (8 * band + rest % height) * M, rest // height * N


@triton.jit
def halves(tile: Block) -> Block:
    """The left and right half. An epilogue on each in turn needs half the registers and shared memory."""
    return tl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))


@triton.jit
def biased(tile: Block, bias: Pointer, first: Scalar, columns: Scalar) -> Block:
    if bias is not None:
        column = first + tl.arange(0, tile.shape[1])
        tile += tl.load(bias + column, column < columns, other=0.0).to(tl.float32)[None, :]
    return tile


@triton.jit(do_not_specialize=["tiles", "rows", "share"])
def _matmul(
    out: Tiled, a: Tiled, b: Tiled, residual: Tiled, bias: Pointer, a_unit: Pointer, b_unit: Pointer,
    tiles: Scalar, rows: Scalar, columns: Scalar, share: Scalar, alpha: Scalar, beta: Scalar,
    A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr, SPLIT: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    """With SPLIT there is one A and one B, and matrix i of `out` takes the i-th `share` inner tiles."""
    if a_unit is not None:
        alpha *= tl.load(a_unit) * tl.load(b_unit)
    # The epilogue counts tiles for itself. That lets the compiler start the next tile's loads before it.
    finished = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        batch, row, column = locate(tile, rows, columns, M, N)
        begin = batch * share if SPLIT else 0
        batch = 0 if SPLIT else batch
        total = tl.zeros((M, N), tl.float32)
        for step in range(share):
            at = (begin + step) * K
            left, right = get(a, batch, row, at, A_TRANSPOSED), get(b, batch, at, column, B_TRANSPOSED)
            if a_unit is None:
                total = tl.dot(left, right, total, input_precision="ieee")
            else:  # Hopper adds FP8 products with about 14 bits, so each tile's sum moves to fp32
                total = tl.dot(left, right, total, max_num_imprecise_acc=K)

        finished += tl.num_programs(0)
        batch, row, column = locate(finished, rows, columns, M, N)
        parts = halves(total)
        PIECE: tl.constexpr = out.block_shape[2]
        if PIECE < N // 2:
            parts = halves(parts[0]) + halves(parts[1])
        for side in tl.static_range(N // PIECE):
            first = column + side * PIECE
            part = biased(parts[side] * alpha, bias, first, columns)
            if residual is not None:
                part += beta * get(residual, batch, row, first).to(tl.float32)
            put(out, batch, row, first, part)


def operand(x: Tensor, rows: int, columns: int) -> tuple[Any, bool]:
    """A batch of matrices in tiles of (rows, columns), and whether it is stored transposed."""
    if not is_aligned(x) and is_aligned(x.mT):
        return tiled(x.mT, (columns, rows)), True
    return tiled(aligned(x), (rows, columns)), False


def _tiling(a: Tensor, columns: int, heavy_epilogue: bool) -> Tiling:
    if not has_large_tiles(a):
        return PORTABLE
    if a.element_size() == 1:
        return TILINGS["fp8"]
    return TILINGS["wide" if (columns % 256 == 0 or columns > 4096) and not heavy_epilogue else "narrow"]


def _splits(tiles: int, steps: int, slots: int) -> int:
    """The number of parts that finishes soonest.

    In inner steps, a tile's epilogue takes about 12, and adding up its partial sums an eighth of one.
    """
    if tiles >= 2 * slots or steps < 32:
        return 1

    def cost(parts: int) -> float:
        return triton.cdiv(tiles * parts, slots) * (triton.cdiv(steps, parts) + 12) + tiles * parts / 8

    return min(range(1, 33), key=cost)


def multiply_into(
    out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None = None, residual: Tensor | None = None,
    alpha: float = 1.0, beta: float = 1.0, units: tuple[Tensor | None, Tensor | None] = (None, None),
) -> Tensor:  # fmt: skip
    """a: (batch, rows, depth). b: (batch, depth, columns). `out` may be `residual`, and have another dtype.

    `units` are the scales of FP8 operands.
    """
    batch, rows, columns = out.shape
    if not a.numel() or not b.numel():
        raise ValueError("the matmul kernel takes no empty operand")
    tiling = _tiling(a, columns, heavy_epilogue=residual is not None)
    tiles = batch * triton.cdiv(rows, tiling.rows) * triton.cdiv(columns, tiling.columns)
    steps, splits = triton.cdiv(a.shape[2], tiling.depth), 1
    if batch == 1 and bias is None and residual is None:
        splits = _splits(tiles, steps, tiling.resident * multiprocessors(a))
    if splits > 1:
        target = empty_aligned(out, splits, rows, columns, dtype=torch.float32)
    else:
        target = out if is_aligned(out) else empty_aligned(out, *out.shape)
    left, a_transposed = operand(a, tiling.rows, tiling.depth)
    right, b_transposed = operand(b, tiling.depth, tiling.columns)
    piece = (tiling.rows, tiling.columns // target.element_size())  # of the same bytes in fp32 as in 16 bits
    launch(
        _matmul, tiling.programs(a, tiles * splits),
        tiled(target, piece), left, right, None if residual is None else tiled(aligned(residual), piece), dense(bias),
        *units, tiles * splits, rows, columns, triton.cdiv(steps, splits), alpha, beta,
        A_TRANSPOSED=a_transposed, B_TRANSPOSED=b_transposed, SPLIT=splits > 1,
        M=tiling.rows, N=tiling.columns, K=tiling.depth, **tiling.options,
    )  # fmt: skip
    if splits > 1:
        target = sum_rows(target.flatten(1), out.dtype, out if out.is_contiguous() else out.new_empty(out.shape))
    return out if target is out else out.copy_(target)


@custom_op("matmul")
def matmul(
    a: Tensor, b: Tensor, bias: Tensor | None = None, residual: Tensor | None = None,
    alpha: float = 1.0, beta: float = 1.0,
) -> Tensor:  # fmt: skip
    """For matrices, or batches of them. It has no gradient: `linear.py` builds those from it."""
    out = _fake_matmul(a, b)
    result, left, right = (x if x.dim() == 3 else x[None] for x in (out, a, b))
    multiply_into(result, left, right, bias, None if residual is None else residual.reshape(result.shape), alpha, beta)
    return out


def _fake_matmul(a: Tensor, b: Tensor, *_: Any, **__: Any) -> Tensor:
    return a.new_empty(*a.shape[:-1], b.shape[-1])


@custom_op("scaled_matmul")
def scaled_matmul(
    a: Tensor, b: Tensor, a_unit: Tensor, b_unit: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """For FP8 matrices."""
    out = a.new_empty(len(a), b.shape[1], dtype=dtype)
    multiply_into(out[None], a[None], b[None], bias, units=(a_unit, b_unit))
    return out


matmul.register_fake(_fake_matmul)
scaled_matmul.register_fake(lambda a, b, *rest: a.new_empty(a.shape[0], b.shape[1], dtype=rest[-1]))
