"""A tiled tensor-core matmul: out = alpha A B + beta residual + bias, for a batch of matrices.

The kernel is persistent: each program takes tile after tile, so the loads of the next overlap the end of the last.
An operand that is stored transposed is loaded as it lies, and the tensor cores transpose it. A weight's gradient has
few tiles and a long inner dimension, so that dimension is split and the parts are summed (split-K).

The other matmul kernels have the same loop, and are built from the helpers here.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.backend import torch_matmul
from stoker.kernels.gpu.common import (
    Block,
    Descriptor,
    Pointer,
    Scalar,
    aligned,
    contiguous,
    descriptor,
    empty_aligned,
    empty_like,
    has_large_tiles,
    is_aligned,
    launch,
    multiprocessors,
)
from stoker.kernels.gpu.library import custom_op
from stoker.kernels.gpu.rows import sum_rows_into


class Tiling(NamedTuple):
    """A tile of the output has `rows` by `columns` elements, and each step adds `depth` of the inner dimension."""

    rows: int
    columns: int
    depth: int
    num_warps: int
    num_stages: int
    resident: int  # programs on each multiprocessor
    piece: int = 32  # the columns that a fused activation's epilogue takes at a time
    registers: int | None = None  # a thread's limit, where the compiler's own choice would leave no room for `resident`

    def programs(self, x: Tensor, tiles: int) -> int:
        return min(tiles, self.resident * multiprocessors(x))

    @property
    def options(self) -> dict[str, int | None]:
        return {"num_warps": self.num_warps, "num_stages": self.num_stages, "maxnreg": self.registers}


PORTABLE = Tiling(64, 64, 32, 4, 3, 2)  # fits any supported card, in fp32 too
TILINGS = {  # tuned on Hopper
    "wide": Tiling(128, 256, 64, 8, 4, 1),
    "narrow": Tiling(128, 128, 64, 4, 3, 2),
    "fp8": Tiling(128, 128, 128, 8, 4, 1),
}


@triton.jit
def load_tile(x: Descriptor, batch: Scalar, row: Scalar, column: Scalar, TRANSPOSED: tl.constexpr = False) -> Block:
    if TRANSPOSED:
        tile = x.load([batch, column, row]).reshape(x.block_shape[1], x.block_shape[2]).T
    else:
        tile = x.load([batch, row, column]).reshape(x.block_shape[1], x.block_shape[2])
    return tile


@triton.jit
def store_tile(x: Descriptor, batch: Scalar, row: Scalar, column: Scalar, tile: Block) -> None:
    x.store([batch, row, column], tile.to(x.dtype).reshape(1, tile.shape[0], tile.shape[1]))


@triton.jit
def tile_origin(tile: Scalar, rows: Scalar, columns: Scalar, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> Scalar:
    """A tile's batch, first row and first column. Tiles go down groups of 8 rows, which share operands in L2."""
    row_tiles = tl.cdiv(rows, BLOCK_M)
    column_tiles = tl.cdiv(columns, BLOCK_N)
    batch = tile // (row_tiles * column_tiles)
    in_matrix = tile % (row_tiles * column_tiles)
    group = in_matrix // (8 * column_tiles)
    in_group = in_matrix % (8 * column_tiles)
    group_rows = tl.minimum(row_tiles - 8 * group, 8)
    return batch, (8 * group + in_group % group_rows) * BLOCK_M, in_group // group_rows * BLOCK_N


@triton.jit
def split_columns(tile: Block) -> Block:
    """Returns the left and the right half. An epilogue on each in turn needs half the registers and shared memory."""
    return tl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))


@triton.jit
def column_pieces(tile: Block, PIECE: tl.constexpr) -> Block:
    """Cuts a tile into one, two or four pieces of PIECE columns."""
    if tile.shape[1] == PIECE:
        pieces = (tile,)
    elif tile.shape[1] == 2 * PIECE:
        pieces = split_columns(tile)
    else:
        left, right = split_columns(tile)
        pieces = split_columns(left) + split_columns(right)
    return pieces


@triton.jit
def add_bias(tile: Block, bias: Pointer, first: Scalar, columns: Scalar) -> Block:
    if bias is not None:
        column = first + tl.arange(0, tile.shape[1])
        tile += tl.load(bias + column, column < columns, other=0.0).to(tl.float32)[None, :]
    return tile


@triton.jit(do_not_specialize=["tiles", "rows", "steps"])
def _matmul_kernel(
    out: Descriptor,
    a: Descriptor,
    b: Descriptor,
    residual: Descriptor,
    bias: Pointer,
    a_scale: Pointer,
    b_scale: Pointer,
    tiles: Scalar,
    rows: Scalar,
    columns: Scalar,
    steps: Scalar,
    alpha: Scalar,
    beta: Scalar,
    A_TRANSPOSED: tl.constexpr,
    B_TRANSPOSED: tl.constexpr,
    SPLIT_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """a: (batch, rows, depth). b: (batch, depth, columns). A tile of `out` adds up `steps` products of depth BLOCK_K.

    With SPLIT_K there is one A and one B, and matrix i of `out` takes the i-th `steps` of them. FP8 operands come with
    a scale each.
    """
    if a_scale is not None:
        alpha *= tl.load(a_scale) * tl.load(b_scale)
    # The epilogue counts tiles for itself. That lets the compiler start the next tile's loads before it.
    epilogue_tile = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        batch, row, column = tile_origin(tile, rows, columns, BLOCK_M, BLOCK_N)
        first_step = batch * steps if SPLIT_K else 0
        batch = 0 if SPLIT_K else batch
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(steps):
            k = (first_step + step) * BLOCK_K
            left = load_tile(a, batch, row, k, A_TRANSPOSED)
            right = load_tile(b, batch, k, column, B_TRANSPOSED)
            if a_scale is None:
                acc = tl.dot(left, right, acc, input_precision="ieee")
            else:  # Hopper adds FP8 products with about 14 bits, so each tile's sum moves to fp32
                acc = tl.dot(left, right, acc, max_num_imprecise_acc=BLOCK_K)

        epilogue_tile += tl.num_programs(0)
        batch, row, column = tile_origin(epilogue_tile, rows, columns, BLOCK_M, BLOCK_N)
        PIECE: tl.constexpr = out.block_shape[2]
        parts = column_pieces(acc, PIECE)
        for piece in tl.static_range(BLOCK_N // PIECE):
            first = column + piece * PIECE
            part = add_bias(parts[piece] * alpha, bias, first, columns)
            if residual is not None:
                part += beta * load_tile(residual, batch, row, first).to(tl.float32)
            store_tile(out, batch, row, first, part)


def _describe_operand(x: Tensor, rows: int, columns: int) -> tuple[Any, bool]:
    """Describes a batch of matrices in tiles of (rows, columns), and says whether it is stored transposed."""
    if not is_aligned(x) and is_aligned(x.mT):
        return descriptor(x.mT, (columns, rows)), True
    return descriptor(aligned(x), (rows, columns)), False


def _tiling(a: Tensor, columns: int, heavy_epilogue: bool) -> Tiling:
    if not has_large_tiles(a):
        return PORTABLE
    if a.element_size() == 1:
        return TILINGS["fp8"]
    return TILINGS["wide" if (columns % 256 == 0 or columns > 4096) and not heavy_epilogue else "narrow"]


def _splits(tiles: int, steps: int, programs: int) -> int:
    """The number of parts that finishes soonest.

    In inner steps, a tile's epilogue takes about 12, and adding up its partial sums an eighth of one.
    """
    if tiles >= 2 * programs or steps < 32:
        return 1

    def cost(parts: int) -> float:
        return triton.cdiv(tiles * parts, programs) * (triton.cdiv(steps, parts) + 12) + tiles * parts / 8

    return min(range(1, 33), key=cost)


def matmul_into(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
) -> Tensor:
    """a: (batch, rows, depth). b: (batch, depth, columns). `out` may be `residual`, and may have another dtype."""
    batch, rows, columns = out.shape
    if not a.numel() or not b.numel():
        raise ValueError("the matmul kernel takes no empty operand")
    tiling = _tiling(a, columns, heavy_epilogue=residual is not None)
    tiles = batch * triton.cdiv(rows, tiling.rows) * triton.cdiv(columns, tiling.columns)
    steps = triton.cdiv(a.shape[2], tiling.depth)
    splits = 1
    if batch == 1 and bias is None and residual is None:
        splits = _splits(tiles, steps, tiling.resident * multiprocessors(a))
    if splits > 1:
        target = empty_aligned(out, splits, rows, columns, dtype=torch.float32)
    else:
        target = out if is_aligned(out) else empty_aligned(out, *out.shape)
    left, a_transposed = _describe_operand(a, tiling.rows, tiling.depth)
    right, b_transposed = _describe_operand(b, tiling.depth, tiling.columns)
    piece = (tiling.rows, tiling.columns // target.element_size())  # of the same bytes in fp32 as in 16 bits
    launch(
        _matmul_kernel,
        tiling.programs(a, tiles * splits),
        descriptor(target, piece),
        left,
        right,
        None if residual is None else descriptor(aligned(residual), piece),
        contiguous(bias),
        a_scale,
        b_scale,
        tiles * splits,
        rows,
        columns,
        triton.cdiv(steps, splits),
        alpha,
        beta,
        A_TRANSPOSED=a_transposed,
        B_TRANSPOSED=b_transposed,
        SPLIT_K=splits > 1,
        BLOCK_M=tiling.rows,
        BLOCK_N=tiling.columns,
        BLOCK_K=tiling.depth,
        **tiling.options,
    )
    if splits > 1:
        target = sum_rows_into(out if out.is_contiguous() else empty_like(out), target.flatten(1))
    return out if target is out else out.copy_(target)


def _empty_product(a: Tensor, b: Tensor, *_: Any) -> Tensor:
    return a.new_empty(*a.shape[:-1], b.shape[-1])


@custom_op("matmul", fake=_empty_product)
def matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
) -> Tensor:
    """Multiplies matrices, or batches of them. It has no gradient: `linear.py` builds those from it."""
    out = _empty_product(a, b)
    result, left, right = (x if x.dim() == 3 else x[None] for x in (out, a, b))
    if residual is not None:
        residual = residual.reshape(result.shape)
    matmul_into(result, left, right, bias, residual, alpha, beta)
    return out


def mm(a: Tensor, b: Tensor, own: bool, bias: Tensor | None = None) -> Tensor:
    """`a @ b + bias` for matrices, by Stoker's kernel if `own` and otherwise by cuBLAS."""
    return matmul(a, b, bias) if own else torch_matmul(a, b, bias)


@custom_op("scaled_matmul", fake=lambda a, b, dtype, *_: a.new_empty(a.shape[0], b.shape[1], dtype=dtype))
def scaled_matmul(
    a: Tensor, b: Tensor, dtype: torch.dtype, a_scale: Tensor, b_scale: Tensor, bias: Tensor | None
) -> Tensor:
    """Multiplies FP8 matrices, each with one scale."""
    out = a.new_empty(len(a), b.shape[1], dtype=dtype)
    matmul_into(out[None], a[None], b[None], bias, a_scale=a_scale, b_scale=b_scale)
    return out
